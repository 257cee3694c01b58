"""The operations that every rung provides.

Activations are float32, one row per token, on the rung's device. Any of them may be a slice of columns of a wider
tensor. What is written into a matrix comes from the host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from firstlight.config.engine_config import EngineConfig
from firstlight.config.quantization.scheme import BITS, HeldLayout, Kind
from firstlight.config.spec import (
    DeltaNetSpec,
    LatentAttentionSpec,
    LightningSpec,
    PagedSpec,
    RouterSpec,
    elements_per_token,
)
from firstlight.kernels import rounding
from firstlight.kernels.adapters import AdapterBank, BankShape

NOT_FINITE = -1
ALL_MASKED = -2
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


@dataclass(frozen=True)
class Quantized:
    """A layout of codes, with a scale for each output and group of inputs. The last group may be short.

    A weight is scale * code for fp8 (e4m3), and scale * (code - zero) for the integers, whose codes
    are unsigned. Without zero points, the zero is the middle code. With `offsets`, it is scale * code + offset.

    An `integer` matrix has its inputs rounded, as `rounding.round_inputs` says. It is for CPUs, its groups are whole
    runs, and only it may be int5 or int6, have offsets, or serve as an embedding.
    """

    kind: Kind
    group_size: int
    zero_points: bool = False
    scale_dtype: torch.dtype = torch.float32  # and of the offsets
    offsets: bool = False
    integer: bool = False

    @classmethod
    def of(cls, held: HeldLayout, inputs: int) -> "Quantized":
        group_size, scale_dtype = min(held.group_size or inputs, inputs), getattr(torch, held.scale_dtype)
        return cls(held.kind, group_size, held.zero_points, scale_dtype, held.offsets, held.integer)

    @property
    def bits(self) -> int:
        return BITS[self.kind]

    @property
    def middle(self) -> int:
        return 0 if self.kind == "fp8" else 1 << self.bits - 1

    def dequantize(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """The float32 weights of what `Kernels.write_codes` takes."""

        def by_input(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(min(self.group_size, inputs), dim=1)[:, :inputs]

        inputs = codes.shape[1]
        values = _FP8_VALUES.to(codes.device)[codes.int()] if self.kind == "fp8" else codes.float()
        if zeros is not None and self.offsets:
            return values * by_input(scales) + by_input(zeros)
        return (values - (self.middle if zeros is None else by_input(zeros))) * by_input(scales)

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group_size)


Layout = torch.dtype | Quantized


@dataclass(eq=False)
class Matrix:
    """Weights in the layout of the rung that made them.

    A gated matrix stores `outputs` rows of a gate and then `outputs` rows of an up projection, and
    yields silu(gate) * up.
    """

    data: Tensor
    layout: Layout
    outputs: int
    inputs: int
    gated: bool
    order: Tensor | None = None  # [inputs], int32: stored column j multiplies x[order[j]]

    @property
    def stored_rows(self) -> int:
        return self.outputs * (2 if self.gated else 1)


@dataclass(frozen=True)
class Sequences:
    """Where a step's rows part into sequences, for the rungs whose host cannot look at the rows' buffers."""

    starts: Tensor  # [sequences + 1], int32: each one's first row, and then the count of rows
    lengths: tuple[int, ...]  # each one's count of rows
    # Each one's last position plus one. None while a graph is captured, which has one row for each and must serve any.
    contexts: tuple[int, ...] | None

    @classmethod
    def find(cls, marks: Tensor, positions: Tensor) -> "Sequences":
        """From a number for each row that only its sequence has. It waits for the device."""
        lengths = marks.cpu().unique_consecutive(return_counts=True)[1]
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
        contexts = positions.cpu()[starts[1:] - 1] + 1
        return cls(starts.to(marks.device), tuple(lengths.tolist()), tuple(contexts.tolist()))


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, or its latents, and where the rows of a step sit in them."""

    spec: PagedSpec
    data: Tensor  # [blocks, block_size * elements_per_token]; the rung owns the layout of a block
    positions: Tensor  # [rows]
    table_starts: Tensor  # [rows]: where in `block_table` the row's sequence starts
    block_table: Tensor  # the sequences' tables, end to end
    sequences: Sequences | None = None  # only the CPU's rungs do without

    @property
    def is_scaled(self) -> bool:
        """A key or a value is then codes from -127 to 127, times a scale that makes the largest of them exact."""
        return self.data.dtype == torch.int8

    @property
    def block_size(self) -> int:
        return self.data.shape[1] // elements_per_token(self.spec, "int8" if self.is_scaled else "float")


