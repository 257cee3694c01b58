"""What a plugin builds its model class from. Importing it imports torch, so only the engine should."""

from firstlight.layers.attention import SelfAttention
from firstlight.layers.linear import Linear
from firstlight.layers.mlp import GatedMLP
from firstlight.layers.norm import RMSNorm
from firstlight.models.decoder import Decoder

__all__ = ["Decoder", "GatedMLP", "Linear", "RMSNorm", "SelfAttention"]
