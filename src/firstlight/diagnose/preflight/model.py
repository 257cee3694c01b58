"""A model of any architecture, as its config.json and the sizes of its files describe it."""

import os
import re
from collections.abc import Mapping
from typing import Any

from firstlight.config.checkpoint import find_tensors, weight_files
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.text_files import read_json, refuse_lfs_pointer
from firstlight.config.vllm_options import is_switched_on
from firstlight.diagnose.preflight.finding import Finding, Skip, fail, ok, warn
from firstlight.diagnose.preflight.target import Target
from firstlight.exceptions import ModelError
from firstlight.log import format_bytes, quote


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def count(values: Mapping[str, Any], *keys: str) -> int | None:
    """The first of these keys that holds a positive integer. Families name the same thing differently."""
    return next((values[key] for key in keys if type(values.get(key)) is int and values[key] > 0), None)


class AnyModel:
    def __init__(self, options: Mapping[str, Any]) -> None:
        name = options["model"]
        if name.endswith(".gguf") or "://" in name or is_switched_on("VLLM_USE_MODELSCOPE"):
            raise Skip("only folders and Hugging Face ids are read")
        hub = EngineOptions(model=name, download_dir=options.get("download_dir"), hf_token=options.get("hf_token"))
        self.source = Source(name, options.get("revision"), hub)
        if self.source.names_gguf:
            raise Skip("GGUF files are not read")
        path = self.source.folder / "config.json"
        if not path.exists():
            if path.with_name("params.json").exists() or options.get("config_format") == "mistral":
                raise Skip("Mistral's own format is not read")
            raise ModelError(f"{quote(name)} has no config.json", kind="model-path-not-found")
        self.config = read_json(path)
        for key, value in _mapping(options.get("hf_overrides")).items():
            nested = key.endswith("_config") and isinstance(value, dict)
            self.config[key] = {**_mapping(self.config.get(key)), **value} if nested else value
        inner = (self.config.get(key) for key in ("text_config", "llm_config", "language_config", "decoder_config"))
        self.text = {**self.config, **next(filter(None, map(_mapping, inner)), {})}  # the language model's
        self.quantization = _mapping(self.text.get("quantization_config"))
        self.stored_dtype = str(self.text.get("dtype") or self.text.get("torch_dtype") or "")
        listed = self.config.get("architectures")
        self.architectures = [str(each) for each in listed] if isinstance(listed, list) else []
        self.weight_bytes: int | None = None  # on disk; set by `check_weights`

    @property
    def has_experts(self) -> bool:
        return count(self.text, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts") is not None

    @property
    def max_length(self) -> int | None:
        positions = count(self.text, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
        rope = _mapping(self.text.get("rope_scaling") or self.text.get("rope_parameters"))
        kind, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
        if positions is None or not isinstance(factor, int | float) or kind not in ("linear", "dynamic", "yarn"):
            return positions
        original = count(rope, "original_max_position_embeddings") if kind == "yarn" else None
        return max(positions, int((original or positions) * factor))


def check_weights(model: AnyModel, target: Target) -> Finding:
    if target.options.get("load_format") == "dummy":
        raise Skip("`--load-format dummy` reads none")
    source, files = model.source, weight_files(model.source, str)
    to_fetch = source.check_download(files)
    present = [path for file in files if (path := source.folder / file).is_file()]
    if to_fetch:
        model.weight_bytes = to_fetch + sum(path.stat().st_size for path in present)
        return ok(f"{format_bytes(to_fetch)} to download: access is granted, and the disk has room")
    if present or len(files) > 1:
        find_tensors(source, str)
        model.weight_bytes = sum(path.stat().st_size for path in present)
        return ok(f"{format_bytes(model.weight_bytes)}; every header matches its file")
    others = [path for suffix in ("safetensors", "bin", "pt", "gguf") for path in source.folder.glob(f"*.{suffix}")]
    for path in others:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(1024))
    if not others and os.path.isdir(os.path.expanduser(source.name)):
        return fail("model-path-not-found", f"there are no weight files in {source.folder}")
    raise Skip("only model.safetensors, and shards with an index, are read")


def check_architecture(model: AnyModel, target: Target) -> Finding:
    python, names = target.python, " or ".join(model.architectures)
    python.folder("vllm")
    registry = python.source("vllm", "model_executor/models/registry.py")
    if not registry or not names:
        raise Skip("config.json names none" if registry else "this release of vLLM has no list of them")
    # It also lists what it has dropped, each with a version or an address where the others have a tuple.
    if any(re.search(rf'"{re.escape(name)}": \(', registry) for name in model.architectures):
        return ok(f"vLLM lists {names}")
    finding = fail("unknown-architecture", f"vLLM {python.versions.get('vllm', '')} does not list {names}")
    if python.plugins:
        return finding.softened(f"a plugin may add it: {', '.join(python.plugins)}")
    generic = python.source("transformers", "models/auto/modeling_auto.py")
    if "auto_map" in model.config or any(f'"{name}"' in generic for name in model.architectures):
        return finding.softened("it may run through vLLM's Transformers backend")
    return finding


def check_options(model: AnyModel, target: Target) -> Finding:
    asked, limit = target.options.get("max_model_len", -1), model.max_length
    limit = limit and max(limit, count(model.text, "model_max_length") or 0)
    if limit and asked > limit and not is_switched_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        summary = f"`--max-model-len` is {asked}, and the limit derived from config.json is {limit}"
        return fail("bad-argument", summary, hint=f"pass `--max-model-len {limit}`")
    if "AutoConfig" in _mapping(model.config.get("auto_map")) and not target.options.get("trust_remote_code"):
        family = str(model.config.get("model_type"))
        known = target.python.source("transformers", "models/auto/configuration_auto.py", "models/auto/auto_map*.py")
        known += target.python.source("vllm", "transformers_utils/config.py")
        if not re.search(rf'"{re.escape(family)}"|\b{re.escape(family)}="', known):
            return warn("bad-argument", "config.json calls for remote code, and `--trust-remote-code` is not given")
    return ok(f"{' or '.join(model.architectures) or 'found'} in {model.source.folder}")


def check_chat_template(model: AnyModel, target: Target) -> Finding:
    options, folder = target.options, model.source.folder
    if given := str(options.get("chat_template", "")):
        bundled = f"{target.python.folders.get('vllm')}/transformers_utils/chat_templates/{given}"
        if re.search(r"[{}\n]", given) or os.path.isfile(given) or os.path.isfile(bundled):
            return ok("given by `--chat-template`")
        return fail("bad-argument", f"`--chat-template` is {quote(given)}, which is neither a file nor a template")
    if {"tokenizer", "tokenizer_mode", "skip_tokenizer_init"} & options.keys():
        raise Skip("the tokenizer is not the model's own")
    in_config = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if in_config or any(folder.glob("chat_template.*")):
        return ok("the model has one")
    return warn("missing-chat-template", "the model has none, so chat requests will fail")
