"""The memory that each rank's weights will take."""

import math
import re
from collections import Counter
from typing import NamedTuple

from firstlight.config.checkpoint import DTYPE_BYTES, StoredTensor
from firstlight.config.quantization.scheme import HeldLayout
from firstlight.config.sharding import Share
from firstlight.config.spec import LayerSpec, MlpSpec, ModelSpec, MoeSpec
from firstlight.config.weights import HEAD, Stored, Weights

_GPU_EXPERT_RUN = 64  # a GPU's rungs pad the rows of plain experts to a multiple of this
_LOOKED_UP = ("embed_tokens.weight", "word_embeddings.weight")
_IN_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.(mlp\.experts\.|mlp\.gate\.|mlp\.|)")
# The last projection of each kind of part, under the names that checkpoints have for it.
_MIXER_ENDS = ("self_attn.o_proj", "linear_attn.out_proj", "attention.dense")
_SHARED_ENDS = ("mlp.shared_expert.down_proj", "mlp.shared_experts.down_proj")


class _Held(NamedTuple):
    form: HeldLayout | int  # or the bytes of one plain value
    shape: tuple[int, ...]

    def nbytes(self, on_gpu: bool) -> int:
        if isinstance(self.form, int):
            return self.form * math.prod(self.shape)
        return self.form.gpu_nbytes(*self.shape) if on_gpu else self.form.nbytes(*self.shape)


def _expert_bytes(form: HeldLayout | int, width: int, hidden: int, *, is_down: bool, on_gpu: bool) -> int:
    """Of one of an expert's three matrices. Cut experts can be so narrow that padding counts."""
    rows, inputs = (hidden, width) if is_down else (width, hidden)
    padding = -inputs % _GPU_EXPERT_RUN if on_gpu and isinstance(form, int) else 0
    return _Held(form, (rows, inputs + padding)).nbytes(on_gpu)


class EstimatedBytes:
    """From the config alone. Before a download it errs on the low side, so that nothing is refused which would fit.

    For `random` weights it has the last word, and so asks the settings which parts they quantize.
    """

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: str, *, random: bool) -> None:
        self._spec, self._weights, self._plain, self._random = spec, weights, DTYPE_BYTES[dtype], random

    def of(self, share: Share, on_gpu: bool) -> int:
        spec, hidden = self._spec, self._spec.hidden_size
        tables = share.holds_embedding(spec) + (share.place.is_last_stage and not spec.tied_embeddings)
        layers = zip(share.layers(len(spec.layers)), share.of_model(spec).layers, strict=True)
        in_layers = sum(self._of_layer(index, layer, on_gpu) for index, layer in layers)
        in_encoder = spec.encoder.num_weights if spec.encoder and share.place.is_first_stage else 0
        table = _Held(self._weights.made_layout(HEAD) or self._plain, (share.channels(spec.vocab_size).size, hidden))
        return int(in_layers) + tables * table.nbytes(on_gpu) + in_encoder * self._plain

    def _of_layer(self, index: int, layer: LayerSpec, on_gpu: bool) -> float:
        def width(form: HeldLayout | int) -> float:
            return _Held(form, (4096, 4096)).nbytes(on_gpu) / 4096**2

        def form_of(*modules: str) -> HeldLayout | int:
            if not self._random:
                return min(self._weights.layouts, key=width, default=self._plain)
            layouts = (self._weights.made_layout(f"model.layers.{index}.{module}") for module in modules)
            return max([layout or self._plain for layout in layouts], key=width)

        hidden, mlp = self._spec.hidden_size, layer.mlp
        mixer = layer.mixer.num_weights(hidden) * width(form_of(*_MIXER_ENDS))
        if isinstance(mlp, MlpSpec):
            return mixer + mlp.num_weights(hidden) * width(form_of("mlp.down_proj"))
        form = form_of("mlp.experts.0.down_proj")
        up, down = (_expert_bytes(form, mlp.width, hidden, is_down=each, on_gpu=on_gpu) for each in (False, True))
        shared = 3 * hidden * mlp.shared_width * width(form_of(*_SHARED_ENDS))
        return mixer + mlp.num_held * (2 * up + down) + shared + 4 * hidden * (mlp.router.num_experts + mlp.shared_gate)


class CountedBytes:
    """From the checkpoint's headers. A shard has as much of a part's bytes as it has of its weights."""

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: str) -> None:
        assert weights.tensors is not None
        self._spec = spec
        # By layer and part, or by name outside the layers. Most of a mixture's tensors are alike.
        self._tensors: Counter[tuple[int | None, str, _Held]] = Counter()
        for name, stored in weights.tensors.items():
            match, held = _IN_LAYER.match(name), _held_as(name, stored, weights, dtype)
            if not match or int(match[1]) >= len(spec.layers):
                self._tensors[None, name, held] += 1
            else:
                is_down = match[2] == "mlp.experts." and ".down_proj." in name
                self._tensors[int(match[1]), "down" if is_down else match[2], held] += 1

    def of(self, share: Share, on_gpu: bool) -> int:
        layers, total = share.layers(len(self._spec.layers)), 0.0
        for (layer, part, held), count in self._tensors.items():
            if layer is None:
                total += held.nbytes(on_gpu) * self._share_outside_layers(part, share)
            elif layer in layers:
                total += count * self._in_layer(layer, part, held, share, on_gpu)
        return round(total)

    def _share_outside_layers(self, name: str, share: Share) -> float:
        if self._spec.encoder and name.startswith(self._spec.encoder.prefixes):
            return share.place.is_first_stage
        holds = {self._spec.embedding_name: share.holds_embedding(self._spec), HEAD: share.place.is_last_stage}
        tokens = share.channels(self._spec.vocab_size)
        return holds[name] * tokens.size / tokens.total if name in holds else 1

    def _in_layer(self, index: int, part: str, held: _Held, share: Share, on_gpu: bool) -> float:
        if (share.num_shards == 1 and not on_gpu) or part == "mlp.gate." or len(held.shape) != 2:
            return held.nbytes(on_gpu)
        hidden, whole = self._spec.hidden_size, self._spec.layers[index]
        own = share.of_layer(whole)
        if not part:
            return held.nbytes(on_gpu) * own.mixer.num_weights(hidden) / whole.mixer.num_weights(hidden)
        if not (isinstance(own.mlp, MoeSpec) and isinstance(whole.mlp, MoeSpec)):
            return held.nbytes(on_gpu) * own.mlp.width / whole.mlp.width
        if part == "mlp.":
            return held.nbytes(on_gpu) * own.mlp.shared_width / max(1, whole.mlp.shared_width)
        size = _expert_bytes(held.form, own.mlp.width, hidden, is_down=part == "down", on_gpu=on_gpu)
        return size * own.mlp.num_held / whole.mlp.num_held


def _held_as(name: str, stored: Stored, weights: Weights, dtype: str) -> _Held:
    shape = stored.shape
    if len(shape) != 2 or name.endswith(".gate.weight"):  # vectors, convolutions and routers
        return _Held(4, shape)
    layout = weights.made_layout(name) if isinstance(stored, StoredTensor) else stored.layout
    is_dequantized = name.endswith("kv_b_proj.weight") or (name.endswith(_LOOKED_UP) and layout and not layout.integer)
    if layout is None or is_dequantized or 0 in shape:
        return _Held(DTYPE_BYTES[dtype], shape)
    return _Held(layout, shape)
