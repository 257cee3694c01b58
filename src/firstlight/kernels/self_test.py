"""Runs every operation that a model can reach beside plain PyTorch, at the model's own widths, before weights load.

Counts that only repeat the work, such as heads, experts and outputs, are cut down to keep it quick.
"""

from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from firstlight import progress
from firstlight.config.adapters import AdapterLimits
from firstlight.config.engine_config import EngineConfig
from firstlight.config.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    LightningSpec,
    MixerSpec,
    MoeSpec,
    PagedSpec,
    StateSpec,
    elements_per_token,
)
from firstlight.kernels.adapters import NO_ADAPTER, BankShape, LowRank
from firstlight.kernels.interface import (
    DeltaWeights,
    Draw,
    Expert,
    HeadNorms,
    Kernels,
    KvCache,
    Layout,
    LightningWeights,
    Matrix,
    Norm,
    Quantized,
    Routing,
    Sequences,
    StateCache,
    Texts,
)
from firstlight.kernels.reference import TorchKernels

# The inputs give results of about 1. Float32 sums in another order differ by about 1e-6, and a key
# or value that rounds the other way in a 16-bit cache by up to 2^-8 of itself. A fault gives about 1.
_TOLERANCE = 1e-2
_CACHE_ROUNDINGS = 8  # a GPU also rounds queries, weights and results of up to 4; it matters for bfloat16 alone
_OUTPUTS = 40
_HEIGHTS = (1, 2, 3, 4, 5, 6, 13, 25)  # each is a tile of its own; from 24 on, 16-bit weights are widened first
_GPU_HEIGHTS = (1, 13, 25, 65)
_TALL = 97  # rows that the CPU multiplies in another way, if the matrix is large enough
_CONTEXT = 270  # past the first span of full attention, and of a GPU's
_FAR = 515  # past the first span of a CPU's paged attention; the cache has zeros up to there
_WINDOW = 20
_TWIN = TorchKernels()

Results = Iterator[tuple[str, Tensor]]


class WrongResult(Exception):
    pass


def self_test(kernels: Kernels, config: EngineConfig) -> None:
    noise = _Noise()
    kernels.prepare(config)
    ours, twins = (_Trial(each, kernels, config, noise).results() for each in (kernels, _TWIN))
    for (name, got), (_, want) in zip(ours, twins, strict=True):
        progress.tick()
        tolerance = _TOLERANCE
        if name == "attention" and config.kv_dtype == "int8":
            tolerance = _CACHE_ROUNDINGS / 127
        elif kernels.is_for_gpus and name in ("attention", "latent attention"):
            tolerance = max(tolerance, _CACHE_ROUNDINGS * torch.finfo(getattr(torch, config.kv_dtype)).eps)
        if not torch.allclose(got := got.cpu(), want, rtol=0, atol=tolerance):
            raise WrongResult(f"{name} is off by {float((got - want).abs().max()):.3g}")