@dataclass(frozen=True)
class StateCache:
    """One recurrent layer's states. A sequence's rows are adjacent, and position 0 starts from zeros."""

    data: Tensor  # [slots, values], float32; the rung owns the layout of a slot
    positions: Tensor  # [rows], int32
    slots: Tensor  # [rows], int32: equal for the rows of one sequence, and for no others
    sequences: Sequences | None = None  # only the CPU's rungs do without


@dataclass(frozen=True, eq=False)
class Context:
    """Keys and values that every query sees whole, in the layout of the rung that made them."""

    data: Tensor
    tokens: int
    heads: int
    head_dim: int


class Texts(NamedTuple):
    """Rows that are whole texts, end to end."""

    positions: Tensor  # [rows], int32: from 0 in each
    sequences: Sequences | None = None  # only the CPU's rungs do without


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class HeadNorms(NamedTuple):
    q_weight: Tensor
    k_weight: Tensor
    eps: float


class DeltaWeights(NamedTuple):
    conv: Tensor  # [conv_size, channels]: the checkpoint's, transposed; the last row meets the newest token
    a_log: Tensor  # [value_heads]
    dt_bias: Tensor  # [value_heads]
    norm: Norm  # [value_dim]


class LightningWeights(NamedTuple):
    rates: Tensor  # [heads]: a state shrinks by exp(-rate) at each token
    head_norms: HeadNorms
    norm: Norm  # [heads * head_dim]


class LatentMaps(NamedTuple):
    """MLA's kv_b_proj by head, to be applied to queries and outputs in place of keys and values."""

    absorb: tuple[Matrix, ...]  # nope_dim to kv_rank
    expand: tuple[Matrix, ...]  # kv_rank to value_dim


class Routing(NamedTuple):
    ids: Tensor  # [rows, top_k], int32, best first; among equal scores the lower id
    weights: Tensor  # [rows, top_k]


class Expert(NamedTuple):
    gate_up: tuple[Matrix, ...]  # one gated matrix, or a gate and an up that differ in layout or order
    down: Matrix


class Draw(NamedTuple):
    temperature: float  # 0: take the most likely token
    min_p: float = 0.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    uniform: float = 0.0  # in [0, 1); picks from the cumulative probabilities in token order


class Ranking(NamedTuple):
    log_totals: Tensor  # [rows]: logsumexp; NaN where the row has no finite maximum
    ranks: Tensor  # [rows]: from 1; among equal logits the lower id comes first
    top_ids: Tensor  # [rows, top]


Forward = Callable[[int], Tensor]  # computes over the first so many rows of fixed input buffers


