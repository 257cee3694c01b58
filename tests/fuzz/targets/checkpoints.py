"""A model's folder: its JSON files, and the names, types and shapes of its tensors."""

import json
import re
from contextlib import suppress
from pathlib import Path

import firstlight.config
from firstlight.config.options import EngineOptions
from tests.fuzz.documents import TOKENIZER, Unwritable, describe_folder, mutate_json, write_folder
from tests.fuzz.properties import refusing, understand

_PARTS = ("families", "model_config", "rope", "quantization", "weights", "checkpoint", "pooling", "sentence", "vision")
COVERS = tuple(f"firstlight.config.{name}" for name in _PARTS)
RUNS = 1000
_FILES = [
    *(f"{name}_config.json" for name in ("generation", "tokenizer", "preprocessor", "video_preprocessor", "processor")),
    *("config.json", "tokenizer.json", "chat_template.json", "quant_config.json", "modules.json"),
    *("1_Pooling/config.json", "model.safetensors", "model.safetensors.index.json", "a.safetensors"),
]
# Every key that the readers ask for, so that one which no seed has is tried too.
_SOURCE = "".join(path.read_text() for path in sorted(Path(firstlight.config.__file__).parent.rglob("*.py")))
_KEYS = sorted(set(re.findall(r'\.get\("(\w+)"', _SOURCE)))
_WORDS = [
    *("yarn", "linear", "llama3", "sliding_attention", "full_attention", "gptq", "awq", "fp8", "group", "block"),
    *("F32", "I32", "I8", "U8", "re:.*", "+:a"),
]


def seeds(scratch):
    from tests.support.checkpoints import edit_json
    from tests.support.pooling import write_pooling_model
    from tests.support.published import make
    from tests.support.vibevoice import VibeVoice
    from tests.support.vision import write_seeing
    from tests.support.whisper import write_whisper

    formats = [None, "fp8-block", "ct-int4-group", "awq-side-file", "gptq-int4"]
    for index, format in enumerate(formats):
        make("llama", format, num_hidden_layers=1).write(scratch / f"llama{index}", shards=1)
    llama3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    edit_json(scratch / "llama0/config.json", rope_scaling=llama3)
    edit_json(scratch / "llama1/config.json", rope_scaling={"rope_type": "linear", "factor": 2})
    for name in ("qwen2", "qwen3-moe", "deepseek-v3", "ling-no-mtp"):
        make(name, num_hidden_layers=2).write(scratch / name, shards=1)
    for name in ("smolvlm", "paddleocr-vl", "qwen3.5-moe"):
        write_seeing(scratch / name, name, num_hidden_layers=1)
    write_whisper(scratch / "whisper", encoder_layers=1, decoder_layers=1)
    for is_original in (True, False):
        VibeVoice(is_original).write(scratch / f"vibevoice{is_original}")
    write_pooling_model(scratch / "bert", "BertModel", mode="mean_tokens", num_hidden_layers=1)
    for folder in sorted(scratch.iterdir()):
        files = describe_folder(folder) | {"tokenizer.json": TOKENIZER}
        shards = [files.pop(name) for name in list(files) if name.endswith(".safetensors")]
        tensors = {name: entry for shard in shards for name, entry in shard.items()}
        if files.pop("model.safetensors.index.json", None) and folder.name == "smolvlm":
            files["model.safetensors.index.json"] = {"weight_map": dict.fromkeys(tensors, "a.safetensors")}
            yield json.dumps(files | {"a.safetensors": tensors})
        elif len(tensors) < 100:
            yield json.dumps(files | {"model.safetensors": tensors})
        else:  # random weights are quicker to fuzz
            yield json.dumps(files)


def mutate(data, random):
    return mutate_json(data if data.startswith(b"{") else b"{}", random, _KEYS, _WORDS)


def check(data):
    with suppress(Unwritable), refusing():
        files = json.loads(data or "{}")
        write_folder("model", files, _FILES)
        has_weights = any(name.endswith(".safetensors") for name in files)
        understand(EngineOptions(model="./model", model_impl="vllm", load_format="auto" if has_weights else "dummy"))
