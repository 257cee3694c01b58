"""A GGUF file's tensors under the names of a Hugging Face checkpoint, and the forms that they are held in."""

import math
import re
from collections import Counter, defaultdict

from msgspec import Struct, structs

from firstlight.config.checkpoint import StoredTensor, stamp_of
from firstlight.config.gguf.formats import FLOAT_DTYPES, FORMATS, Format, name_of_type
from firstlight.config.gguf.header import TensorInfo, damaged
from firstlight.config.gguf.parts import Gguf
from firstlight.config.gguf.settings import ROPE_DIVISORS, read_architecture
from firstlight.config.quantization.scheme import HeldLayout, Kind, Quantization, Rule, Scheme
from firstlight.config.text_files import unreadable
from firstlight.exceptions import ModelError
from firstlight.log import logger, quote

_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{expert}}.{part}_proj" for part in ("gate", "up", "down")},
}
_NAME = re.compile(r"(?:blk\.([0-9]+)\.)?(\w+)\.(weight|bias)")
_KINDS: dict[int, Kind] = {4: "int4", 5: "int5", 6: "int6", 8: "int8"}
_MOST_MATRICES = 2**18  # with each expert's counted


class BlockMatrix(Struct, frozen=True, array_like=True, tag="blocks"):
    """A matrix in one of GGUF's quantized types."""

    module: str
    format: Format
    codes: StoredTensor  # [rows, bytes]: the blocks, scales and all
    layout: HeldLayout | None  # None: it is dequantized

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] // self.format.nbytes * self.format.values


def stored_scheme(format: Format) -> Scheme:
    return Scheme("bytes", _KINDS[format.bits], 1, format.group_size, integer=True, offsets=format.offsets)


def _held_scheme(format: Format, integer: bool) -> Scheme | None:
    """Only integer products know offsets, and codes of 5 and 6 bits."""
    if not format.bits or (format.offsets and not integer):
        return None
    scheme = stored_scheme(format)
    return scheme if integer else structs.replace(scheme, kind="int4" if format.bits == 4 else "int8", integer=False)


class GgufTensors:
    """Refuses, from the headers alone, whatever could not be loaded."""

    def __init__(self, gguf: Gguf) -> None:
        self._gguf = gguf
        self._tensors = {name: entry for name, entry in gguf.tensors.items() if name != ROPE_DIVISORS}
        types = Counter(tensor.type for _, tensor in self._tensors.values())
        if unknown := sorted(types.keys() - FORMATS.keys()):
            raise ModelError(
                f"{gguf.name} has tensors in {', '.join(map(name_of_type, unknown[:8]))}, which is not supported",
                note=f"the supported are {', '.join(format.name for format in FORMATS.values())}",
                hint="use the model's Q4_K_M, Q5_K_M, Q6_K, Q4_0 or Q8_0 file",
            )
        if sum(math.prod(tensor.shape[:-2]) for _, tensor in self._tensors.values()) > _MOST_MATRICES:
            raise damaged(gguf.name, f"it has over {_MOST_MATRICES:,} matrices")
        self._names = {name: self._rename(name, tensor) for name, (_, tensor) in self._tensors.items()}
        self.quantized_formats = [FORMATS[number] for number, _ in types.most_common() if FORMATS[number].bits]

    def quantization(self, *, integer: bool) -> Quantization:
        """For parting the model between shards, and for random weights. The file's own need only `locate`."""
        modules: defaultdict[Scheme | None, set[str]] = defaultdict(set)
        for name, (_, tensor) in self._tensors.items():
            scheme = _held_scheme(FORMATS[tensor.type], integer)
            modules[scheme].update(each.removesuffix(".weight") for each in self._names[name])
        rules = tuple(Rule(scheme, frozenset(names)) for scheme, names in modules.items() if scheme)
        embedding = FORMATS[self._tensors["token_embd.weight"][1].type]
        return Quantization("gguf", rules, vocabulary=_held_scheme(embedding, integer))

    def warn_of_widening(self) -> None:
        """For a start without integer products."""
        changed = (format for format in self.quantized_formats if format.offsets or format.bits in (5, 6))
        changes = [f"{each.name} is {'dequantized' if each.offsets else 'widened to 8 bits'}" for each in changed]
        if changes:
            logger.warning("without integer products, the weights take more memory: %s", ", ".join(changes))

    def locate(self, head_dim: int, *, integer: bool, downloaded: bool) -> dict[str, StoredTensor | BlockMatrix]:
        """Until the files are `downloaded`, this is good only for counting bytes."""
        stamps = {part: self._stamp(part) if downloaded else (0, 0) for part in self._gguf.headers}
        is_paired = read_architecture(self._gguf) == "llama"
        found: dict[str, StoredTensor | BlockMatrix] = {}
        for name, (part, tensor) in self._tensors.items():
            format, shape = FORMATS[tensor.type], tensor.shape[-2:]
            paired_rows = head_dim if is_paired and name.split(".")[-2] in ("attn_q", "attn_k") else 0
            if paired_rows and (shape[0] % paired_rows or paired_rows % 2):
                raise damaged(self._gguf.name, f"{name} has {shape[0]} rows, and a head has {head_dim}")
            if format.bits:
                shape = shape[0], shape[1] // format.values * format.nbytes
            path, dtype = str(self._gguf.folder / part), FLOAT_DTYPES.get(format.name, "int8")
            first = StoredTensor(path, tensor.offset, dtype, shape, stamps[part], paired_rows)
            layout = scheme.layout("float16") if (scheme := _held_scheme(format, integer)) else None
            for index, own_name in enumerate(self._names[name]):
                stored = structs.replace(first, offset=first.offset + index * first.nbytes)
                found[own_name] = BlockMatrix(name, format, stored, layout) if format.bits else stored
        return found

    def _stamp(self, part: str) -> tuple[int, int]:
        path = self._gguf.folder / part
        try:
            size, _ = stamp = stamp_of(path.stat())
        except OSError as error:
            raise unreadable(path, error) from None
        if size != (expected := self._gguf.headers[part].file.size):
            raise damaged(str(path), f"it has {size:,} bytes, and had {expected:,} when its header was read")
        return stamp

    def _rename(self, name: str, tensor: TensorInfo) -> list[str]:
        """A stack of experts has a name for each."""
        layer, stem, suffix = match.groups() if (match := _NAME.fullmatch(name)) else (None, "", "")
        module = (_OUTSIDE_LAYERS if layer is None else _IN_LAYERS).get(stem)
        if module is None:
            raise ModelError(
                f"{self._gguf.name} has the tensor {quote(name)}, which the model has no place for",
                hint="pass the model's safetensors checkpoint, or a file converted from it without extras",
            )
        is_vector = suffix == "bias" or stem.endswith("norm")
        axes = 1 if is_vector else 3 if stem.endswith("_exps") else 2
        if len(tensor.shape) != axes or (is_vector and FORMATS[tensor.type].bits):
            raise damaged(self._gguf.name, f"{name} is {name_of_type(tensor.type)} of the shape {tensor.shape}")
        prefix, experts = "" if layer is None else f"model.layers.{layer}.", range(math.prod(tensor.shape[:-2]))
        return [f"{prefix}{module.format(expert=expert)}.{suffix}" for expert in experts]
