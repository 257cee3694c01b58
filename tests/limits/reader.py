"""Reads one file as the front would. Its process waits to be capped, answers, and waits to be measured."""

import sys
from pathlib import Path

from firstlight.exceptions import FirstlightError


def gguf(path):
    from firstlight.config.gguf.header import Array, open_file, read_header

    header = read_header(open_file(path))
    lists = [each.decode() for each in header.metadata.values() if isinstance(each, Array)]
    return max(len(header.metadata), len(header.tensors), *map(len, lists))


def safetensors(path):
    from firstlight.config.checkpoint import read_header

    return len(read_header(path))


def options(path):
    from firstlight.cli.serve import parse

    return len(parse(["model", "--config", str(path)]))


def adapter(path):
    from firstlight.config.options import EngineOptions
    from firstlight.config.resolve import Model
    from firstlight.frontend.peft import read_adapter

    engine = EngineOptions(model=str(path / "model"), enable_lora=True, max_lora_rank=512, load_format="dummy")
    return max(each.rank for each in read_adapter("a", str(path), Model(engine), engine).factors.values())


def log(path):
    from firstlight.diagnose.explain import explain_stream

    with path.open("rb") as stream:
        explanation = explain_stream(stream)
    return explanation.kind, *explanation.notes


def sound(path):
    from firstlight.frontend.media.decoding import read_sound
    from firstlight.frontend.media.items import Limits

    return len(read_sound(path.read_bytes(), 16000, Limits()).samples)


def batch(path):
    from firstlight.server.batch.lines import LineError, read_lines

    def outcome(line):
        try:
            return line.request().custom_id
        except LineError as error:
            return error.code

    with path.open("rb") as file:
        return list(map(outcome, read_lines(file, 256 * 2**20)))


if __name__ == "__main__":
    read = globals()[sys.argv[1]]
    try:
        answer = f"read {read(Path(input()))}"
    except FirstlightError as error:
        answer = f"refused {str(error)!r}"
    print(answer, flush=True)
    sys.stdin.read()
