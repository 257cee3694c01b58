"""Reads a LoRA adapter as PEFT saves it, and checks it against the model. All is checked before a weight is read."""

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import msgpack

from firstlight.config.adapters import MAX_RANK, Shape, target_of, targets
from firstlight.config.checkpoint import FLOATS, StoredTensor, read_header, stamp_of
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.config.source import Source
from firstlight.config.text_files import read_json
from firstlight.exceptions import ModelError
from firstlight.log import quote
from firstlight.plan import Adapter, Factors
from firstlight.readers import Boolean, JsonObject, Number, Reader

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MAX_CONFIG_BYTES = 2**22
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
_MERGE = "merge it into the model with PEFT's `merge_and_unload`, and serve that"
_OTHER_MODEL = "serve the model that it was trained on"
# Settings under which an adapter is more than scale * B @ A on every token.
_VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on `lora_B`",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "LoRA on bare parameters, such as stacked experts",
}
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others also change the base weights
# The bits of a value that are all set if it is infinite or NaN, and the integers that hold them.
_EXPONENTS = {"float32": (0x7F800000, "<u4"), "float16": (0x7C00, "<u2"), "bfloat16": (0x7F80, "<u2")}


def read_adapter(name: str, location: str, model: Model, options: EngineOptions) -> Adapter:
    """From a folder or the hub. Raises `ModelError` with the reason if the model cannot take it."""
    try:
        return _read_folder(_find(location, options), model, options)
    except ModelError as error:
        error.message = f"the adapter {quote(name)} cannot be loaded: {error.message}"
        raise


def stamps_of(location: str) -> list[tuple[int, int]] | None:
    """They change when an adapter's files do. None unless it is a folder that has them."""
    try:
        return [stamp_of(os.stat(os.path.join(os.path.expanduser(location), name))) for name in (_CONFIG, _WEIGHTS)]
    except (OSError, ValueError):
        return None


def _read_folder(folder: Path, model: Model, options: EngineOptions) -> Adapter:
    settings = _Settings(folder / _CONFIG)
    pairs = _pair_up(read_header(folder / _WEIGHTS), model)
    shapes, scales = targets(model.spec), {}
    for target, (module, down, up) in pairs.items():
        rank = settings.rank_of(module)
        _check_shapes(module, down, up, shapes[target], rank, settings.base)
        _check_rank(module, rank, options.max_lora_rank)
        scales[target] = settings.scale_of(module)
    try:
        with (folder / _WEIGHTS).open("rb") as file:
            factors = {
                target: Factors(
                    down.shape[0], scales[target], down.dtype, _read(file, down, module), _read(file, up, module)
                )
                for target, (module, down, up) in sorted(pairs.items())
            }
    except OSError as error:
        raise ModelError(f"cannot read {folder / _WEIGHTS}: {error.strerror}") from None
    digest = hashlib.sha256()
    for item in factors.items():
        digest.update(msgpack.encode(item))
    return Adapter(digest.digest(), factors)


def _find(location: str, options: EngineOptions) -> Path:
    folder = Path(os.path.expanduser(location))
    if not os.path.exists(folder) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location):
        source = Source(location, None, options)
        source.fetch([_WEIGHTS])
        folder = source.folder
    if not os.path.isfile(folder / _CONFIG):
        problem = f"has no {_CONFIG}" if os.path.isdir(folder) else "is not a folder"
        raise ModelError(
            f"{quote(location)} {problem}",
            hint="pass a folder that PEFT's `save_pretrained` wrote, or a hub id such as `org/adapter`",
            kind="model-path-not-found",
        )
    if not os.path.isfile(folder / _WEIGHTS):
        raise ModelError(
            f"{quote(location)} has no {_WEIGHTS}",
            note="only safetensors weights are read: .bin and .pt files can run code",
            hint="load it with PEFT and call `save_pretrained`",
        )
    return folder.absolute()


class _Settings:
    def __init__(self, path: Path) -> None:
        values = read_json(path, max_bytes=_MAX_CONFIG_BYTES)
        config = ModelConfig(values, str(path)).with_defaults(r=8, lora_alpha=8)  # as in PEFT
        _check_is_plain_lora(config)
        self.base = config.values.get("base_model_name_or_path")
        self._ranks = _Patterns(config, "r", "rank_pattern", COUNT)
        self._alphas = _Patterns(config, "lora_alpha", "alpha_pattern", Number(-1e9, 1e9))
        self._is_rank_stabilized = config.get("use_rslora", Boolean(), False)

    def rank_of(self, module: str) -> int:
        return int(self._ranks.of(module))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return float(self._alphas.of(module) / (math.sqrt(rank) if self._is_rank_stabilized else rank))


class _Patterns:
    """A setting, and its exceptions: the first regular expression that matches the end of a module's name wins."""

    def __init__(self, config: ModelConfig, key: str, exceptions: str, reader: Reader) -> None:
        self._default = config.get(key, reader)
        given = ModelConfig(config.get(exceptions, JsonObject(), {}), f"`{exceptions}` of {config.origin}")
        try:
            self._exceptions = [(re.compile(rf"(.*\.)?({each})"), given.get(each, reader)) for each in given.values]
        except (re.error, RecursionError, OverflowError) as error:
            raise ModelError(f"{given.origin} has a key that is no regular expression: {error}") from None

    def of(self, module: str) -> Any:
        return next((value for pattern, value in self._exceptions if pattern.fullmatch(module)), self._default)


