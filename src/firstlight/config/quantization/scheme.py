"""How matrices are quantized, whichever tool wrote the checkpoint."""

import re
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct

from firstlight.config.checkpoint import DTYPE_BYTES

Kind = Literal["fp8", "int8", "int6", "int5", "int4"]
BITS = {"fp8": 8, "int8": 8, "int6": 6, "int5": 5, "int4": 4}
# `bytes` is one value in each byte, and `words` is compressed-tensors' `pack-quantized`.
Storage = Literal["bytes", "words", "awq", "gptq"]

_LONGEST_GROUP = 128
_VOCABULARY = re.compile(r"(^|\.)(lm_head|embed_tokens|word_embeddings)$")
# Small, sensitive to rounding, or not held as a projection. Qwen's own FP8 releases leave these alone.
_DELICATE = re.compile(
    r"(^|\.)(in_proj_[ab]|gate|router|shared_expert_gate|conv1d|kv_b_proj)$"
    r"|^(visual|(acoustic|semantic)_tokenizer_encoder|multi_modal_projector)\."
)


def is_delicate(module: str) -> bool:
    return _DELICATE.search(module) is not None


def is_vocabulary(module: str) -> bool:
    return _VOCABULARY.search(module) is not None


def run_size(kind: Kind) -> int:
    """The groups of a matrix that is multiplied as integers are multiples of this."""
    return 16 if kind == "int6" else 32


class HeldLayout(NamedTuple):
    """A quantized matrix in memory, where each row has its own scales, whatever the blocks on disk."""

    kind: Kind
    group_size: int | None  # None: a whole row
    zero_points: bool
    scale_dtype: str
    ordered: bool
    offsets: bool = False  # as in `kernels.interface.Quantized`
    integer: bool = False

    def stored_group_size(self, inputs: int) -> int:
        """The C++ rungs store a long group as several, each with a copy of its scale. Short sums also round less."""
        unit = run_size(self.kind) if self.integer else 1
        if self.group_size and self.group_size < inputs:
            return next(size for size in range(_LONGEST_GROUP, 0, -unit) if self.group_size % size == 0)
        return min(-(-inputs // unit) * unit, _LONGEST_GROUP)

    def nbytes(self, rows: int, inputs: int) -> int:
        """As the C++ rungs hold it."""
        size, header = self.stored_group_size(inputs), DTYPE_BYTES[self.scale_dtype] * (1 + self.offsets)
        group_bytes = -(-size // 8) * BITS[self.kind] + header + self.zero_points
        return -(-rows // 16) * 16 * -(-inputs // size) * group_bytes + 4 * inputs * self.ordered

    def gpu_nbytes(self, rows: int, inputs: int) -> int:
        """As a GPU's rungs hold it, which pad groups to 32 codes and rows to 64 bytes, and scale each row once more."""
        size = min(self.group_size or inputs, inputs)
        groups = -(-inputs // size)
        columns = groups * -(-size // 32) * 32 if groups > 1 and size % 32 else inputs
        codes = -(-columns // (128 if self.kind == "int4" else 64)) * 64
        scales = 4 + groups * (DTYPE_BYTES[self.scale_dtype] + self.zero_points)
        return rows * (codes + scales) + 4 * columns * self.ordered


class Scheme(Struct, frozen=True, array_like=True):
    storage: Storage
    kind: Kind
    block_rows: int | None  # the rows that share a scale; None for all
    group_size: int | None  # the inputs that share a scale; None for all
    symmetric: bool = True
    ordered: bool = False  # activation order: a group's inputs are scattered
    zero_offset: int = 0  # zero points are stored less this
    integer: bool = False  # multiplied as integers
    offsets: bool = False  # as in `kernels.interface.Quantized`

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    def grid(self, rows: int, inputs: int) -> tuple[int, int]:
        """The scales of a matrix: how many down, and how many across."""
        return -(-rows // (self.block_rows or rows)), -(-inputs // (self.group_size or inputs))

    def layout(self, scale_dtype: str) -> HeldLayout:
        return HeldLayout(
            self.kind, self.group_size, not self.symmetric, scale_dtype, self.ordered, self.offsets, self.integer
        )


class Rule(Struct, frozen=True, dict=True):
    """A scheme, and the modules that the settings give it to, by the checkpoint's names."""

    scheme: Scheme | None  # None: left unquantized
    names: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()  # anchored at the start

    @cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern) for pattern in self.patterns]

    def covers(self, module: str) -> bool:
        return module in self.names or any(pattern.match(module) for pattern in self._compiled)


class Quantization(Struct, frozen=True, dict=True):
    method: str  # as `--quantization` names it
    rules: tuple[Rule, ...]  # the first that covers a module decides
    at_load: bool = False  # the checkpoint itself is not quantized
    also_asks: tuple[str, ...] = ()  # what else the checkpoint would have quantized: activations, the KV cache
    vocabulary: Scheme | None = None  # what the loader makes of the embedding and the head

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def makes_integers(self) -> bool:
        return self.at_load and self.method != "fp8"

    @property
    def made_scale_dtype(self) -> str:
        """Of the scales that the loader makes itself. Random ones are 16-bit, like most published ones."""
        is_half = self.makes_integers or self.method == "gguf"
        return "float16" if is_half else "float32" if self.at_load else "bfloat16"

    def scheme_of(self, module: str) -> Scheme | None:
        """For a module whose tensors are quantized. Skip lists have no say: published ones match too much."""
        if len(self.schemes) == 1:
            return self.schemes[0]
        return next((rule.scheme for rule in self.rules if rule.scheme and rule.covers(module)), None)

    def scheme_for(self, module: str) -> Scheme | None:
        """For a module that has no quantized tensors to go by: one quantized at load, or random."""
        if is_vocabulary(module):
            return self.vocabulary
        if is_delicate(module):
            return None
        return next((rule.scheme for rule in self.rules if rule.covers(module)), None)
