"""LoRA adapters in PEFT's format, written without PEFT, and models with one merged in."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from msgspec import structs
from safetensors.torch import save_file

from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.frontend.peft import read_adapter

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
_PROJECTION = re.compile(
    r"model\.(language_model\.)?layers\.\d+\.\w+\.(shared_experts?\.)?(\w*proj\w*|dense|query_key_value)\.weight"
)


@dataclass
class Written:
    folder: Path
    changes: dict  # what it adds to each matrix, by the checkpoint's name

    def read(self, model, **options):
        checked = EngineOptions(model=str(model), **LORA | options)
        return read_adapter("test", str(self.folder), Model(checked), checked)

    def merged_into(self, published):
        weights = published.dequantized or published.tensors
        return replace(
            published, dequantized=weights | {name: weights[name].float() + each for name, each in self.changes.items()}
        )


def write_adapter(folder, weights, *, seed=0, rank=5, only="", dtype=torch.float32, **config):
    """For every projection among `weights` that takes one, and whose name has a match of `only`."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | config
    for name, weight in weights.items():
        if _PROJECTION.fullmatch(name) and "kv_b_proj" not in name and re.search(only, name):
            outputs, inputs = weight.shape
            down = (torch.randn(rank, inputs, generator=generator) / inputs**0.5).to(dtype)
            up = (torch.randn(outputs, rank, generator=generator) / rank**0.5 / 8).to(dtype)
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            changes[name] = 2 * up.float() @ down.float()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return Written(folder, changes)


def with_adapter(job, adapter):
    return structs.replace(job, adapter=adapter)
