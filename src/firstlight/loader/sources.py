"""Where a tensor's rows come from. `unpacking.py` has the source for those that are stored quantized."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from msgspec import structs
from torch import Tensor
from torch.nn.functional import pad

from firstlight import progress
from firstlight.config.checkpoint import StoredTensor
from firstlight.config.quantization.scheme import BITS, HeldLayout, Scheme
from firstlight.kernels.interface import Quantized
from firstlight.layers.base import Codes, Form, Portion
from firstlight.loader.files import Files, as_tensor, covering, row_ranges, within

_FP8_MAX = 448.0
_RANDOM_DEVIATION = 0.02


class Source(ABC):
    """One rank's portion of a tensor."""

    form: Form | None = None  # None: its pieces are plain values

    def __init__(self, portion: Portion) -> None:
        self._portion = portion

    @abstractmethod
    def _read_run(self, run: range) -> Iterator[tuple[range, Tensor | Codes]]:
        """Pieces of some adjacent rows, in order, each with the rows that it holds."""

    def pieces(self) -> Iterator[tuple[int, Tensor | Codes]]:
        """The index of each piece's first row among those held, and the piece, which is valid until the next."""
        first = 0
        for run in self._portion.rows:
            for rows, piece in self._read_run(run):
                yield first, piece
                first += len(rows)

    def values(self) -> Iterator[tuple[int, Tensor]]:
        """The pieces, dequantized."""
        for first, piece in self.pieces():
            if isinstance(piece, Codes):
                assert self.form is not None
                layout, order = self.form
                piece = layout.dequantize(*piece)
                piece = piece if order is None else piece[:, order.argsort()]
            yield first, piece


class Plain(Source):
    def __init__(self, files: Files, stored: StoredTensor, portion: Portion) -> None:
        super().__init__(portion)
        self._files, self._stored = files, stored if stored.shape else structs.replace(stored, shape=(1,))

    def _read_run(self, run: range) -> Iterator[tuple[range, Tensor]]:
        for rows in row_ranges(run, self._stored.shape):
            yield rows, as_tensor(self._files.part(self._stored, rows, self._portion.columns), self._stored.dtype)


class ToBeRounded(Plain):
    """Plain values for a matrix of integers, which the kernels round as it is filled."""

    def __init__(self, files: Files, stored: StoredTensor, portion: Portion, held: HeldLayout) -> None:
        super().__init__(files, stored, portion)
        self.form = Form(Quantized.of(held, len(portion.inputs)))


