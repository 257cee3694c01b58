"""A LoRA adapter's config and tensors. One that is accepted fits the model."""

import functools
import json
import math
from contextlib import suppress

from firstlight.config.adapters import targets
from firstlight.config.checkpoint import DTYPE_BYTES
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.exceptions import ModelError
from firstlight.frontend.peft import read_adapter
from tests.fuzz.documents import Unwritable, mutate_json, plain_model, write_folder
from tests.fuzz.properties import refusing

COVERS = ("firstlight.frontend.peft", "firstlight.config.adapters", "firstlight.config.model_config")
RUNS = 2000
_KEYS = ["use_dora", "use_rslora", "bias", "init_lora_weights", "q_proj", "layers.1.*", "base_model_name_or_path"]
_WORDS = ["LORA", "IA3", "none", "pissa", "F16", "F32", "I8", "float32"]


def seeds(_):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "rank_pattern": {"up_proj": 3}, "alpha_pattern": {"1.*": 1}}
    tensors = {}
    for module, outputs, rank in (("0.self_attn.q_proj", 32, 2), ("1.mlp.up_proj", 64, 3)):
        tensors[f"base_model.model.model.layers.{module}.lora_A.weight"] = ["BF16", rank, 32]
        tensors[f"base_model.model.model.layers.{module}.lora_B.weight"] = ["BF16", outputs, rank]
    return [json.dumps({"adapter_config.json": config, "adapter_model.safetensors": tensors})]


def mutate(data, random):
    return mutate_json(data if data.startswith(b"{") else b"{}", random, _KEYS, _WORDS)


@functools.cache
def _base():
    options = EngineOptions(model=plain_model(), enable_lora=True, load_format="dummy")
    return Model(options), options


def check(data):
    model, options = _base()
    with suppress(Unwritable), refusing(ModelError):
        write_folder("adapter", json.loads(data or "{}"), ["adapter_config.json", "adapter_model.safetensors"])
        for target, factors in read_adapter("fuzzed", "./adapter", model, options).factors.items():
            outputs, inputs = targets(model.spec)[target]
            rank_bytes = factors.rank * DTYPE_BYTES[factors.dtype]
            assert 1 <= factors.rank <= options.max_lora_rank
            assert math.isfinite(factors.scale)
            assert (len(factors.down), len(factors.up)) == (rank_bytes * inputs, rank_bytes * outputs)