class Kernels(ABC):
    name: str
    device = torch.device("cpu")
    is_for_gpus = False  # it has taller tiles, and attention computes in the type of the cache

    def prepare(self, config: EngineConfig) -> None:  # noqa: B027
        """Loads or compiles all that this rank's model and its self-test can launch. Nothing is compiled later."""

    def block_size(self, config: EngineConfig) -> int:
        """Of the KV cache on this rung: the one in the plan, or a multiple of it."""
        return config.memory.block_size

    def needs_host(self, config: EngineConfig) -> str | None:
        """The operation, if any, for which a decode step of this model waits for the device, and so fits no graph."""
        return "every operation"

    @abstractmethod
    def new_matrix(
        self, outputs: int, inputs: int, layout: Layout, *, gated: bool = False, order: Tensor | None = None
    ) -> Matrix:
        """Only a quantized matrix may have an `order`."""

    @abstractmethod
    def write_rows(self, matrix: Matrix, first_row: int, values: Tensor) -> None:
        """Fills some rows of a matrix that is not quantized."""

    @abstractmethod
    def write_codes(
        self, matrix: Matrix, first_row: int, codes: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> None:
        """Fills some rows of a quantized matrix.

        `codes` is [rows, inputs], uint8, in stored order. `scales` and `zeros` are [rows, groups], and the latter
        are zero points (uint8) or offsets. A NaN code makes its row's output NaN.
        """

    def round_weights(self, values: Tensor, layout: Quantized) -> tuple[Tensor, Tensor]:
        """Codes and float16 scales for some rows, all on the host. The layout is of integers with no shift."""
        # The search takes a CPU's core half a second for a million weights, so a GPU does its own.
        codes, scales = rounding.round_weights(values.to(self.device), layout.group_size, layout.middle)
        return codes.cpu(), scales.cpu()

    @abstractmethod
    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """Rows of a matrix that is `integer`, or not quantized."""

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return self.linears(x, [matrix], [bias])

    @abstractmethod
    def linears(self, x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Tensor | None]) -> Tensor:
        """The products with several matrices, side by side."""

    @abstractmethod
    def new_adapter_bank(self, shape: BankShape) -> AdapterBank: ...

    @abstractmethod
    def silu_multiply(self, gate: Tensor, up: Tensor) -> Tensor: ...

    @abstractmethod
    def rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Normalises x, or adds x to `residual` in place and normalises that."""

    @abstractmethod
    def layer_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """As `rms_norm`, but centred and with a bias."""

    @abstractmethod
    def gelu(self, x: Tensor, *, exact: bool) -> Tensor:
        """It may overwrite x. The other form is that of tanh."""

    @abstractmethod
    def depthwise_convolution(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """`weight` is [size, channels], oldest first. The first size - 1 rows of x have no output of their own."""

    @abstractmethod
    def new_context(self, tokens: int, heads: int, head_dim: int, dtype: torch.dtype = torch.float32) -> Context:
        """A GPU also attends in `dtype`. On a CPU, 16 bits are quicker for one query and slower for many."""

    @abstractmethod
    def write_context(self, context: Context, first: int, k: Tensor, v: Tensor) -> None:
        """k and v are [rows, heads * head_dim], for the tokens from `first` on."""

    @abstractmethod
    def attend_fully(self, q: Tensor, context: Context) -> Tensor:
        """Each row of q, which is [rows, heads * head_dim], sees all the context. The scale is head_dim ** -0.5."""

    @abstractmethod
    def attend_within_texts(self, qkv: Tensor, texts: Texts, heads: int) -> Tensor:
        """As `attend_fully`, where each row's context is its own text. `qkv` is [rows, 3 * heads * head_dim]."""

    @abstractmethod
    def pool_texts(self, x: Tensor, texts: Texts, mode: Literal["first", "mean", "max"]) -> None:
        """Overwrites each text's last row with its first, or with the mean or the maximum of its rows."""

    @abstractmethod
    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """[rows, 2 * frequencies]: the cosines of each position's angles, then the sines."""

    @abstractmethod
    def rotation_on_axes(self, positions: Tensor, axes: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """As `rotation`, for positions that are [axes, rows]. `axes`, int32, names the one that turns each pair."""

    @abstractmethod
    def rotate(self, x: Tensor, rotation: Tensor, head_dim: int) -> None:
        """Turns each head of x in place, as `attention` does."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: KvCache,
        norms: HeadNorms | None,
        scale: float | None = None,
        gated: bool = False,
    ) -> Tensor:
        """Normalises and rotates q and k, stores k and v, and attends. It may overwrite `qkv`.

        A head's first dimensions turn, as many as `rotation` has columns. `scale` multiplies the scores, by
        default head_dim ** -0.5. If `gated`, a gate follows each query head, and its sigmoid multiplies the output.
        """

    def new_latent_maps(self, spec: LatentAttentionSpec, dtype: torch.dtype) -> LatentMaps:
        return LatentMaps(
            tuple(self.new_matrix(spec.kv_rank, spec.nope_dim, dtype) for _ in range(spec.heads)),
            tuple(self.new_matrix(spec.value_dim, spec.kv_rank, dtype) for _ in range(spec.heads)),
        )

    def write_latent_maps(self, maps: LatentMaps, kv_b: Tensor) -> None:
        """`kv_b` is all of kv_b_proj: [heads * (nope_dim + value_dim), kv_rank]."""
        for absorb, expand, head in zip(*maps, kv_b.chunk(len(maps.absorb)), strict=True):
            self.write_rows(absorb, 0, head[: absorb.inputs].T)
            self.write_rows(expand, 0, head[absorb.inputs :])

    @abstractmethod
    def latent_attention(
        self,
        spec: LatentAttentionSpec,
        q: Tensor,
        kv: Tensor,
        rotation: Tensor,
        cache: KvCache,
        norm: Norm,
        maps: LatentMaps,
    ) -> Tensor:
        """MLA: stores each row's normalised latent and rotated key, and attends over those.

        q is [rows, heads * (nope_dim + rope_dim)], kv [rows, kv_rank + rope_dim], the result [rows, heads * value_dim].
        """

    @abstractmethod
    def gated_delta(
        self, spec: DeltaNetSpec, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: StateCache, weights: DeltaWeights
    ) -> Tensor:
        """All of a gated DeltaNet between its projections: convolution, delta rule and gated norm."""

    @abstractmethod
    def lightning_attention(
        self,
        spec: LightningSpec,
        qkv: Tensor,
        gate: Tensor,
        rotation: Tensor,
        state: StateCache,
        weights: LightningWeights,
    ) -> Tensor:
        """Head norms, rotation, the decaying state, group norm and sigmoid gate. It may overwrite `qkv`."""

    @abstractmethod
    def route(self, spec: RouterSpec, logits: Tensor, bias: Tensor | None = None) -> Routing:
        """Chooses by score plus `bias`, and weighs by score alone. A NaN logit makes the row's weights NaN."""

    def join_experts(self, experts: Sequence[Expert]) -> None:  # noqa: B027
        """Lets the rung move a layer's experts together now, filled or not, and not when they are first used."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        routing: Routing,
        experts: Sequence[Expert],
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of each row's experts, plus `shared`, or sigmoid(shared_gate [rows, 1]) * shared.

        An id that is no index into `experts` is another rank's, and adds nothing.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token id, NOT_FINITE or ALL_MASKED for each row. Leaves the logits scaled and truncated."""

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """As `sample`, but int32 on the device, which a GPU's rungs do not wait for."""
        return torch.tensor(self.sample(logits, draws), dtype=torch.int32, device=self.device)

    def draw_into(self, logits: Tensor, draws: Tensor, token_ids: Tensor) -> None:
        """As `draw`, between buffers, so that it can be recorded. `draws` is float64, with a `Draw` in each row."""
        token_ids.copy_(self.draw(logits, [Draw(t, low, int(k), p, u) for t, low, k, p, u in draws.tolist()]))

    @abstractmethod
    def rank(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Ranking: ...

    def rank_on_device(self, logits: Tensor, token_ids: Tensor, top: int) -> Ranking:
        """As `rank`, for ids on the device, which a GPU's rungs do not wait for."""
        return self.rank(logits, token_ids.tolist(), top)

    def new_rows(self, rows: int, width: int) -> Tensor:
        """Memory for a call-out to fill."""
        return torch.empty(rows, width, device=self.device)

    def call_out(self, action: Callable[..., None], *tensors: Tensor) -> None:
        """Calls `action` with the tensors, whose first dimension is the step's rows, at this point of every step."""
        action(*tensors)

    def record(self, forward: Forward, max_rows: int) -> Forward:
        """An equivalent of `forward` that may be faster. A result is valid until the next call.

        `forward` may call what was recorded before, with its own count of rows, and that takes no time to record.
        """
        return forward
