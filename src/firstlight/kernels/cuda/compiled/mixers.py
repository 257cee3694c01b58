"""Attention and the recurrent layers, by our Triton kernels.

While every sequence has one row, grids and arguments follow from the count of rows alone, so a graph can hold them.
"""

import torch
from torch import Tensor

from firstlight.config.engine_config import EngineConfig
from firstlight.config.spec import DeltaNetSpec, KvSpec, LatentAttentionSpec, LightningSpec, padded
from firstlight.kernels.cuda.compiled import mixer_variants as variants
from firstlight.kernels.cuda.compiled.mixer_variants import common_variants, variants_for
from firstlight.kernels.cuda.compiled.signatures import tiles
from firstlight.kernels.cuda.launching import Argument, Launcher
from firstlight.kernels.cuda.operators.batches import sequences_of
from firstlight.kernels.cuda.operators.mixers import MixerOperators
from firstlight.kernels.interface import (
    DeltaWeights,
    HeadNorms,
    KvCache,
    LatentMaps,
    LightningWeights,
    Matrix,
    Norm,
    StateCache,
)

__all__ = ["CompiledMixers", "common_variants", "variants_for"]

_NO_WINDOW = 2**30
_GRAIN = 128  # a context is split into multiples of this many tokens
_MAX_SPLITS = 64
_WAVES = 4  # programs to a multiprocessor: contexts differ in length, and small pieces even that out

Arguments = tuple[Argument, ...]


