"""Quantized checkpoints, as far as they can be understood without torch: their settings and their tensors."""

from firstlight.config.quantization.scheme import Quantization
from firstlight.config.quantization.settings import read_quantization, settle_products

__all__ = ["Quantization", "read_quantization", "settle_products"]