class _Noise:
    """Drawing numbers would take longer than the test, so a prime count of them is drawn once and repeated."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        # Exact in bfloat16, to which one rung rounds its inputs.
        self.normal = torch.randn(32749, generator=generator).bfloat16().float()
        self.bytes = torch.randint(256, (32749,), generator=generator, dtype=torch.uint8)


class _Trial:
    """Gives every rung the same inputs."""

    def __init__(self, kernels: Kernels, tested: Kernels, config: EngineConfig, noise: _Noise) -> None:
        self._kernels, self._config, self._noise = kernels, config, noise
        self._device, self._block_size = kernels.device, tested.block_size(config)
        self._heights = _GPU_HEIGHTS if tested.is_for_gpus else _HEIGHTS
        self._last_position = _CONTEXT - 1 if tested.is_for_gpus else _FAR
        self._expert_heights = (7, 40) if tested.is_for_gpus else (7,)
        self._hidden, self._dtype = config.spec.hidden_size, getattr(torch, config.dtype)
        self._taken = 0
        # Each layout, and whether it has an order. A whole row is a group that nothing is longer than.
        self._layouts: list[tuple[Layout, bool]] = [(self._dtype, False)]
        for held in sorted(config.weights.layouts, key=str):
            self._layouts.append((Quantized.of(held, 2**30), held.ordered))

    def results(self) -> Results:
        layers = self._config.own_spec.layers
        mlps = dict.fromkeys(layer.mlp for layer in layers)
        for layout, ordered in self._layouts:
            yield from self._products(_OUTPUTS // 2, self._hidden, layout, ordered, gated=True)
            yield from self._products(_OUTPUTS, max(mlp.width for mlp in mlps), layout, ordered)
            # So many outputs that a thread's share fills the widest tile, and leaves narrower ones.
            yield from self._products(128 * self._config.num_threads + 100, 50, layout, ordered)
            if isinstance(layout, Quantized) and self._config.weights.is_rounded_to_integers:
                values = self._for_matrix(4, 100)
                error = layout.dequantize(*self._kernels.round_weights(values, layout), None) - values
                yield "rounding of weights", error.square().mean().sqrt()
        yield from self._row_operations()
        for mixer in dict.fromkeys(_cut_down(layer.mixer) for layer in layers):
            match mixer:
                case AttentionSpec() if self._config.spec.is_bidirectional:
                    yield from self._texts(mixer.head_dim)
                case AttentionSpec():
                    yield from self._attention(mixer)
                case LatentAttentionSpec():
                    yield from self._latent_attention(mixer)
                case DeltaNetSpec():
                    yield from self._gated_delta(mixer)
                case LightningSpec():
                    yield from self._lightning(mixer)
        for mlp in mlps:
            if isinstance(mlp, MoeSpec):
                yield from self._routing(mlp)
                yield from self._experts(mlp.width, mlp.shared_width > 0, mlp.shared_gate)
        if self._config.spec.is_hosted:  # whose spec does not say if it has experts
            yield from self._experts(_OUTPUTS, has_shared=False, has_gate=False)
        yield from self._sampling()
        yield from self._tall_product()
        if limits := self._config.adapters:
            yield from self._adapters(limits)
        if encoder := self._config.spec.encoder:
            yield from self._encoder_rows(encoder.width)
            if encoder.head_dim:
                yield from self._full_attention(encoder.head_dim)

    def _products(self, outputs: int, inputs: int, layout: Layout, ordered: bool, *, gated: bool = False) -> Results:
        matrix = self._matrix(outputs, inputs, layout, ordered, gated=gated)
        x, bias = self._random(sum(self._heights), inputs), self._random(matrix.stored_rows)
        parts = [x] if self._kernels is _TWIN else x.split(list(self._heights))
        name = f"{layout.kind} matrix multiply" if isinstance(layout, Quantized) else "matrix multiply"
        yield name, torch.cat([self._kernels.linear(part, matrix, bias) for part in parts])
        if not isinstance(layout, Quantized) or layout.integer:
            yield "embedding", self._kernels.embed(self._ints(0, matrix.outputs - 1), matrix) * inputs**0.5

    def _tall_product(self) -> Results:
        matrix = self._matrix(130, 264, self._dtype, False)
        x, bias = self._random(_TALL, matrix.inputs), self._random(matrix.outputs)
        yield "matrix multiply", self._kernels.linear(x, matrix, bias)

    def _adapters(self, limits: AdapterLimits) -> Results:
        """An adapter of the largest rank and a smaller one, in tiles of every height and among rows that have none."""
        widths, hidden = (3 * _OUTPUTS, _OUTPUTS), self._hidden
        bank = self._kernels.new_adapter_bank(
            BankShape(hidden, widths, 2, limits.max_rank, getattr(torch, limits.dtype))
        )
        for slot, rank in enumerate((limits.max_rank, min(3, limits.max_rank))):
            downs, ups = self._for_matrix(2, rank, hidden), self._for_matrix(sum(widths), rank).split(list(widths))
            bank.write(slot, [LowRank(*pair, (hidden * rank) ** -0.5) for pair in zip(downs, ups, strict=True)])
        for height in _HEIGHTS[:6]:
            slots = self._ints(*[0] * height, *[1, NO_ADAPTER] * height)
            x, out = self._random(len(slots), hidden), self._random(len(slots), sum(widths))
            bank.add(x, slots, out)
            yield "the adapters' product", out

    def _encoder_rows(self, width: int) -> Results:
        x, other, taps = self._random(3, 4, width)
        weight, bias = self._random(2, width)
        yield "layer norm", self._kernels.layer_norm(x, other, weight, bias, 1e-6)
        yield "depthwise convolution", self._kernels.depthwise_convolution(x, taps[:3], bias)
        yield from (("GELU", self._kernels.gelu(x.clone(), exact=exact)) for exact in (False, True))

    def _full_attention(self, head_dim: int) -> Results:
        k, v = self._random(2, _CONTEXT, 2 * head_dim)
        positions, axes = self._ints(*range(3 * 13)).view(3, 13), self._ints(*range(head_dim // 2)) % 3
        rotation = self._kernels.rotation_on_axes(positions, axes, self._random(len(axes)), 1.0)
        turned = self._random(len(rotation), 2 * head_dim)
        self._kernels.rotate(turned, rotation, head_dim)
        yield "rotation", turned
        kept = torch.float16 if self._config.kv_dtype == "int8" else getattr(torch, self._config.kv_dtype)
        for dtype in dict.fromkeys((torch.float32, self._dtype, kept)):
            context = self._kernels.new_context(_CONTEXT, 2, head_dim, dtype)
            self._kernels.write_context(context, 0, k, v)
            for rows in (1, 11):
                yield "full attention", self._kernels.attend_fully(self._random(rows, 2 * head_dim), context)

    def _texts(self, head_dim: int) -> Results:
        yield from self._encoder_rows(self._hidden)
        texts = Texts(self._ints(*(position for length in (5, _CONTEXT, 1) for position in range(length))))
        qkv = self._random(len(texts.positions), 3 * 2 * head_dim)
        yield "attention within texts", self._kernels.attend_within_texts(qkv, texts, 2)
        for mode in ("first", "mean", "max"):
            self._kernels.pool_texts(x := qkv.clone(), texts, mode)
            yield "pooling", x

    def _row_operations(self) -> Results:
        x, other = self._random(2, 3, self._hidden)
        yield "activation", self._kernels.silu_multiply(x, other)
        yield "norm", self._kernels.rms_norm(x, other, *self._norm(self._hidden))

    def _attention(self, spec: AttentionSpec) -> Results:
        norms = self._head_norms(spec.head_dim) if spec.qk_norm else None
        for cache in self._paged_steps(spec.cache):
            rotation = self._rotation(cache.positions, spec.rope.dims) if spec.rope else None
            qkv = self._random(len(cache.positions), spec.q_size + 2 * spec.kv_size)
            yield "attention", self._kernels.attention(qkv, rotation, cache, norms, None, spec.gated)

    def _latent_attention(self, spec: LatentAttentionSpec) -> Results:
        maps, norm = self._kernels.new_latent_maps(spec, self._dtype), self._norm(spec.kv_rank)
        # Half the usual size: one rung rounds what the second map is given, which the twin does not.
        kv_b = self._for_matrix(spec.heads * (spec.nope_dim + spec.value_dim), spec.kv_rank) / spec.kv_rank**0.5 / 2
        self._kernels.write_latent_maps(maps, kv_b)
        for cache in self._paged_steps(spec.cache):
            q, kv = (self._random(len(cache.positions), n) for n in (spec.q_size, spec.kv_rank + spec.rope.dims))
            rotation = self._rotation(cache.positions, spec.rope.dims)
            yield "latent attention", self._kernels.latent_attention(spec, q, kv, rotation, cache, norm, maps)

    def _gated_delta(self, spec: DeltaNetSpec) -> Results:
        heads, conv = spec.value_heads, self._random(spec.conv_size, spec.channels)
        weights = DeltaWeights(conv, self._random(heads) - 1, self._random(heads), self._norm(spec.value_dim))
        for state in self._state_steps(spec.cache):
            qkv, z, b, a = (self._random(len(state.slots), n) for n in (spec.channels, spec.value_size, heads, heads))
            yield "the gated delta rule", self._kernels.gated_delta(spec, qkv, z, b, a, state, weights)

    def _lightning(self, spec: LightningSpec) -> Results:
        rates = torch.tensor(spec.decay_rates, device=self._device)
        weights = LightningWeights(rates, self._head_norms(spec.head_dim), self._norm(spec.size))
        for state in self._state_steps(spec.cache):
            qkv, gate = (self._random(len(state.slots), n) for n in (3 * spec.size, spec.size))
            rotation = self._rotation(state.positions, spec.rope.dims)
            yield "lightning attention", self._kernels.lightning_attention(spec, qkv, gate, rotation, state, weights)

    def _routing(self, spec: MoeSpec) -> Results:
        router = spec.router
        yield from self._products(router.num_experts, self._hidden, torch.float32, False)
        bias = None if router.groups is None else self._random(router.num_experts) / 8
        ranks = self._random(5, router.num_experts).argsort(stable=True)  # no ties, which rounding could break
        routing = self._kernels.route(router, ranks * 6 / router.num_experts - 3, bias)
        yield from (("routing", part.float()) for part in routing)

    def _experts(self, width: int, has_shared: bool, has_gate: bool) -> Results:
        hidden, width, experts = self._hidden, min(width, _OUTPUTS), []
        for layout, ordered in self._layouts:
            down = self._matrix(hidden, width, layout, ordered)
            experts.append(Expert((self._matrix(width, hidden, layout, ordered, gated=True),), down))
        experts.append(Expert(tuple(self._matrix(width, hidden, *self._layouts[-1]) for _ in range(2)), down))
        for rows in self._expert_heights:
            ids = (self._ints(*range(rows))[:, None] + self._ints(0, 1)) % len(experts)
            weights = self._random(rows, 2).sigmoid() / 8  # small: some rungs round between the two products
            shared = self._random(rows, hidden) if has_shared else None
            gate = self._random(rows, 1) if has_gate else None
            x = self._random(rows, hidden)
            yield "the experts", self._kernels.experts(x, Routing(ids, weights), experts, shared, gate)

    def _sampling(self) -> Results:
        logits = 3 * self._random(3, 1001)
        yield from (("ranking", part.float()) for part in self._kernels.rank(logits, [0, 500, 1000], 5))
        draws = [Draw(0), Draw(0.8, 0.01, 40, 0.9, uniform=0.4), Draw(1.0, uniform=0.7)]
        yield "sampling", torch.tensor(self._kernels.sample(logits, draws)).float()

    def _matrix(self, outputs: int, inputs: int, layout: Layout, ordered: bool, *, gated: bool = False) -> Matrix:
        order = self._for_matrix(inputs).argsort(stable=True) if ordered else None
        matrix = self._kernels.new_matrix(outputs, inputs, layout, gated=gated, order=order)
        rows = matrix.stored_rows
        if not isinstance(layout, Quantized):
            self._kernels.write_rows(matrix, 0, self._for_matrix(rows, inputs) / inputs**0.5)
            return matrix
        groups, spread = layout.groups(inputs), 1 << layout.bits - 1
        codes, zeros = (self._take(self._noise.bytes, rows, n) & (2 * spread - 1) for n in (inputs, groups))
        if layout.kind == "fp8":
            codes -= ((codes & 127) + 1) >> 7  # from NaN to the largest number
        scales = self._for_matrix(rows, groups) / (spread * inputs**0.5)
        shifts = -scales * zeros if layout.offsets else zeros if layout.zero_points else None
        self._kernels.write_codes(matrix, 0, codes, scales, shifts)
        return matrix

    def _paged_steps(self, spec: PagedSpec) -> Iterator[KvCache]:
        """A prompt, then one more token."""
        table = self._ints(*range(self._last_position // self._block_size, -1, -1))
        dtype, elements = getattr(torch, self._config.kv_dtype), elements_per_token(spec, self._config.kv_dtype)
        data = table.new_zeros(len(table), self._block_size * elements, dtype=dtype)
        for positions in self._ints(*range(_CONTEXT - 1), self._last_position).split(_CONTEXT - 1):
            starts = torch.zeros_like(positions)
            yield KvCache(spec, data, positions, starts, table, Sequences.find(starts, positions))

    def _state_steps(self, spec: StateSpec) -> Iterator[StateCache]:
        """Two prompts in slots that are not clean, then one more token of each."""
        data = torch.ones(2, spec.values, device=self._device)
        for step in (((0, 1, 2, 3, 4, 0), (1, 1, 1, 1, 1, 0)), ((1, 5), (0, 1))):
            positions, slots = (self._ints(*values) for values in step)
            yield StateCache(data, positions, slots, Sequences.find(slots, positions))

    def _rotation(self, positions: Tensor, dims: int) -> Tensor:
        return self._kernels.rotation(positions, self._random(dims // 2), 1.0)

    def _norm(self, width: int) -> Norm:
        return Norm(self._random(width), self._config.spec.rms_norm_eps)

    def _head_norms(self, dim: int) -> HeadNorms:
        return HeadNorms(self._random(dim), *self._norm(dim))

    def _ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _random(self, *shape: int) -> Tensor:
        return self._for_matrix(*shape).to(self._device)

    def _for_matrix(self, *shape: int) -> Tensor:
        return self._take(self._noise.normal, *shape)

    def _take(self, source: Tensor, *shape: int) -> Tensor:
        start, count = self._taken % len(source), torch.Size(shape).numel()
        self._taken += count
        return source.repeat((start + count) // len(source) + 1)[start : start + count].view(shape)


def _cut_down(mixer: MixerSpec) -> MixerSpec:
    match mixer:
        case AttentionSpec():
            return replace(mixer, heads=mixer.heads // mixer.kv_heads, kv_heads=1, window=mixer.window and _WINDOW)
        case LatentAttentionSpec():
            return replace(mixer, heads=2)
        case DeltaNetSpec():
            return replace(mixer, key_heads=2, value_heads=2 * mixer.value_heads // mixer.key_heads)
        case LightningSpec():
            return replace(mixer, heads=4, norm_groups=2, decay_scale=1.0)
