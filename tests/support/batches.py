"""Batch files, and what comes of them."""

import json


def batch_line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def results_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
