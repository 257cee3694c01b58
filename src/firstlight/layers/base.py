"""What layers are built on, and how they ask for their weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firstlight.config.sharding import Cut, Share
from firstlight.kernels.interface import Kernels, Quantized
from firstlight.parallel.group import Group


@dataclass(frozen=True)
class Backend:
    kernels: Kernels
    dtype: torch.dtype  # of the weights that are not quantized
    group: Group = field(default_factory=Group)
    share: Share = field(default_factory=Share)


# A side of a tensor: whole, parted between the shards, or made of segments that are each parted on their own.
Side = int | Cut | tuple[Cut, ...]


class Portion(NamedTuple):
    """What a rank holds of one of the checkpoint's tensors."""

    shape: tuple[int, ...]  # of all of it
    rows: tuple[range, ...]  # held end to end
    columns: range | None = None  # of a matrix; None for all

    @classmethod
    def of(cls, rows: Side, *others: int | Cut) -> "Portion":
        """Of the other sides, only a matrix's columns may be cut."""
        segments = (Cut((range(rows),)),) if isinstance(rows, int) else (rows,) if isinstance(rows, Cut) else rows
        runs, total = [], 0
        for segment in segments:
            runs.append(range(total + segment.own.start, total + segment.own.stop))
            total += segment.total
        columns = next((side.own for side in others if isinstance(side, Cut) and side.size < side.total), None)
        return cls((total, *(side if isinstance(side, int) else side.total for side in others)), tuple(runs), columns)

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.rows))

    @property
    def inputs(self) -> range:
        """The columns held."""
        return self.columns or range(self.shape[1])


@dataclass(frozen=True)
class Weight:
    """A tensor that a layer expects of the checkpoint. One that is stored quantized arrives dequantized."""

    name: str
    portion: Portion
    write: Callable[[int, Tensor], None]  # takes the index of the first row among those held, and some rows


def tensor_weight(name: str, target: Tensor, portion: Portion | None = None, *, plus: float = 0.0) -> Weight:
    """Fills `target` with the checkpoint's values, by default all of them, and adds `plus` to each."""
    rows = target.view(target.shape or (1,))

    def write(first: int, values: Tensor) -> None:
        rows[first : first + len(values)].copy_(values.float() + plus if plus else values)

    return Weight(name, portion or Portion(tuple(target.shape), (range(len(rows)),)), write)


class Elsewhere(NamedTuple):
    """A tensor, or all those of a module, that other ranks hold and check."""

    name: str


class Codes(NamedTuple):
    """Some rows of a quantized matrix, as `Kernels.write_codes` takes them."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None


class Form(NamedTuple):
    """How a quantized matrix is to be held."""

    layout: Quantized
    order: Tensor | None = None


WriteRows = Callable[[int, Tensor | Codes], None]


@dataclass(frozen=True)
class Projections:
    """Matrices that a layer expects of the checkpoint, and holds quantized if that is how they come."""

    portions: Mapping[str, Portion]  # by name
    allocate: Callable[[Sequence[Form | None]], Sequence[WriteRows]]  # one of each per matrix; None: not quantized


@dataclass(frozen=True)
class Table:
    """A matrix whose rows are looked up. It stays quantized only in an `integer` layout."""

    name: str
    portion: Portion
    allocate: Callable[[Form | None], WriteRows]


Wanted = Weight | Table | Projections | Elsewhere


class Layer(nn.Module):
    """A module that owns weights. All of a model's arithmetic happens in layers."""

    def weights(self, path: str) -> Iterator[Wanted]:
        """`path` is the layer's dotted name in the model."""
        raise NotImplementedError


class Absent(Layer):
    """Stands where another stage has a module."""

    def weights(self, path: str) -> Iterator[Elsewhere]:
        yield Elsewhere(path)
