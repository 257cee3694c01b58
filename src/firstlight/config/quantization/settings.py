"""Reads a checkpoint's quantization settings, and settles them with `--quantization`. No weight is needed."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.quantization.scheme import Kind, Quantization, Rule, Scheme, run_size
from firstlight.config.text_files import read_json
from firstlight.exceptions import ModelError, OptionError
from firstlight.log import quote
from firstlight.readers import Boolean, Integer, JsonObject, ListOf, OneOf, Text

_EVERYTHING = ("",)
_NAMES = ListOf(Text())
_OTHER_CHECKPOINT = "use the model's 16-bit, FP8, compressed-tensors, AWQ or GPTQ checkpoint"
_AT_LOAD = {
    "fp8": Scheme("bytes", "fp8", None, None),
    "fp8_per_channel": Scheme("bytes", "fp8", 1, None),
    "fp8_per_block": Scheme("bytes", "fp8", 128, 128),
    "int8": Scheme("bytes", "int8", 1, 64),
    "int4": Scheme("bytes", "int4", 1, 32),
}
# Settings that lie beside config.json, and the method that each file implies.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


def read_quantization(config: ModelConfig, folder: Path | None, asked: str | None) -> Quantization | None:
    """`asked` is `--quantization`. None for a model that stays unquantized."""
    found = _read_checkpoint(config, folder)
    if asked is None or (found and _agrees(asked, found)):
        return found
    if found and found.schemes:
        kinds = " and ".join(dict.fromkeys(scheme.kind for scheme in found.schemes))
        raise OptionError(
            f"`--quantization` asks for {asked}, and the checkpoint is {found.method} ({kinds})",
            hint="leave `--quantization` out: the format is read from the checkpoint",
        )
    if asked not in _AT_LOAD:
        raise OptionError(
            f"`--quantization` asks for {asked}, and the checkpoint is not quantized",
            note="only FP8, int8 and int4 can be made at load",
            hint=f"pass `--quantization fp8`, `int8` or `int4`, or use a checkpoint that was published in {asked}",
        )
    return Quantization(_AT_LOAD[asked].kind, (Rule(_AT_LOAD[asked], patterns=_EVERYTHING),), at_load=True)


def wants_integers(asked: bool | None, *, on_gpu: bool, by_default: bool) -> bool:
    """`asked` is `--integer-products`."""
    if asked and on_gpu:
        raise OptionError("`--integer-products` is for CPUs", hint="leave it out, or pass `--device cpu`")
    return not on_gpu and (by_default if asked is None else asked)


def settle_products(found: Quantization | None, asked: bool | None, *, on_gpu: bool) -> Quantization | None:
    """Marks the schemes that are multiplied as integers. Only then can an embedding be held quantized."""
    is_made = found is not None and found.makes_integers
    if not wants_integers(asked, on_gpu=on_gpu, by_default=is_made):
        return found
    schemes = found.schemes if found else []
    unfit = [each for each in schemes if each.kind == "fp8" or (each.group_size or 0) % run_size(each.kind)]
    if found is None or unfit or not schemes:
        has = f"{unfit[0].kind} in groups of {unfit[0].group_size or 'a row'}" if unfit else "not quantized"
        raise OptionError(
            f"`--integer-products` needs integer weights in groups of a multiple of 32, and these are {has}",
            hint="leave it out, or pass `--quantization int8` with a 16-bit checkpoint",
        )
    rules = tuple(replace(rule, scheme=rule.scheme and replace(rule.scheme, integer=True)) for rule in found.rules)
    return replace(found, rules=rules, vocabulary=replace(_AT_LOAD["int8"], integer=True) if is_made else None)


def _agrees(asked: str, found: Quantization) -> bool:
    if asked in _AT_LOAD:
        return {scheme.kind for scheme in found.schemes} == {_AT_LOAD[asked].kind}
    return asked == found.method or (asked == "moe_wna16" and found.method in ("awq", "gptq"))


def _read_checkpoint(config: ModelConfig, folder: Path | None) -> Quantization | None:
    settings, implied = _find_settings(config, folder)
    if settings is None:
        return None
    if settings.values.keys() & {"load_in_4bit", "load_in_8bit"}:
        implied = "bitsandbytes"
    method = settings.get("quant_method", Text(), implied)
    if method is None:
        raise ModelError(f"{settings.origin} has no `quant_method`", hint=_OTHER_CHECKPOINT)
    read = _METHODS.get(method.lower().replace("_", "-"))
    if read is None:
        raise _unsupported(quote(method), f"the {len(_METHODS)} supported are {', '.join(_METHODS)}")
    return read(settings)


def _find_settings(config: ModelConfig, folder: Path | None) -> tuple[ModelConfig | None, str | None]:
    """The settings, and the method to assume if they name none."""
    implied = "mlx" if isinstance(config.values.get("quantization"), dict) else None
    for key in ("quantization_config", "compression_config"):
        if values := config.get(key, JsonObject(), None):
            return ModelConfig(values, f"config.json's `{key}`"), implied
    if implied:
        return ModelConfig({}), implied
    for name, method in _SIDE_FILES.items():
        if folder and (folder / name).exists():
            values = read_json(folder / name)
            return ModelConfig(values, name), "awq" if "zero_point" in values else method
    return None, None


def _unsupported(format: str, note: str | None = None) -> ModelError:
    return ModelError(f"the quantization format {format} is not supported", note=note, hint=_OTHER_CHECKPOINT)


def _one_of(settings: ModelConfig, key: str, method: str, choices: Iterable[str], default: str) -> str:
    value: str = settings.get(key, Text(), default).lower()
    if value not in choices:
        raise _unsupported(f"{method} with `{key}` {quote(value)}", f"supported: {', '.join(choices)}")
    return value


def _integers(method: str, bits: int, widths: tuple[int, ...] = (4, 8)) -> Kind:
    if bits not in widths:
        raise _unsupported(f"{method} with {bits} bits", f"supported: {' and '.join(map(str, widths))} bits")
    return "int4" if bits == 4 else "int8"


def _group_size(size: int) -> int | None:
    return size if size > 0 else None


def _block(settings: ModelConfig, key: str) -> tuple[int, int]:
    block = settings.get(key, ListOf(COUNT))
    if len(block) != 2:
        raise ModelError(f"`{key}` is {quote(block)} in {settings.origin}, and firstlight needs it to be two sizes")
    return block[0], block[1]


def _rule(scheme: Scheme | None, names: Iterable[str] = (), patterns: Iterable[str] = ()) -> Rule:
    rule = Rule(scheme, frozenset(names), tuple(patterns))
    for pattern in rule.patterns:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ModelError(
                f"the quantization settings name modules by {quote(pattern)}, which is no regular expression",
                note=str(error),
            ) from None
    return rule


def _fp8(settings: ModelConfig) -> Quantization:
    _one_of(settings, "fmt", "fp8", ("e4m3",), "e4m3")
    blocks = settings.values.get("weight_block_size") is not None
    scheme = Scheme("bytes", "fp8", *(_block(settings, "weight_block_size") if blocks else (None, None)))
    skipped = settings.get("modules_to_not_convert", _NAMES, []) + settings.get("ignored_layers", _NAMES, [])
    return Quantization("fp8", (_rule(None, skipped), _rule(scheme, patterns=_EVERYTHING)), also_asks=("activations",))


def _awq(settings: ModelConfig) -> Quantization:
    def either(old: str, key: str) -> int:
        value: int = settings.get(old if old in settings.values else key, Integer(-1))
        return value

    for key in ("version", "format", "checkpoint_format"):
        _one_of(settings, key, "awq", ("gemm",), "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise _unsupported("awq with `backend` 'llm-awq'")
    if not settings.get("zero_point", Boolean(), True):
        raise _unsupported("awq without zero points")
    kind = _integers("awq", either("w_bit", "bits"), (4,))
    scheme = Scheme("awq", kind, 1, _group_size(either("q_group_size", "group_size")), symmetric=False)
    skipped = (f".*{re.escape(name)}" for name in settings.get("modules_to_not_convert", _NAMES, []))
    return Quantization("awq", (_rule(None, patterns=skipped), _rule(scheme, patterns=_EVERYTHING)))


def _gptq(settings: ModelConfig) -> Quantization:
    if settings.get("is_marlin_format", Boolean(), False):
        raise _unsupported("gptq with `is_marlin_format`")
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    zero_offset = int(_one_of(settings, key, "gptq", ("gptq", "gptq_v2"), "gptq") == "gptq")
    _one_of(settings, "pack_dtype", "gptq", ("int32",), "int32")

    def scheme(changes: dict[str, Any]) -> Scheme:
        own = ModelConfig({**settings.values, **changes}, settings.origin)
        kind = _integers("gptq", own.get("bits", COUNT))
        group_size = _group_size(own.get("group_size", Integer(-1)))
        ordered = own.get("desc_act", Boolean(), False) and group_size is not None
        return Scheme("gptq", kind, 1, group_size, own.get("sym", Boolean(), False), ordered, zero_offset)

    dynamic = ModelConfig(settings.get("dynamic", JsonObject(), {}), f"`dynamic` of {settings.origin}")
    skipped = _rule(None, patterns=(key[2:] for key in dynamic.values if key.startswith("-:")))
    changed = (
        _rule(scheme(dynamic.get(key, JsonObject(), {})), patterns=[key.removeprefix("+:")])
        for key in dynamic.values
        if not key.startswith("-:")
    )
    return Quantization("gptq", (skipped, *changed, _rule(scheme({}), patterns=_EVERYTHING)))


def _compressed_tensors(settings: ModelConfig) -> Quantization:
    sparsity = settings.get("sparsity_config", JsonObject(), {}).get("format", "dense")
    if sparsity != "dense":
        raise _unsupported(f"compressed-tensors {quote(sparsity)}")
    if settings.get("transform_config", JsonObject(), None):
        raise _unsupported("compressed-tensors with a `transform_config`", "its rotations must be applied at run time")

    exact, matching, classes, also_asks = [], [], [], set()
    groups = ModelConfig(settings.get("config_groups", JsonObject(), {}), f"`config_groups` of {settings.origin}")
    for name in groups.values:
        group = ModelConfig(groups.get(name, JsonObject()), f"{quote(name)} of {settings.origin}")
        if group.values.get("input_activations") or group.values.get("output_activations"):
            also_asks.add("activations")
        if weights := group.get("weights", JsonObject(), None):
            format = group.get("format", Text(), None) or settings.get("format", Text())
            scheme = _compressed_scheme(format, ModelConfig(weights, f"`weights` of {group.origin}"))
            names, patterns = _split_targets(group.get("targets", _NAMES))
            exact.append(_rule(scheme, names))
            matching.append(_rule(scheme, patterns=patterns))
            if "Embedding" in names:
                matching.append(_rule(scheme, patterns=[r".*embed\w*$"]))
            if any(name[0].isupper() and name != "Embedding" for name in names):
                classes.append(_rule(scheme, patterns=_EVERYTHING))
    if settings.values.get("kv_cache_scheme"):
        also_asks.add("KV cache")
    rules = _rule(None, *_split_targets(settings.get("ignore", _NAMES, []))), *exact, *matching, *classes
    return Quantization("compressed-tensors", rules, also_asks=tuple(sorted(also_asks, key=str.lower)))


def _split_targets(targets: list[str]) -> tuple[list[str], list[str]]:
    """The names of modules and classes, and the regular expressions."""
    return [each for each in targets if each[:3] != "re:"], [each[3:] for each in targets if each[:3] == "re:"]


def _compressed_scheme(format: str, weights: ModelConfig) -> Scheme:
    method = "compressed-tensors"
    formats = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    if format not in formats:
        raise _unsupported(f"{method} {quote(format)}", f"supported: {', '.join(formats)}")
    bits, packed = weights.get("num_bits", COUNT, 8), format == "pack-quantized"
    kind: Kind = "fp8"
    if weights.get("type", OneOf("int", "float"), "int") == "int":
        kind = _integers(method, 8 if bits == 4 and not packed else bits)  # unpacked, 4 bits take a byte
    elif bits != 8 or packed:
        raise _unsupported(f"{method} {quote(format)} with floats of {bits} bits")
    symmetric = weights.get("symmetric", Boolean(), True)
    if kind == "fp8" and not symmetric:
        raise _unsupported(f"{method} with asymmetric FP8")

    size = weights.get("group_size", Integer(-1), 0)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    strategy = _one_of(weights, "strategy", method, ("tensor", "channel", "group", "block"), implied)
    block: tuple[int | None, int | None] = (None if strategy == "tensor" else 1, None)
    if strategy == "group":
        block = 1, _group_size(weights.get("group_size", Integer(-1)))
    elif strategy == "block":
        block = _block(weights, "block_structure")
    order = weights.get("actorder", OneOf("group", "weight", "dynamic", "static", "True", "False"), None)
    return Scheme("words" if packed else "bytes", kind, *block, symmetric, order in ("group", "dynamic", "True"))


_METHODS: dict[str, Callable[[ModelConfig], Quantization]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
