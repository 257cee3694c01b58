"""From the quantized formats on disk to plain codes, scales and zero points. docs/quantization.md describes them."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from msgspec import structs

from firstlight.config.checkpoint import StoredTensor
from firstlight.config.quantization.packed import WRONG_CONFIG, PackedMatrix
from firstlight.exceptions import ModelError
from firstlight.kernels.interface import Quantized
from firstlight.layers.base import Codes, Form, Portion
from firstlight.loader.files import Array, Files, as_tensor, covering, row_ranges, within
from firstlight.loader.sources import Source

# AWQ and GPTQ store a matrix transposed. It is read in bands of this many weights, with one read per stored line.
BAND_VALUES = 2**26
_EXPONENT_BITS = {"float32": 0x7F800000, "float16": 0x7C00, "bfloat16": 0x7F80}
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of its eight outputs lies


class Unpacked(Source):
    """Of a matrix whose shape `PackedMatrix.check` has accepted."""

    def __init__(self, files: Files, matrix: PackedMatrix, portion: Portion) -> None:
        super().__init__(portion)
        self._files, self._matrix, self._scheme = files, matrix, matrix.scheme
        (self._rows, self._inputs), self._columns = portion.shape, portion.inputs
        self._per_word = 32 // self._scheme.bits
        self._layout = Quantized.of(matrix.layout, len(self._columns))
        self._order = self._read_order()
        self.form = Form(self._layout, None if self._order is None else torch.from_numpy(self._order))

    def _read_run(self, run: range) -> Iterator[tuple[range, Codes]]:
        height, width = self._scheme.block_rows or self._rows, self._scheme.group_size or self._inputs
        down, across = covering(run, height), covering(self._columns, width)  # in the grid of the scales
        scales, zeros = self._read_scales(down, across), self._read_zeros(down, across)
        for rows, codes in self._read_codes(run):
            ordered = np.ascontiguousarray(codes) if self._order is None else codes.take(self._order, axis=1)
            blocks = np.arange(rows.start, rows.stop) // height - down.start
            own_scales = as_tensor(np.ascontiguousarray(scales[blocks]), self._matrix.scales.dtype)
            own_zeros = None if zeros is None else torch.from_numpy(np.ascontiguousarray(zeros[blocks]))
            yield rows, Codes(torch.from_numpy(ordered), own_scales, own_zeros)

    def _read_codes(self, run: range) -> Iterator[tuple[range, Array]]:
        shape, storage, columns = (self._rows, self._inputs), self._scheme.storage, self._columns
        if storage in ("awq", "gptq"):
            for band in row_ranges(run, shape, values=BAND_VALUES):
                yield from self._read_band(band)
            return
        for rows in row_ranges(run, shape):
            stored = self._files.part(self._matrix.codes, rows, self._words(columns) if storage == "words" else columns)
            if storage == "words":
                yield rows, self._unpack(stored, columns)
            elif self._scheme.kind == "int8":
                yield rows, _unsigned(stored, 128)
            elif stored.max() == 0xFF or stored.view(np.int8).max() == 0x7F:
                raise self._damaged("weights that are NaN")
            else:
                yield rows, stored

    def _read_band(self, band: range) -> Iterator[tuple[range, Array]]:
        is_awq = self._scheme.storage == "awq"
        lines, per_column = (self._columns, 8) if is_awq else (self._words(self._columns), 1)
        words = self._files.part(self._matrix.codes, lines, covering(band, per_column))
        for rows in row_ranges(band, (self._rows, self._inputs)):
            # Copied before it is turned: the band's lines are far apart, often by a power of two that defeats caches.
            turned = words[:, within(covering(rows, per_column), band.start // per_column)].copy().T.copy()
            yield rows, _awq_rows(turned, rows) if is_awq else self._unpack(turned, self._columns)

    def _words(self, run: range) -> range:
        return covering(run, self._per_word)

    def _unpack(self, words: Array, run: range) -> Array:
        """From the words that cover a run, along the last dimension, to its codes."""
        return _fields(words, self._scheme.bits)[:, within(run, run.start - run.start % self._per_word)]

    def _read_grid(self, stored: StoredTensor, down: range, across: range) -> Array:
        """A copy of [down, across] of the scales or zero points, however they are shaped and turned on disk."""
        groups = self._scheme.grid(self._rows, self._inputs)[1]
        others = math.prod(stored.shape) // groups
        if self._scheme.storage in ("awq", "gptq"):
            return self._files.part(structs.replace(stored, shape=(groups, others)), across, down).copy().T
        return self._files.part(structs.replace(stored, shape=(others, groups)), down, across).copy()

    def _read_scales(self, down: range, across: range) -> Array:
        scales, exponent = self._read_grid(self._matrix.scales, down, across), _EXPONENT_BITS[self._matrix.scales.dtype]
        if (scales.view(f"i{scales.itemsize}") & exponent).max() == exponent:
            raise self._damaged("scales that are not finite")
        return scales

    def _read_zeros(self, down: range, across: range) -> Array | None:
        """As codes. A symmetric matrix needs none, but some carry them."""
        scheme, middle, stored = self._scheme, self._layout.middle, self._matrix.zeros
        if stored is None:
            return None
        if stored.dtype != "int32":
            zeros = _unsigned(self._read_grid(stored, down, across), middle)
        elif scheme.storage == "awq":
            zeros = _awq_rows(self._read_grid(stored, self._words(down), across), down)
        else:
            zeros = self._unpack(np.ascontiguousarray(self._read_grid(stored, self._words(down), across).T), down).T
        if not scheme.symmetric:
            zeros += scheme.zero_offset
            zeros &= 2**scheme.bits - 1  # with the offset, a zero point of 0 is stored as the largest code
            return zeros
        # The middle with the offset or without it: symmetric GPTQ files of the second format often claim the first.
        if not middle - scheme.zero_offset <= int(zeros.min()) == int(zeros.max()) <= middle:
            raise ModelError(
                f"the config calls {self._matrix.module} symmetric, but it has zero points of its own",
                hint=WRONG_CONFIG,
            )
        return None

    def _read_order(self) -> Array | None:
        """The inputs, sorted by their groups. None if they already are."""
        if self._matrix.groups is None:
            return None
        groups = self._files.whole(self._matrix.groups).reshape(-1)
        group_size = min(self._scheme.group_size or self._inputs, self._inputs)
        in_order = np.arange(self._inputs) // group_size
        if (groups == in_order).all() or (not self._scheme.ordered and (groups == -1).all()):  # -1: never filled in
            return None
        order = groups.argsort(kind="stable")
        if (groups[order] != in_order).any():
            raise ModelError(
                f"the g_idx of {self._matrix.module} does not put its {self._inputs} inputs into "
                f"{in_order[-1] + 1} groups of {group_size}",
                note=f"it names {len(np.unique(groups))} groups, from {groups.min()} to {groups.max()}",
                hint=WRONG_CONFIG,
            )
        if self._portion.columns is not None:
            raise ModelError(
                f"{self._matrix.module} is in activation order, and the config says that it is not",
                note="shards are laid out by the config, before any weight is read",
                hint="set `desc_act` or `actorder` in the quantization settings, or use `--pipeline-parallel-size`",
            )
        return order.astype(np.int32)

    def _damaged(self, evidence: str) -> ModelError:
        return ModelError(
            f"{self._matrix.module} has {evidence}",
            note=f"it is in {self._matrix.codes.path}",
            hint="download the model again; if that does not help, its quantization went wrong",
            kind="corrupt-weights",
        )


def _unsigned(signed: Array, middle: int) -> Array:
    return signed.view(np.uint8) + np.uint8(middle)  # wraps around


def _fields(words: Array, bits: int) -> Array:
    """The 4-bit or 8-bit fields of int32 words, lowest first, along the last dimension."""
    if bits == 8:
        return words.view(np.uint8)
    pairs = words.view(np.uint8).astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _awq_rows(words: Array, rows: range) -> Array:
    """From the [outputs / 8, inputs] words that cover some rows to their [outputs, inputs] codes."""
    codes = np.empty((len(words), 8, words.shape[1]), np.uint8)
    for output, field in enumerate(_AWQ_FIELDS):
        np.right_shift(words, 4 * field, out=codes[:, output], casting="unsafe")
    codes &= 0x0F
    return codes.reshape(-1, words.shape[1])[within(rows, rows.start - rows.start % 8)]
