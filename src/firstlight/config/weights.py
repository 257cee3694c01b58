"""A model's weights as the front knows them: where each lies, in what form, and the memory it will take."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from msgspec import Struct, structs

from firstlight.config.checkpoint import DTYPE_BYTES, FLOATS, Rename, StoredTensor, find_tensors
from firstlight.config.gguf.tensors import BlockMatrix
from firstlight.config.quantization.packed import WRONG_CONFIG, PackedMatrix, gather, holds_codes
from firstlight.config.quantization.scheme import HeldLayout, Quantization, Scheme
from firstlight.config.source import OnDownload, Source
from firstlight.config.spec import EncoderSpec
from firstlight.exceptions import ModelError
from firstlight.log import logger, quote

HEAD = "lm_head.weight"
Stored = StoredTensor | PackedMatrix | BlockMatrix
_Stored = TypeVar("_Stored", bound=Stored)
_MOST_EXPERTS = 2**14
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:\.weight)?(_scale(?:_inv)?)?")


class Weights(Struct, frozen=True):
    tensors: dict[str, Stored] | None  # by the model's names; None for random weights
    quantization: Quantization | None = None

    @property
    def layouts(self) -> set[HeldLayout]:
        """Those that its quantized matrices are held in."""
        if self.quantization and (self.quantization.at_load or self.tensors is None):
            made = filter(None, (*self.quantization.schemes, self.quantization.vocabulary))
            return {scheme.layout(self.quantization.made_scale_dtype) for scheme in made}
        matrices = (each for each in (self.tensors or {}).values() if not isinstance(each, StoredTensor))
        return {matrix.layout for matrix in matrices if matrix.layout}

    @property
    def is_rounded_to_integers(self) -> bool:
        return self.quantization is not None and self.quantization.makes_integers

    @property
    def stored_bytes(self) -> int:
        """About what a load reads: scales and zero points are left out."""
        tensors = (each if isinstance(each, StoredTensor) else each.codes for each in (self.tensors or {}).values())
        return sum(tensor.nbytes for tensor in tensors if tensor.dtype in DTYPE_BYTES)

    def made_scheme(self, name: str) -> Scheme | None:
        """How the loader itself is to quantize a projection that is random, or stored unquantized."""
        if self.quantization and (self.quantization.at_load or self.tensors is None):
            return self.quantization.scheme_for(name.removesuffix(".weight"))
        return None

    def made_layout(self, name: str) -> HeldLayout | None:
        scheme = self.made_scheme(name)
        return scheme.layout(self.quantization.made_scale_dtype) if scheme and self.quantization else None

    def describe(self, dtype: str) -> str:
        quantized = ", ".join(sorted({layout.kind for layout in self.layouts}))
        kinds = f"{quantized} and {dtype}" if quantized else dtype
        return f"random {kinds}" if self.tensors is None else kinds


def find_weights(
    source: Source, quantization: Quantization | None, rename: Rename, on_download: OnDownload | None = None
) -> Weights:
    """Downloads them if need be. Stacked experts are listed one by one, as other checkpoints store them."""
    stacked = find_tensors(source, rename, on_download)
    found = [each for name, stored in stacked.items() for each in _unstack(name, stored, quantization)]
    plain = _without_twins(found)
    if quantization is None or quantization.at_load:
        _check_is_not_quantized(plain)
    gathered = gather(plain, quantization) if quantization else plain
    tensors: dict[str, Stored] = _without_twins((rename(name) or name, stored) for name, stored in gathered.items())
    if quantization and not quantization.at_load:
        _check_is_quantized(tensors, quantization)
    return Weights(tensors, quantization)


def _without_twins(named: Iterable[tuple[str, _Stored]]) -> dict[str, _Stored]:
    tensors = {}
    for name, stored in named:
        if name in tensors:
            raise ModelError(f"the checkpoint has two tensors for {name}")
        tensors[name] = stored
    return tensors


def _unstack(name: str, stored: StoredTensor, quantization: Quantization | None) -> Iterator[tuple[str, StoredTensor]]:
    match = _STACKED.fullmatch(name)
    if not match or stored.dtype not in DTYPE_BYTES or len(stored.shape) != 3:
        yield name, stored
        return
    parts, scales = match[2].split("_"), match[3] or ""
    count, rows, inputs = stored.shape
    if rows % len(parts) or not stored.nbytes or count > _MOST_EXPERTS:
        raise ModelError(f"{name} has the shape {stored.shape}, which no stack of experts has", hint=WRONG_CONFIG)
    schemes = quantization.schemes if quantization and stored.dtype not in FLOATS and len(parts) > 1 else ()
    if any(rows // 2 % (scheme.block_rows or rows) for scheme in schemes):
        raise ModelError(f"in {name}, gate and up rows share a scale, which is not supported")
    first = structs.replace(stored, shape=(rows // len(parts), inputs))
    for index in range(count * len(parts)):
        expert, part = divmod(index, len(parts))
        offset = first.offset + index * first.nbytes
        yield f"{match[1]}.{expert}.{parts[part]}_proj.weight{scales}", structs.replace(first, offset=offset)


def _check_is_not_quantized(tensors: dict[str, StoredTensor]) -> None:
    if name := next((name for name, tensor in tensors.items() if holds_codes(name, tensor)), None):
        raise ModelError(
            f"{name} is stored as {quote(tensors[name].dtype)}, and the config has no quantization settings",
            note="they belong in config.json's `quantization_config`, in quantize_config.json or in quant_config.json",
            hint=WRONG_CONFIG,
        )


def _check_is_quantized(tensors: dict[str, Stored], quantization: Quantization) -> None:
    if quantization.schemes and not any(isinstance(stored, PackedMatrix) for stored in tensors.values()):
        raise ModelError(
            f"the config says that the model is quantized with {quantization.method}, and none of its tensors is",
            hint="for a 16-bit model, remove `quantization_config` from config.json, or its file of such settings",
        )
    if quantization.also_asks:
        also = " and ".join(quantization.also_asks)
        how = "on integer products" if any(each.integer for each in quantization.schemes) else "weight-only"
        logger.info("running %s: the checkpoint's quantization of its %s is not applied", how, also)


def check_has_encoder(encoder: EncoderSpec | None, names: Iterable[str]) -> None:
    if encoder and not encoder.is_attended_to and not any(name.startswith(encoder.prefixes) for name in names):
        raise ModelError(
            "the checkpoint has no tensor of the encoder that config.json describes",
            hint="pass `--language-model-only` to serve text",
        )


def settle_tie(tensors: dict[str, Stored], embedding: str) -> bool:
    """For a config that ties the embeddings: leave one copy in `tensors`, or say that they differ."""
    if HEAD in tensors and embedding in tensors and not _are_identical(tensors[HEAD], tensors[embedding]):
        logger.warning("config.json ties the embeddings, but the checkpoint's lm_head differs: using it")
        return False
    if head := tensors.pop(HEAD, None):
        tensors.setdefault(embedding, head)
    return True


def _are_identical(a: Stored, b: Stored) -> bool:
    if not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor)):
        return False
    if (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype not in FLOATS:
        return False
    return all(x == y for x, y in zip(_pieces(a), _pieces(b), strict=True))


def _pieces(tensor: StoredTensor, size: int = 2**20) -> Iterator[bytes]:
    with open(tensor.path, "rb") as file:
        file.seek(tensor.offset)
        for done in range(0, tensor.nbytes, size):
            yield file.read(min(size, tensor.nbytes - done))