class CompiledMixers(MixerOperators):
    launcher: Launcher

    def block_size(self, config: EngineConfig) -> int:
        return config.memory.block_size

    def attention(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: KvCache,
        norms: HeadNorms | None,
        scale: float | None = None,
        gated: bool = False,
    ) -> Tensor:
        assert isinstance(cache.spec, KvSpec)
        rows, kv_heads, dim = len(qkv), cache.spec.heads, cache.spec.head_dim
        heads, width = (qkv.shape[1] // dim - 2 * kv_heads) // (1 + gated), padded(dim)
        programs, queries = self._programs(cache), cache.data.new_empty(rows, heads, width)
        gates = qkv.new_empty(queries.shape if gated else (1,))
        self.launcher.launch(
            programs.store,
            (tiles(rows * (heads + 2 * kv_heads), programs.stored_units), 1, 1),
            *(*_strided(qkv), queries, gates, int(gated), rows, heads, kv_heads, dim, width),
            *_norms_and_rotation(norms, rotation, unused=qkv),
            *_pages(cache),
        )
        scale = dim**-0.5 if scale is None else scale
        out = self._attend(queries, cache, heads // kv_heads, width, scale, gates if gated else None)
        return out[..., :dim].flatten(1).contiguous()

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
        rows, width, tail_width = len(q), padded(spec.kv_rank), padded(spec.rope.dims)
        queries = cache.data.new_empty(rows, spec.heads, width + tail_width)
        self._map_heads(q.unflatten(1, (spec.heads, -1)), maps.absorb[0], queries, width)
        self.launcher.launch(
            self._programs(cache).store,
            (rows, 1, 1),
            *(*_strided(q), *_strided(kv), queries, spec.heads, spec.nope_dim),
            *(spec.kv_rank, width, spec.rope.dims, tail_width, norm.weight, float(norm.eps), *_strided(rotation)),
            *_pages(cache),
        )
        latents = self._attend(queries, cache, spec.heads, width, spec.scale, None)
        out = q.new_empty(rows, spec.heads, spec.value_dim)
        self._map_heads(latents, maps.expand[0], out, spec.value_dim)
        return out.flatten(1)

    def gated_delta(
        self, spec: DeltaNetSpec, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: StateCache, weights: DeltaWeights
    ) -> Tensor:
        programs, sequences = variants.delta(spec.key_dim, spec.value_dim, spec.conv_size), sequences_of(state)
        rows, count, all_heads = len(qkv), len(sequences.lengths), 2 * spec.key_heads + spec.value_heads
        shape = (spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)
        vectors, rates = qkv.new_empty(rows, all_heads, programs.dim), qkv.new_empty(rows, spec.value_heads, 2)
        assert weights.conv.is_contiguous()
        self.launcher.launch(
            programs.inputs,
            (rows // programs.input_units + count, all_heads, 1),
            *(*_strided(qkv), *_strided(b), *_strided(a), weights.conv, spec.conv_size, weights.a_log, weights.dt_bias),
            *(*shape, vectors, rates, sequences.starts, count, *_states(state)),
        )
        out = self._scan(programs, vectors, rates, shape, state)
        return self._gated_norm(programs, out, z, weights.norm, spec.value_heads)

    def lightning_attention(
        self,
        spec: LightningSpec,
        qkv: Tensor,
        gate: Tensor,
        rotation: Tensor,
        state: StateCache,
        weights: LightningWeights,
    ) -> Tensor:
        rows, heads, dim = len(qkv), spec.heads, spec.head_dim
        programs = variants.lightning(dim)
        vectors, rates = qkv.new_empty(rows, 3 * heads, programs.dim), qkv.new_empty(rows, heads, 2)
        self.launcher.launch(
            programs.inputs,
            (tiles(rows * 3 * heads, programs.input_units), 1, 1),
            *(*_strided(qkv), rows, heads, dim, dim**-0.5, weights.rates),
            *(*_norms_and_rotation(weights.head_norms, rotation, unused=qkv), vectors, rates),
        )
        out = self._scan(programs, vectors, rates, (heads, heads, dim, dim), state)
        return self._gated_norm(programs, out, gate, weights.norm, spec.norm_groups)

    def _programs(self, cache: KvCache) -> variants.Paged:
        return variants.paged(cache.spec, _dtype_name(cache.data), self.launcher.card)

    def _attend(
        self, queries: Tensor, cache: KvCache, group: int, width: int, scale: float, gates: Tensor | None
    ) -> Tensor:
        """[rows, heads, width]. Each program passes over the sequences that are the other's."""
        programs, sequences = self._programs(cache), sequences_of(cache)
        (rows, heads, query_width), count = queries.shape, len(sequences.lengths)
        kv_heads, window = heads // group, min(cache.spec.window or _NO_WINDOW, _NO_WINDOW)
        out = queries.new_empty(rows, heads, width, dtype=torch.float32)
        asked: Arguments = (queries, heads, group, width, query_width - width, window, float(scale), sequences.starts)
        answer: Arguments = (out, out, 0) if gates is None else (out, gates, 1)
        if rows > count:
            grid = (rows * group // programs.tile_units + count, kv_heads, 1)
            self.launcher.launch(programs.tiles, grid, *asked, count, *_pages(cache), *answer)
        if 1 in sequences.lengths:
            head_tiles = kv_heads * tiles(group, programs.span_units)
            longest = window if sequences.contexts is None else min(window, max(sequences.contexts))
            wanted = tiles(_WAVES * self.launcher.card.multiprocessors, count * head_tiles)
            splits = min(wanted, _MAX_SPLITS, tiles(longest, _GRAIN))
            log_totals = out.new_empty(count, heads, splits)
            parts: Arguments = (out.new_empty(count, heads, splits, width), log_totals, splits, _GRAIN)
            self.launcher.launch(programs.spans, (count, head_tiles, splits), *asked, *_pages(cache), *parts)
            grid = (count, tiles(heads, variants.MERGED_HEADS), tiles(width, variants.MERGED_COLUMNS))
            self.launcher.launch(
                variants.MERGE, grid, heads, width, window, sequences.starts, cache.positions, *parts, *answer
            )
        return out

    def _map_heads(self, x: Tensor, matrix: Matrix, out: Tensor, outputs: int) -> None:
        """From the first columns of each head of x into the first `outputs` of each head of `out`."""
        rows, heads, _ = x.shape
        self.launcher.launch(
            variants.head_map(_dtype_name(matrix.data), _dtype_name(out)),
            (tiles(rows, variants.MAPPED_ROWS), tiles(outputs, variants.MAPPED_OUTPUTS), heads),
            *(*_strided(x), x.stride(1), matrix.data, matrix.data.shape[1], matrix.data.shape[2]),
            *(*_strided(out), out.stride(1), rows, outputs, matrix.inputs),
        )

    def _scan(
        self, programs: variants.Recurrent, vectors: Tensor, rates: Tensor, shape: tuple[int, ...], state: StateCache
    ) -> Tensor:
        (_, heads, _, value_dim), sequences = shape, sequences_of(state)
        out = vectors.new_empty(len(vectors), heads * value_dim)
        grid = (len(sequences.lengths), heads, tiles(value_dim, variants.SCANNED_VALUES))
        self.launcher.launch(programs.scan, grid, vectors, rates, out, *shape, sequences.starts, *_states(state))
        return out

    def _gated_norm(self, programs: variants.Recurrent, x: Tensor, gate: Tensor, norm: Norm, groups: int) -> Tensor:
        """The weight is one group's, which all share, or a whole row's."""
        out, size = torch.empty_like(x), x.shape[1] // groups
        weight_stride = 0 if len(norm.weight) == size else size
        self.launcher.launch(
            programs.norm,
            (tiles(len(x) * groups, programs.norm_units), 1, 1),
            *(x, out, *_strided(gate), norm.weight, weight_stride, float(norm.eps), len(x), groups, size),
        )
        return out


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _strided(x: Tensor) -> tuple[Tensor, int]:
    assert x.stride(-1) == 1 or x.shape[-1] == 1
    return x, x.stride(0)


def _norms_and_rotation(norms: HeadNorms | None, rotation: Tensor | None, unused: Tensor) -> Arguments:
    """A program reads no pointer that it is told is absent, but must be given one."""
    normed = (unused, unused, 0.0, 0) if norms is None else (norms.q_weight, norms.k_weight, float(norms.eps), 1)
    return (*normed, unused, 0, 0) if rotation is None else (*normed, *_strided(rotation), rotation.shape[1])


def _pages(cache: KvCache) -> Arguments:
    tables = (cache.positions, cache.table_starts, cache.block_table)
    return cache.data, *tables, cache.block_size, cache.data.stride(0), cache.spec.values_per_token


def _states(state: StateCache) -> Arguments:
    return state.data, state.data.stride(0), state.positions, state.slots
