"""A command line, with one argument a line, and all that the front does with its options."""

import os
from dataclasses import replace

from firstlight.cli.flags import CommandLine
from firstlight.config.catalogue import KNOWN, for_server
from firstlight.config.declare import flag
from firstlight.exceptions import FirstlightError
from tests.fuzz.documents import NUMBERS, TEXTS, plain_model
from tests.fuzz.properties import refusing, stretched, understand

COVERS = ("firstlight.cli.flags", "firstlight.readers", "firstlight.config.declare", "firstlight.config.vllm_options")
COVERS += ("firstlight.config.options", "firstlight.config.server_options", "firstlight.config.speculation")
RUNS = 1500
SECRET = "sesame-0123456789"
VALUES = [
    *map(str, NUMBERS),
    *TEXTS[:3],
    "32k",
    "4G",
    "1.5m",
    "None",
    "auto",
    "true",
    "~nobody0/a",
    "{}",
    "[]",
    '\\"',
    "[[[[",
]
WORDS = [*(f"\n{flag(name)}\n" for name in KNOWN), *(f"{value[:40]}\n" for value in VALUES), "--no-", ".a", "+\n", "="]


def seeds(_):
    lines = [
        "--max-model-len 1K --dtype=half -tp 2 --no-enable-prefix-caching --served-model-name a b -O3 --block-size 32",
        '--hf-overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor 4 --rope-theta 1e6 -cc {"a":1}',
        '--speculative-config {"method":"ngram","num_speculative_tokens":4,"prompt_lookup_max":3} --kv-cache-memory 4M',
        '--limit-mm-per-prompt {"image":{"count":1}} --media-io-kwargs.video.fps 2 --mm-processor-kwargs {"a":32k}',
        '--enable-lora --lora-modules a=./a --max-lora-rank 8 --allowed-origins ["*"] --hf-overrides.a+ 1,2 --hf-token',
        '--structured-outputs-config {"backend":"auto"} --override-generation-config.top_k 5 -q int8 --max-num-seqs 4',
        '--runner pooling --pooler-config {"pooling_type":"LAST"} --chat-template {{1}} --generation-config vllm',
        "--tokenizer ./llama --download-dir ./d --num-gpu-blocks-override 200 --gpu-memory-utilization 0.5 -pp 2",
    ]
    return [line.replace(" ", "\n") for line in lines]


def start_with(values):
    options, _ = for_server(values | {"model": plain_model()})
    if options.split.num_ranks <= 64:
        understand(replace(options, load_format="dummy", model_impl="vllm"))


def check(data):
    arguments = os.fsdecode(stretched(data).replace(b"\0", b"")).split("\n")
    with refusing():
        try:
            start_with(CommandLine([f"--api-key={SECRET}", *arguments], KNOWN).values)
        except FirstlightError as error:
            if SECRET in str(error) and SECRET.encode() not in data:
                raise AssertionError("the key is shown") from error
            raise