class RoundedToFp8(Source):
    """Quantizes a stored matrix as it is read. A block's scale takes its largest magnitude to FP8's.

    A shard reads all of each block that it has a part of, so that its codes are those of one rank.
    """

    def __init__(self, files: Files, stored: StoredTensor, portion: Portion, scheme: Scheme) -> None:
        super().__init__(portion)
        self._files, self._stored, self._scheme = files, stored, scheme
        self.form = Form(Quantized.of(scheme.layout("float32"), len(portion.inputs)))

    def _read_run(self, run: range) -> Iterator[tuple[range, Codes]]:
        shape, own, is_one_block = self._stored.shape, self._portion.inputs, self._scheme.block_rows is None
        height, width = self._scheme.block_rows or 1, min(self._scheme.group_size or shape[1], shape[1])
        columns, width = (own, len(own)) if is_one_block else (_whole_blocks(own, width, shape[1]), width)
        for rows in row_ranges(_whole_blocks(run, height, shape[0]), shape, math.lcm(height, 16)):
            peak = self._peak if is_one_block else None
            values = self._read(rows, columns).float()
            if len(columns) % width or len(rows) % height:
                values = pad(values, (0, -len(columns) % width, 0, -len(rows) % height))
            blocks = values.view(-1, height, values.shape[1] // width, width)
            peaks = blocks.abs().amax((1, 3), keepdim=True) if peak is None else peak
            scales = (peaks / _FP8_MAX).clamp(min=torch.finfo().tiny)
            blocks.div_(scales).clamp_(-_FP8_MAX, _FP8_MAX)
            kept = _overlap(rows, run)
            here = within(kept, rows.start)
            codes = values[here, within(own, columns.start)].to(torch.float8_e4m3fn).view(torch.uint8)
            yield kept, Codes(codes, scales.expand_as(blocks)[..., 0].flatten(0, 1)[here].contiguous())

    def _read(self, rows: range, columns: range | None = None, *, again: bool = False) -> Tensor:
        return as_tensor(self._files.part(self._stored, rows, columns, again=again), self._stored.dtype)

    @cached_property
    def _peak(self) -> Tensor:
        shape = self._stored.shape
        pieces = (self._read(rows, again=True) for rows in row_ranges(range(shape[0]), shape))
        return torch.stack([torch.stack(piece.aminmax()) for piece in pieces]).abs().max().float()


def _whole_blocks(run: range, size: int, total: int) -> range:
    blocks = covering(run, size)
    return range(blocks.start * size, min(blocks.stop * size, total))


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


class Noise:
    """Random pieces are cut from a few random vectors, which is as fast as loading.

    A piece depends only on its key and shape, so any split of a model has the weights of one rank.
    """

    def __init__(self) -> None:
        self._vectors: dict[tuple[int, str | None], Tensor] = {}
        self._orders: dict[int, Tensor] = {}

    def cut(self, key: str, rows: int, *shape: int, kind: str | None = None) -> Tensor:
        """Values, or codes of that `kind`."""
        count = rows * math.prod(shape)
        length = 2 << (count - 1).bit_length()
        if (length, kind) not in self._vectors:
            self._vectors[length, kind] = self._draw(length, kind)
        start = zlib.crc32(key.encode()) % (length - count)
        return self._vectors[length, kind][start : start + count].view(rows, *shape)

    def order(self, inputs: int) -> Tensor:
        if inputs not in self._orders:
            self._orders[inputs] = torch.randperm(inputs, generator=_seeded(inputs), dtype=torch.int32)
        return self._orders[inputs]

    def _draw(self, count: int, kind: str | None) -> Tensor:
        normal = torch.randn(count, generator=_seeded(count))
        if kind is None:
            return normal * _RANDOM_DEVIATION
        if kind == "fp8":
            return (2 * normal).to(torch.float8_e4m3fn).view(torch.uint8)
        return ((2 * normal).round().clamp(-7, 7) + (1 << BITS[kind] - 1)).to(torch.uint8)


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


class Random(Source):
    def __init__(self, noise: Noise, name: str, portion: Portion, held: HeldLayout | None) -> None:
        super().__init__(portion)
        self._noise, self._name, self._shape = noise, name, portion.shape or (1,)
        if held is not None:
            inputs = len(portion.inputs)
            self.form = Form(Quantized.of(held, inputs), noise.order(inputs) if held.ordered else None)

    def _read_run(self, run: range) -> Iterator[tuple[range, Tensor | Codes]]:
        layout = self.form.layout if self.form else None
        for rows in row_ranges(range(self._shape[0]), self._shape):
            if not (kept := _overlap(rows, run)):
                continue
            progress.tick()
            key, kind = f"{self._name} {rows.start}", layout.kind if layout else None
            piece = self._noise.cut(key, len(rows), *self._shape[1:], kind=kind)[within(kept, rows.start)]
            if self._portion.columns is not None:
                piece = piece[:, within(self._portion.columns, 0)].contiguous()
            if layout is None:
                yield kept, piece
                continue
            grid = len(kept), layout.groups(piece.shape[1])
            scales = torch.full(grid, _RANDOM_DEVIATION / 2, dtype=layout.scale_dtype)
            zeros = torch.full(grid, layout.middle, dtype=torch.uint8) if layout.zero_points else None
            yield kept, Codes(piece, scales, -layout.middle * scales if layout.offsets else zeros)
