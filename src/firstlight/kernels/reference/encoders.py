"""The operations of encoders."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from firstlight.kernels.interface import Context, Sequences, Texts
from firstlight.kernels.reference import rows

# Not cuDNN, which builds a kernel for each new length.
PREBUILT_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def layer_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x if residual is None else residual.add_(x), x.shape[1:], weight, bias, eps)


def gelu(x: Tensor, *, exact: bool) -> Tensor:
    return functional.gelu(x, approximate="none" if exact else "tanh")


def rotate(x: Tensor, rotation: Tensor, head_dim: int) -> None:
    x.copy_(rows.rotate(x.unflatten(1, (-1, head_dim)), rotation).flatten(1))


def depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    count = len(x) - len(weight) + 1
    out = bias.repeat(count, 1)
    for tap, factors in enumerate(weight):
        out.addcmul_(x[tap : tap + count], factors)
    return out


def new_context(tokens: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Context:
    return Context(torch.empty(2, heads, tokens, head_dim, dtype=dtype, device=device), tokens, heads, head_dim)


def write_context(context: Context, first: int, k: Tensor, v: Tensor) -> None:
    for held, written in zip(context.data, (k, v), strict=True):
        held[:, first : first + len(written)] = written.unflatten(1, (context.heads, -1)).transpose(0, 1)


def attend_fully(q: Tensor, context: Context) -> Tensor:
    held = context.data.float() if q.device.type == "cpu" else context.data
    queries = q.to(held.dtype).unflatten(1, (context.heads, -1)).transpose(0, 1)
    with sdpa_kernel(PREBUILT_ATTENTION):
        attended = functional.scaled_dot_product_attention(queries[None], *held[:, None])
    return attended[0].transpose(0, 1).flatten(1).float()


def attend_within_texts(qkv: Tensor, texts: Texts, heads: int) -> Tensor:
    """One text at a time. Under a mask, a NaN in one would reach the others."""
    parts = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)[:, None]
    with sdpa_kernel(PREBUILT_ATTENTION):
        attended = [functional.scaled_dot_product_attention(*text) for text in parts.split(_lengths(texts), dim=3)]
    return torch.cat([text[0].transpose(0, 1) for text in attended]).flatten(1)


def pool_texts(x: Tensor, texts: Texts, mode: str) -> None:
    for text in x.split(_lengths(texts)):
        text[-1].copy_(text[0] if mode == "first" else text.mean(0) if mode == "mean" else text.amax(0))


def _lengths(texts: Texts) -> list[int]:
    return list((texts.sequences or Sequences.find((texts.positions == 0).cumsum(0), texts.positions)).lengths)
