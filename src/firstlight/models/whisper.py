"""Whisper. Its positions are learned and added, its norms are centred, and its keys have no bias."""

import math
from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from firstlight.config.families.whisper import CONVOLUTION_SIZE, FRAMES_PER_POSITION, WhisperSettings
from firstlight.config.spec import AttentionSpec, ModelSpec
from firstlight.exceptions import OptionError
from firstlight.kernels.interface import KvCache
from firstlight.kernels.transfers import upload
from firstlight.layers.base import Backend, Layer, Weight, tensor_weight
from firstlight.layers.cross_attention import CrossAttention
from firstlight.layers.encoder import BlockNames, Convolution, EncoderBlocks, QkvWithoutKeyBias, in_pieces
from firstlight.layers.linear import Linear, SummedLinear
from firstlight.layers.norm import LayerNorm
from firstlight.layers.step import Encoding, Step
from firstlight.layers.vocabulary import Embedding, Head
from firstlight.models.base import CausalModel
from firstlight.plan import Medium

_NAMES = BlockNames(attention_norm="self_attn_layer_norm", mlp_norm="final_layer_norm", up="fc1", down="fc2")


class Whisper(CausalModel):
    can_be_split = True

    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__(backend, spec)
        if spec.encoder is None:
            raise OptionError(
                "Whisper is asked to serve text only, and it can do nothing without sound",
                hint="leave out `--language-model-only`, and any limit of 0 on audio",
            )
        settings = WhisperSettings.of(spec.encoder)
        self._context_dtype = getattr(torch, settings.context_dtype)
        self._parts = encoder, decoder = WhisperEncoder(backend, settings), WhisperDecoder(backend, spec)
        self.model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
        self.lm_head = (
            decoder.embed_tokens if spec.tied_embeddings else Head(backend, spec.hidden_size, spec.vocab_size)
        )

    def encode(self, medium: Medium) -> Encoding:
        """Returns a context for each layer of the decoder."""
        encoder, decoder = self._parts
        encoded = yield from encoder.encode(medium)
        contexts = []
        for layer in decoder.own_layers:
            contexts.append((yield from layer.encoder_attn.encode(encoded, self._context_dtype)))
        return contexts

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._parts[1].embed_tokens.look_up(token_ids)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self._parts[1].forward(x, step)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head.forward(hidden)


class WhisperEncoder(Layer):
    def __init__(self, backend: Backend, settings: WhisperSettings) -> None:
        super().__init__()
        self.kernels, self._frames, width = backend.kernels, settings.frames, settings.blocks.width
        self.conv1 = Convolution(backend, width, settings.mel_bins, CONVOLUTION_SIZE)
        self.conv2 = Convolution(backend, width, width, CONVOLUTION_SIZE)
        self.positions = torch.zeros(settings.positions, width, device=self.kernels.device)
        self.layers = EncoderBlocks(backend, settings.blocks, _NAMES)
        self.layer_norm = LayerNorm(backend, width, settings.blocks.eps)

    def encode(self, medium: Medium) -> Generator[int, None, Tensor]:
        """The medium is a log-mel spectrogram, [frames, bins], whose last frame lasts to the end of the window."""
        heard = np.frombuffer(medium.data, medium.dtype).reshape(medium.shape)
        x = upload(np.pad(heard, ((0, self._frames - len(heard)), (0, 0)), "edge"), self.kernels.device)
        x = yield from self._convolve(self.conv1, x, stride=1)
        x = yield from self._convolve(self.conv2, x, stride=FRAMES_PER_POSITION)
        x = yield from self.layers.encode(x.add_(self.positions))
        return self.layer_norm.forward(x)

    def weights(self, path: str) -> Iterator[Weight]:
        yield tensor_weight(f"{path}.embed_positions.weight", self.positions)

    def _convolve(self, convolution: Convolution, x: Tensor, *, stride: int) -> Generator[int, None, Tensor]:
        windows, width = pad(x, (0, 0, 1, 1)).unfold(0, CONVOLUTION_SIZE, stride), convolution.matrix.outputs

        def compute(rows: slice) -> Tensor:
            return self.kernels.gelu(convolution.forward(windows[rows].flatten(1)), exact=True)

        return in_pieces(self.kernels, compute, len(windows), width, width * math.prod(windows.shape[1:]))


class WhisperDecoder(nn.Module):
    def __init__(self, backend: Backend, spec: ModelSpec) -> None:
        super().__init__()
        self.kernels, width = backend.kernels, spec.hidden_size
        self.embed_tokens = Embedding(backend, width, spec.vocab_size)
        self.embed_positions = Linear(backend, width, spec.max_positions, dtype=backend.dtype)
        self.own_layers = [WhisperDecoderLayer(backend, spec, index) for index in range(len(spec.layers))]
        self.layers = nn.ModuleList(self.own_layers)
        self.layer_norm = LayerNorm(backend, width, spec.rms_norm_eps)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        # The tokens' embeddings become the residual, to which the first norm adds the positions'.
        x = self.kernels.embed(step.positions, self.embed_positions.matrix)
        for layer in self.own_layers:
            x = layer.forward(x, tokens, step)
        return self.layer_norm.forward(x, tokens)


class WhisperDecoderLayer(nn.Module):
    def __init__(self, backend: Backend, model: ModelSpec, index: int) -> None:
        super().__init__()
        self.kernels, self._index = backend.kernels, index
        spec, width, eps = model.layers[index], model.hidden_size, model.rms_norm_eps
        assert isinstance(spec.mixer, AttentionSpec)
        self.self_attn_layer_norm = LayerNorm(backend, width, eps)
        self.self_attn = WhisperSelfAttention(backend, width, spec.mixer)
        self.encoder_attn_layer_norm = LayerNorm(backend, width, eps)
        self.encoder_attn = CrossAttention(backend, width, spec.mixer, index)
        self.final_layer_norm = LayerNorm(backend, width, eps)
        channels = backend.share.channels(spec.mlp.width)
        self.fc1 = Linear(backend, width, channels, bias=True)
        self.fc2 = SummedLinear(backend, channels, width, bias=True)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        """Each norm adds what it is given to the residual. The result has yet to be added."""
        x = self.self_attn(self.self_attn_layer_norm(x, residual), step.caches[self._index])
        x = self.encoder_attn(self.encoder_attn_layer_norm(x, residual), step.encodings)
        return self.fc2.forward(self.kernels.gelu(self.fc1(self.final_layer_norm(x, residual)), exact=True))


class WhisperSelfAttention(nn.Module):
    def __init__(self, backend: Backend, width: int, spec: AttentionSpec) -> None:
        super().__init__()
        self.kernels = backend.kernels
        channels = backend.share.heads(spec.heads).times(spec.head_dim)
        parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), channels)
        self.qkv_proj = QkvWithoutKeyBias(backend, width, parts, bias=True)
        self.out_proj = SummedLinear(backend, channels, width, bias=True)

    def forward(self, x: Tensor, cache: KvCache) -> Tensor:
        return self.out_proj.forward(self.kernels.attention(self.qkv_proj(x), None, cache, None))
