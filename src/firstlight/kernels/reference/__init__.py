"""The plain PyTorch rung: the specification of each operation, its test oracle, and the last fallback."""

import torch
from torch import Tensor

from firstlight.kernels.adapters import AdapterBank, BankShape
from firstlight.kernels.interface import Context, Kernels, Layout, Matrix
from firstlight.kernels.reference import adapters, attention, encoders, matrices, moe, recurrent, rows, sampling


class TorchKernels(Kernels):
    name = "torch"

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def new_matrix(
        self, outputs: int, inputs: int, layout: Layout, *, gated: bool = False, order: Tensor | None = None
    ) -> Matrix:
        return matrices.new_matrix(outputs, inputs, layout, gated, order, self.device)

    def new_context(self, tokens: int, heads: int, head_dim: int, dtype: torch.dtype = torch.float32) -> Context:
        return encoders.new_context(tokens, heads, head_dim, dtype, self.device)

    def new_adapter_bank(self, shape: BankShape) -> AdapterBank:
        return adapters.TorchBank(shape, self.device)

    write_rows = staticmethod(matrices.write_rows)
    write_codes = staticmethod(matrices.write_codes)
    embed = staticmethod(matrices.embed)
    linears = staticmethod(matrices.linears)
    silu_multiply = staticmethod(rows.silu_multiply)
    rms_norm = staticmethod(rows.rms_norm)
    layer_norm = staticmethod(encoders.layer_norm)
    gelu = staticmethod(encoders.gelu)
    depthwise_convolution = staticmethod(encoders.depthwise_convolution)
    write_context = staticmethod(encoders.write_context)
    attend_fully = staticmethod(encoders.attend_fully)
    attend_within_texts = staticmethod(encoders.attend_within_texts)
    pool_texts = staticmethod(encoders.pool_texts)
    rotation = staticmethod(rows.rotation)
    rotation_on_axes = staticmethod(rows.rotation_on_axes)
    rotate = staticmethod(encoders.rotate)
    latent_attention = staticmethod(attention.latent_attention)
    attention = staticmethod(attention.attention)
    gated_delta = staticmethod(recurrent.gated_delta)
    lightning_attention = staticmethod(recurrent.lightning_attention)
    route = staticmethod(moe.route)
    experts = staticmethod(moe.experts)
    sample = staticmethod(sampling.sample)
    rank = staticmethod(sampling.rank)
