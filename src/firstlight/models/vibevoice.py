"""VibeVoice-ASR: Qwen2, reading the sum of what two encoders make of each frame of a sound."""

import numpy as np
import torch
from torch import Tensor, nn

from firstlight.config.families.vibevoice import Hearing
from firstlight.config.sound_convolutions import SPAN_FRAMES
from firstlight.config.spec import ModelSpec
from firstlight.layers.base import Absent, Backend
from firstlight.layers.linear import Linear
from firstlight.layers.norm import RMSNorm
from firstlight.layers.sound_convolutions import Carried, SoundEncoder
from firstlight.layers.step import Encoding
from firstlight.models.decoder import Decoder
from firstlight.plan import Medium


class Projector(nn.Module):
    def __init__(self, backend: Backend, hearing: Hearing) -> None:
        super().__init__()
        hidden = hearing.hidden_size
        self.acoustic_linear_1 = Linear(backend, hearing.acoustic.latent_width, hidden, bias=True)
        self.acoustic_norm = RMSNorm(backend, hidden, 1e-6)
        self.acoustic_linear_2 = Linear(backend, hidden, hidden, bias=True)
        self.semantic_linear_1 = Linear(backend, hearing.semantic.latent_width, hidden, bias=True)
        self.semantic_norm = RMSNorm(backend, hidden, 1e-6)
        self.semantic_linear_2 = Linear(backend, hidden, hidden, bias=True)

    def forward(self, acoustic: Tensor, semantic: Tensor) -> Tensor:
        acoustic, _ = self.acoustic_norm(self.acoustic_linear_1(acoustic), None)
        semantic, _ = self.semantic_norm(self.semantic_linear_1(semantic), None)
        return self.acoustic_linear_2.forward(acoustic) + self.semantic_linear_2.forward(semantic)


class VibeVoiceAsr(Decoder):
    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        if spec.encoder is None:
            return
        if not backend.share.place.is_first_stage:
            for prefix in spec.encoder.prefixes:
                self.add_module(prefix.removesuffix("."), Absent())
            return
        self._hearing = hearing = Hearing.of(spec.encoder)
        self.acoustic_tokenizer_encoder = SoundEncoder(backend, hearing.acoustic)
        self.semantic_tokenizer_encoder = SoundEncoder(backend, hearing.semantic)
        self.multi_modal_projector = Projector(backend, hearing)

    def encode(self, medium: Medium) -> Encoding:
        """The publisher adds noise to the acoustic latents. This takes their mean, so that a transcript repeats."""
        hearing, device = self._hearing, self.backend.kernels.device
        samples = np.frombuffer(medium.data, np.float32)
        out = torch.empty(medium.num_tokens, hearing.hidden_size, device=device)
        carried: Carried = {}
        for first in range(0, len(out), SPAN_FRAMES):
            span = samples[first * hearing.hop : (first + SPAN_FRAMES) * hearing.hop]
            silence = -len(span) % hearing.hop if hearing.pads_samples else 0
            x = torch.from_numpy(np.pad(span, (0, silence))).to(device)[:, None]
            acoustic = yield from self.acoustic_tokenizer_encoder.encode(x, carried)
            semantic = yield from self.semantic_tokenizer_encoder.encode(x, carried)
            out[first : first + SPAN_FRAMES] = self.multi_modal_projector.forward(acoustic, semantic)
            yield len(acoustic) * hearing.projector_multiplies
        return out
