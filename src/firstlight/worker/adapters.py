"""A model's slots for LoRA adapters, and this rank's part of each adapter."""

import torch
from torch import Tensor

from firstlight import progress
from firstlight.config.adapters import AdapterLimits, cannot_adapt, target_of, targets
from firstlight.kernels.adapters import AdapterBank, LowRank
from firstlight.layers.base import Portion
from firstlight.layers.linear import Linear
from firstlight.models.base import CausalModel
from firstlight.plan import AdapterLoad, Factors


class Adapters:
    """A shard takes the same rows of an adapter's `up` and columns of its `down` as of the matrix that it changes.

    The product is linear in both, so the model's own exchanges also add up or join the adapter's results.
    """

    def __init__(self, limits: AdapterLimits | None, row_slots: Tensor) -> None:
        """`row_slots` will say which slot each row of a step has."""
        self._limits, self._row_slots = limits, row_slots
        self._banks: list[tuple[AdapterBank, dict[str, Portion]]] = []

    def attach(self, model: CausalModel) -> None:
        """Before its weights are loaded."""
        if self._limits is None:
            return
        layers = model.backend.share.layers(len(model.spec.layers))
        wanted = {name: shape for name, shape in targets(model.spec).items() if int(name.partition(".")[0]) in layers}
        for path, layer in model.named_modules():
            if isinstance(layer, Linear):
                portions = {target_of(module) or module: part for module, part in layer.portions_at(path).items()}
                if all(wanted.get(name) == portion.shape for name, portion in portions.items()):
                    self._banks.append((layer.take_adapters(self._limits, self._row_slots), portions))
        if missing := wanted.keys() - {name for _, portions in self._banks for name in portions}:
            layer_number, _, name = min(missing).partition(".")
            raise cannot_adapt(
                model.spec, f"layer {layer_number} has no `{name}` that is a `Linear` of the usual shape"
            )

    def load(self, load: AdapterLoad) -> None:
        factors = load.adapter.factors
        for bank, portions in self._banks:
            progress.tick()
            bank.write(
                load.slot, [_cut(factors[name], each) if name in factors else None for name, each in portions.items()]
            )


def _cut(factors: Factors, portion: Portion) -> LowRank:
    down, up = (
        torch.frombuffer(bytearray(data), dtype=getattr(torch, factors.dtype)) for data in (factors.down, factors.up)
    )
    down, up = down.view(factors.rank, -1), up.view(-1, factors.rank)
    rows = torch.cat([up[run.start : run.stop] for run in portion.rows])
    return LowRank(down[:, portion.inputs.start : portion.inputs.stop], rows, factors.scale)