def _check_is_plain_lora(config: ModelConfig) -> None:
    values = config.values
    if str(kind := values.get("peft_type", "LORA")).upper() != "LORA":
        raise ModelError(f"its `peft_type` is {quote(kind)}, and only LORA is supported", hint=_MERGE)
    for key, variant in _VARIANTS.items():
        if values.get(key):
            raise ModelError(f"it uses {variant} (`{key}`), which is not supported", hint=_MERGE)
    if values.get("bias") not in (None, "none"):
        raise ModelError(
            f"it has trained biases (`bias` is {quote(values['bias'])}), which is not supported", hint=_MERGE
        )
    if (start := values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ModelError(
            f"its `init_lora_weights` is {quote(start)}, which changed the base weights too",
            hint="save it with PEFT's `path_initial_model_for_weight_conversion`, which makes it a plain LoRA",
        )


def _pair_up(tensors: Mapping[str, StoredTensor], model: Model) -> dict[str, tuple[str, StoredTensor, StoredTensor]]:
    """By target: the module's name as PEFT has it, and its two factors."""
    by_module: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        name = name.removeprefix("base_model.model.")
        if (match := _FACTOR.fullmatch(name)) is None:
            raise ModelError(
                f"it holds {quote(name)}, which is no LoRA factor of a layer's projection",
                note="whole modules (`modules_to_save`), embeddings and the head cannot differ between requests",
                hint=_MERGE,
            )
        by_module[match[1]][match[2]] = tensor
    known, pairs = targets(model.spec), {}
    for module, factors in by_module.items():
        if (renamed := model.rename(f"{module}.weight")) is None:
            continue  # of a part that is not loaded, such as the tower of a model that serves only text
        target = target_of(renamed.removesuffix(".weight"))
        if target is None or target not in known:
            raise _no_such_target(module, target, model)
        if len(factors) < 2 or target in pairs:
            raise ModelError(
                f"it does not have one `lora_A` and one `lora_B` for {quote(module)}", kind="corrupt-weights"
            )
        pairs[target] = module, factors["A"], factors["B"]
    if not pairs:
        raise ModelError(f"none of its {len(tensors)} tensors changes the language model")
    return pairs


def _no_such_target(module: str, target: str | None, model: Model) -> ModelError:
    if target is not None and int(target.partition(".")[0]) >= (count := len(model.spec.layers)):
        return ModelError(f"it changes {quote(module)}, and the model has {count} layers", hint=_OTHER_MODEL)
    names = dict.fromkeys(name.partition(".")[2] for name in targets(model.spec))
    return ModelError(
        f"it changes {quote(module)}, which takes no adapter here",
        note=f"those that do are {', '.join(names)}, in the language model's layers and outside its routed experts",
        hint=f"if it was trained on this model, {_MERGE}",
    )


def _check_shapes(module: str, down: StoredTensor, up: StoredTensor, shape: Shape, rank: int, base: object) -> None:
    if down.dtype != up.dtype or down.dtype not in FLOATS:
        raise ModelError(
            f"its factors of {quote(module)} are stored as {quote(down.dtype)} and {quote(up.dtype)}",
            note=f"both must be the same one of {', '.join(FLOATS)}",
        )
    if (down.shape[1:], up.shape[:-1]) != ((shape.inputs,), (shape.outputs,)):
        raise ModelError(
            f"its factors of {quote(module)} are {quote(down.shape)} and {quote(up.shape)}, "
            f"and the model's matrix has {shape.inputs} inputs and {shape.outputs} outputs",
            note=f"it was trained on {quote(base)}" if base else None,
            hint=_OTHER_MODEL,
        )
    if (down.shape[0], up.shape[1]) != (rank, rank):
        raise ModelError(
            f"its factors of {quote(module)} are {down.shape} and {up.shape}, and {_CONFIG} gives them the rank {rank}",
            hint=f"check that {_CONFIG} belongs to these weights",
        )


def _check_rank(module: str, rank: int, limit: int) -> None:
    if rank > limit:
        raise ModelError(
            f"its rank is {rank} in {quote(module)}, and `--max-lora-rank` is {limit}",
            hint=f"start with `--max-lora-rank {rank}`" if rank <= MAX_RANK else _MERGE,
        )


def _read(file: BinaryIO, tensor: StoredTensor, module: str) -> bytes:
    import numpy as np  # which a front without adapters or media has no need of

    file.seek(tensor.offset)
    data = file.read(tensor.nbytes)
    if len(data) < tensor.nbytes or stamp_of(os.fstat(file.fileno())) != tensor.stamp:
        raise ModelError(f"{tensor.path} changed while it was being read", hint="load it once it is written")
    exponent, integers = _EXPONENTS[tensor.dtype]
    if (np.frombuffer(data, integers) & exponent == exponent).any():
        raise ModelError(
            f"its factors of {quote(module)} hold NaN or infinity",
            hint="take a checkpoint from before its training diverged",
            kind="corrupt-weights",
        )
    return data
