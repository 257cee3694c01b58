"""`--config`: a YAML file, and all that the front does with its options."""

import json
from pathlib import Path

from firstlight.cli.config_file import read_config_file
from firstlight.config.catalogue import KNOWN
from tests.fuzz.properties import refusing
from tests.fuzz.targets.flags import VALUES, start_with

COVERS = ("firstlight.cli.config_file", "firstlight.readers", "firstlight.config.declare", "yaml.constructor")
RUNS = 1000
_TAGS = ["bool", "int", "float", "str", "null", "seq", "map", "set", "omap", "pairs", "binary", "timestamp", "merge"]
WORDS = [
    *(f"\n{name}: " for name in list(KNOWN)[::4]),
    *(f"!!{tag} " for tag in _TAGS),
    *(value[:40] for value in VALUES if value),
    *("&a ", "*a", "<<: ", "? ", "- ", "---\n", "|\n", "\t", "\xa0", ".inf", "0x", "1:2"),
    *("2026-01-02", '"\\0"', '"\\ud800"'),
]


def seeds(_):
    return [
        "# a\nhost: 127.0.0.1\nserved_model_name: [chat, 1.10]\nmax-model-len: 1K\nno-enable-prefix-caching: on\n",
        "hf_overrides:\n  rope_scaling: &a {rope_type: linear, factor: 2}\n  rms_norm_eps: 1e-6\n  other: *a\n",
        "hf_token: true\napi_key: 0123\ndtype:\thalf\nchat_template: |\n  {{ messages }}\ntokenizer: ./llama\n",
        "lora_modules:\n- {name: a, path: ./a}\n",
        "structured_outputs_config: {<<: {backend: auto}, enable_in_reasoning: no}\n",
        "speculative_config: {method: ngram}\n",
        'override_generation_config: {top_k: !!int 5}\ngeneration_config: "vllm"\n',
        "port: 8000\r\nseed: ~\r\n".encode("utf-16"),
    ]


def check(data):
    (path := Path("options.yaml")).write_bytes(data)
    with refusing():
        values = read_config_file(path, KNOWN)
        plain = {name: value for name, value in values.items() if name != "lora_modules"}
        assert repr(json.loads(json.dumps(plain))) == repr(plain), "no flag could say this"
        start_with(values)
