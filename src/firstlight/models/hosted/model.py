"""A transformers model as a `CausalModel`. A step goes through it as one sequence; only attention knows better."""

import copy
from collections.abc import Callable
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor, nn

from firstlight.config.families.hosted import HostedSettings, cannot_host
from firstlight.config.quantization.packed import WRONG_CONFIG
from firstlight.config.spec import KvSpec, ModelSpec
from firstlight.exceptions import ModelError
from firstlight.kernels.interface import KvCache
from firstlight.layers.base import Backend
from firstlight.layers.step import Step
from firstlight.log import quote
from firstlight.models.base import CausalModel
from firstlight.models.hosted.describe import read_config, runs_own_code
from firstlight.models.hosted.swaps import is_close, swap_weights

_ATTENTION = "firstlight"
_NOT_IMPLEMENTED = ("softcap", "s_aux", "position_bias", "head_mask")  # keywords that change what attention computes
Attend = Callable[[int, Tensor, float | None], Tensor]  # takes the layer, q, k and v side by side, and the scale


class Hosted(CausalModel):
    loads_itself = True

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        self._attend: Attend
        self._num_calls = 0
        transformers.AttentionInterface.register(name := f"{_ATTENTION}_{id(self)}", self._attention)
        model = _load(msgspec.convert(spec.settings, HostedSettings), backend, name)
        self._body = model.base_model
        # The outer model, with its body cut out: all that it does to hidden states, such as scaling the logits.
        self._head = copy.copy(model)
        self._head._modules = model._modules | {model.base_model_prefix: _Passage()}
        try:
            self._check_rows_are_independent()
        except ModelError:
            raise
        except Exception as error:
            raise self._refusal(f"{type(error).__name__}: {error}") from error

    def embed(self, token_ids: Tensor) -> Tensor:
        return token_ids  # some models do more with ids than look them up

    def forward(self, x: Tensor, step: Step) -> Tensor:
        def attend(layer: int, qkv: Tensor, scale: float | None) -> Tensor:
            cache = step.caches[layer]
            assert isinstance(cache, KvCache)
            return self.backend.kernels.attention(qkv, None, cache, None, scale)

        return self._run(x, step.positions, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.contiguous()

    def _run(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        self._attend, self._num_calls = attend, 0
        outputs = self._body(input_ids=token_ids[None].long(), position_ids=positions[None].long(), use_cache=False)
        if self._num_calls != len(self.spec.layers):
            raise self._refusal(f"{self._num_calls} of its {len(self.spec.layers)} layers use the attention plugged in")
        hidden: Tensor = outputs[0][0]
        return hidden.contiguous()

    def _attention(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **keywords: Any
    ) -> tuple[Tensor, None]:
        """q, k and v are [1, heads, rows, head_dim], already rotated."""
        layer, self._num_calls = self._num_calls, self._num_calls + 1
        expected = self.spec.layers[min(layer, len(self.spec.layers) - 1)].cache
        assert isinstance(expected, KvSpec)
        found = KvSpec(k.shape[1], k.shape[3], keywords.get("sliding_window", expected.window))
        if layer >= len(self.spec.layers) or found != expected or v.shape != k.shape:
            raise self._refusal(f"attention call {layer} has {found}, and its config implies {expected}")
        if unusual := [name for name in _NOT_IMPLEMENTED if keywords.get(name) is not None]:
            raise self._refusal(f"our paged attention has no `{unusual[0]}`")
        if attention_mask is not None or not keywords.get("is_causal", getattr(module, "is_causal", True)):
            raise self._refusal("its attention has a mask of its own")
        qkv = torch.cat([each[0].transpose(0, 1) for each in (q, k, v)], dim=1).flatten(1)
        return self._attend(layer, qkv, keywords.get("scaling")).view(1, len(qkv), q.shape[1], -1), None

    def _check_rows_are_independent(self) -> None:
        """Outside attention, a row must not see its neighbours, which belong to other requests, nor count them."""

        def attend_to_nothing(layer: int, qkv: Tensor, scale: float | None) -> Tensor:
            mixer: Any = self.spec.layers[layer].mixer
            return qkv[:, : mixer.q_size].tanh()

        quarters, positions = torch.tensor([[3, 2, 1], [0, 0, 1]], device=self.backend.kernels.device)
        token_ids = quarters * self.spec.vocab_size // 4
        together = self._run(token_ids, positions, attend_to_nothing)[2:]
        alone = self._run(token_ids[2:], positions[2:], attend_to_nothing)
        if alone.isfinite().all() and not is_close(together, alone):
            raise self._refusal("its tokens affect each other outside attention")
        self.logits(alone)

    def _refusal(self, reason: str) -> ModelError:
        return cannot_host(self.spec.architecture, reason)


def _load(settings: HostedSettings, backend: Backend, attention: str) -> Any:
    keywords = {"trust_remote_code": runs_own_code(settings), "attn_implementation": attention}
    kind: Any = transformers.AutoModelForCausalLM
    config = read_config(settings)
    if settings.random:
        torch.manual_seed(0)
        model = kind.from_config(config, dtype=backend.dtype, **keywords)
    else:
        keywords |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
        dtype = torch.float32 if backend.dtype == torch.float32 else "auto"
        model, report = kind.from_pretrained(settings.folder, config=config, dtype=dtype, **keywords)
        for key, names in report.items():
            if names:
                raise ModelError(
                    f"the checkpoint does not fit {type(model).__name__}",
                    note=f"{key.replace('_', ' ')}: {quote(sorted(names))}",
                    hint=f"download it again, and {WRONG_CONFIG}",
                )
    model.eval().requires_grad_(False)
    swap_weights(model, backend)
    return model


class _Passage(nn.Module):
    """Stands in for a model's body, and for the body's `decoder`: hidden states in, the same out."""

    @property
    def decoder(self) -> "_Passage":
        return self

    def forward(self, *_: object, inputs_embeds: Tensor, **__: object) -> "_Outputs":
        return _Outputs([inputs_embeds])


class _Outputs(list[Tensor]):
    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
