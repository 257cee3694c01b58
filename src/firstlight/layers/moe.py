from collections.abc import Iterator

import torch
from torch import Tensor

from firstlight.config.spec import MlpSpec, ModelSpec, MoeSpec
from firstlight.layers.base import Backend, Layer, Weight, tensor_weight
from firstlight.layers.exchange import add_up
from firstlight.layers.experts import Experts
from firstlight.layers.linear import Linear
from firstlight.layers.mlp import GatedMLP


class MixtureOfExperts(Layer):
    def __init__(self, backend: Backend, model: ModelSpec, spec: MoeSpec) -> None:
        super().__init__()
        self.backend, self.kernels = backend, backend.kernels
        self.spec = spec
        self._names = names = model.names
        count = spec.router.num_experts
        parts = {"gate": count} | ({f"{names.shared_expert}_gate": 1} if spec.shared_gate else {})
        # Rounding the router's input, as some rungs do for 16-bit weights, would change which experts are chosen.
        self.gate = Linear(backend, model.hidden_size, parts, dtype=torch.float32)
        self.bias = torch.zeros(count, device=self.kernels.device) if spec.router.groups else None
        self.experts = Experts(backend, model.hidden_size, spec)
        if spec.shared_width:
            self.add_module(names.shared_expert, GatedMLP(backend, model, MlpSpec(spec.shared_width)))

    def forward(self, x: Tensor) -> Tensor:
        logits, count = self.gate(x), self.spec.router.num_experts
        routing = self.kernels.route(self.spec.router, logits[:, :count], self.bias)
        shared = getattr(self, self._names.shared_expert).summand(x) if self.spec.shared_width else None
        shared_gate = logits[:, count:] if self.spec.shared_gate else None
        return add_up(self.backend, self.experts.forward(x, routing, shared, shared_gate))

    def weights(self, path: str) -> Iterator[Weight]:
        if self.bias is not None:
            yield tensor_weight(f"{path}.gate.{self._names.router_bias}", self.bias)
