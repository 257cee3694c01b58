"""A model's shapes, caches and sizes, without torch. `config.families` reads them from config.json.

A layer is a mixer, which lets tokens see each other, and an MLP. Both kinds of part can say, given the model's hidden
size, how many weights they hold and how many float32 values they keep per row of a step.
"""

from typing import Any, Literal

from msgspec import Struct

from firstlight.config.rope import RopeSpec
from firstlight.inputs import MediaKind

HOSTED_CLASS = "firstlight.models.hosted.model:Hosted"


def padded(width: int) -> int:
    return -(-width // 16) * 16  # to whole vectors


class KvSpec(Struct, frozen=True, tag=True):
    """The memory that an attention layer needs. Layers that need the same share a pool."""

    heads: int
    head_dim: int
    window: int | None = None  # a token sees this many, itself included

    @property
    def values_per_token(self) -> int:
        return self.heads * 2 * padded(self.head_dim)


class LatentSpec(Struct, frozen=True, tag=True):
    """The memory of latent attention: per token, one compressed vector and one rotated key, for all heads."""

    rank: int
    rope_dim: int

    @property
    def window(self) -> None:
        return None

    @property
    def values_per_token(self) -> int:
        return padded(self.rank) + padded(self.rope_dim)


class StateSpec(Struct, frozen=True, tag=True):
    """The memory of a recurrent layer: this many float32 values per sequence, however long."""

    values: int


PagedSpec = KvSpec | LatentSpec
KV_SCALE_BYTES = 4


def elements_per_token(cache: PagedSpec, kv_dtype: str) -> int:
    """Of a pool of this type. In int8, the key and the value of each head also have a float32 scale."""
    if kv_dtype != "int8":
        return cache.values_per_token
    assert isinstance(cache, KvSpec)
    return cache.values_per_token + 2 * cache.heads * KV_SCALE_BYTES


class AttentionSpec(Struct, frozen=True, tag=True):
    """Grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec | None  # turns the first `rope.dims` of each head, pairing i with i + dims / 2
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # each query head is followed by a gate, whose sigmoid multiplies that head's output

    @property
    def cache(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_dim, self.window)

    @property
    def q_size(self) -> int:
        return self.heads * self.head_dim * (1 + self.gated)

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def multiplies_per_context_token(self) -> int:
        return 2 * self.heads * self.head_dim

    def num_weights(self, hidden: int) -> int:
        return hidden * (self.q_size + 2 * self.kv_size + self.heads * self.head_dim)

    def working_values(self, hidden: int) -> int:
        return 2 * (self.q_size + 2 * self.kv_size)


class LatentAttentionSpec(Struct, frozen=True, tag=True):
    """Multi-head latent attention (MLA). A query or key head is `nope_dim` plain values, then `rope.dims` turned."""

    heads: int
    q_rank: int | None  # None: queries come from one matrix
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: RopeSpec  # pairs adjacent values
    scale: float  # of the scores, before the softmax

    @property
    def cache(self) -> LatentSpec:
        return LatentSpec(self.kv_rank, self.rope.dims)

    @property
    def q_size(self) -> int:
        return self.heads * (self.nope_dim + self.rope.dims)

    @property
    def multiplies_per_context_token(self) -> int:
        return self.heads * (2 * self.kv_rank + self.rope.dims)

    def num_weights(self, hidden: int) -> int:
        queries = hidden * self.q_size if self.q_rank is None else self.q_rank * (hidden + self.q_size)
        expansion = self.kv_rank * self.heads * (self.nope_dim + self.value_dim)
        return queries + expansion + hidden * (self.kv_rank + self.rope.dims + self.heads * self.value_dim)

    def working_values(self, hidden: int) -> int:
        absorbed = (self.heads + 1) * 2 * self.cache.values_per_token
        return 2 * (self.q_rank or 0) + self.q_size + absorbed + self.heads * self.value_dim


class DeltaNetSpec(Struct, frozen=True, tag=True):
    """A causal convolution, then the gated delta rule. Value head j reads key head j // (value_heads / key_heads)."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def rope(self) -> None:
        return None

    @property
    def channels(self) -> int:
        """What is convolved: all queries, all keys, all values."""
        return 2 * self.key_heads * self.key_dim + self.value_size

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def cache(self) -> StateSpec:
        matrices = self.value_heads * self.key_dim * padded(self.value_dim)
        return StateSpec(matrices + (self.conv_size - 1) * padded(self.channels))

    @property
    def multiplies_per_context_token(self) -> int:
        return 0

    def num_weights(self, hidden: int) -> int:
        return hidden * (self.channels + 2 * self.value_size + 2 * self.value_heads) + self.channels * self.conv_size

    def working_values(self, hidden: int) -> int:
        return 2 * (self.channels + self.value_size + self.value_heads)


class LightningSpec(Struct, frozen=True, tag=True):
    """Linear attention whose state decays at a fixed rate per head, with normed and turned queries and keys."""

    heads: int
    head_dim: int
    norm_groups: int  # the output is normed in this many runs of channels
    rope: RopeSpec  # as in `AttentionSpec`
    decay_scale: float  # of this layer's rates
    # In a shard: where its heads start among all of the layer's, and how many those are.
    first_head: int = 0
    all_heads: int | None = None

    @property
    def size(self) -> int:
        return self.heads * self.head_dim

    @property
    def decay_rates(self) -> list[float]:
        """Each token multiplies a head's state by exp(-rate)."""
        heads = range(self.first_head, self.first_head + self.heads)
        return [2 ** (-8 * (head + 1) / (self.all_heads or self.heads)) * self.decay_scale for head in heads]

    @property
    def cache(self) -> StateSpec:
        return StateSpec(self.size * padded(self.head_dim))

    @property
    def multiplies_per_context_token(self) -> int:
        return 0

    def num_weights(self, hidden: int) -> int:
        return 5 * hidden * self.size

    def working_values(self, hidden: int) -> int:
        return 6 * self.size


class MlpSpec(Struct, frozen=True, tag=True):
    """down(silu(gate(x)) * up(x)) or, without a gate, down(gelu(up(x)))."""

    width: int
    bias: bool = False
    gated: bool = True

    def num_weights(self, hidden: int) -> int:
        return (2 + self.gated) * hidden * self.width

    def num_used_weights(self, hidden: int) -> int:
        return self.num_weights(hidden)

    def working_values(self, hidden: int) -> int:
        return 2 * self.width


class RouterSpec(Struct, frozen=True):
    """Picks `top_k` experts for a token, and weighs them by their scores.

    Plain: the scores are a softmax over all experts. Grouped: they are sigmoids, and choosing (but not weighing) adds
    a bias to them. A group scores the sum of its best two, and only the `top_groups` best groups can be chosen from.
    """

    num_experts: int
    top_k: int
    renormalize: bool  # the chosen weights are made to sum to 1
    scale: float = 1.0  # and then multiplied by this
    groups: int | None = None  # None: plain
    top_groups: int = 0


class MoeSpec(Struct, frozen=True, tag=True):
    """A mixture of experts, each an MLP of `width`."""

    router: RouterSpec
    width: int
    shared_width: int = 0  # of one more expert that every token takes; 0 if there is none
    shared_gate: bool = False  # its output is multiplied by the sigmoid of a one-row projection
    num_elsewhere: int = 0  # in a shard: the experts of which it holds nothing

    @property
    def num_held(self) -> int:
        return self.router.num_experts - self.num_elsewhere

    def num_expert_weights(self, hidden: int) -> int:
        """Of the routed experts alone."""
        return 3 * hidden * self.width * self.num_held

    def num_weights(self, hidden: int) -> int:
        others = 3 * self.shared_width + self.router.num_experts + self.shared_gate
        return self.num_expert_weights(hidden) + hidden * others

    def num_used_weights(self, hidden: int) -> int:
        return self.num_weights(hidden) - 3 * hidden * self.width * max(0, self.num_held - self.router.top_k)

    def working_values(self, hidden: int) -> int:
        chosen = self.router.top_k * (2 * self.width + hidden + 2)
        return self.router.num_experts + chosen + 2 * self.shared_width + hidden


MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaNetSpec | LightningSpec


class LayerSpec(Struct, frozen=True):
    mixer: MixerSpec
    mlp: MlpSpec | MoeSpec

    @property
    def cache(self) -> PagedSpec | StateSpec:
        return self.mixer.cache


class EncoderSpec(Struct, frozen=True):
    """A model's encoder of media. Each shard of the first stage holds all of it."""

    kinds: tuple[MediaKind, ...]
    processor: str  # as `module:Class`: a subclass of `firstlight.frontend.media.processor.Processor`
    prefixes: tuple[str, ...]  # of its tensors' names in the model
    num_weights: int
    max_encoded_bytes: int  # of the largest medium
    max_working_bytes: int  # while that one is encoded
    width: int  # its widest rows and its heads, for the self-test
    head_dim: int | None
    settings: dict[str, Any]  # the family's own struct, for its model class and its processor
    is_attended_to: bool = False  # at every step, so that a sequence holds its encoding to the end


PoolingMode = Literal["first", "mean", "max", "last"]


class PoolingSpec(Struct, frozen=True):
    """In place of tokens, the model yields one vector for a prompt: its pooled final states, or its labels' logits."""

    mode: PoolingMode
    num_labels: int = 0


class Names(Struct, frozen=True):
    """How a checkpoint spells its modules.

    Adapters, quantization and the memory plan know modules by these words, so a family renames any others to them.
    """

    embedding: str = "model.embed_tokens"  # it ends in that, or in `word_embeddings`
    attention: Literal["self_attn", "attention"] = "self_attn"
    recurrent: Literal["linear_attn", "attention"] = "linear_attn"
    latent_output: Literal["o_proj", "dense"] = "o_proj"
    shared_expert: Literal["shared_experts", "shared_expert"] = "shared_experts"
    router_bias: str = "e_score_correction_bias"


class ModelSpec(Struct, frozen=True):
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    rms_norm_eps: float
    tied_embeddings: bool
    names: Names = Names()
    norm_offset: float = 0.0  # added to the stored weights of the stream's norms and of attention's head norms
    num_draft_layers: int = 0  # in the checkpoint after the last real one, and not loaded
    settings: dict[str, Any] = {}  # for a model class that needs more than shapes
    is_bidirectional: bool = False  # each token sees its whole text, which so takes one step and leaves no cache
    pooling: PoolingSpec | None = None
    # Filled in from the `Family`.
    encoder: EncoderSpec | None = None  # None also where only text is asked for
    architecture: str = ""
    model_class: str = ""

    @property
    def is_hosted(self) -> bool:
        """Whether transformers' modules run it. Its layers then tell only of attention."""
        return self.model_class == HOSTED_CLASS

    @property
    def embedding_name(self) -> str:
        """With tied embeddings, `lm_head.weight` may stand in for this tensor."""
        return f"{self.names.embedding}.weight"

    @property
    def ropes(self) -> set[RopeSpec]:
        return {layer.mixer.rope for layer in self.layers if layer.mixer.rope is not None}

    @property
    def num_layer_weights(self) -> int:
        """Norms and biases aside."""
        return sum(part.num_weights(self.hidden_size) for layer in self.layers for part in (layer.mixer, layer.mlp))

    @property
    def num_weights(self) -> int:
        return self.num_layer_weights + self.vocab_size * self.hidden_size * (2 - self.tied_embeddings)

    @property
    def num_used_layer_weights(self) -> int:
        """Those that one token is multiplied by: of the routed experts, only the chosen ones."""
        hidden = self.hidden_size
        return sum(layer.mixer.num_weights(hidden) + layer.mlp.num_used_weights(hidden) for layer in self.layers)

    @property
    def working_values_per_row(self) -> int:
        """The float32 values that a step keeps for each of its rows. Layers of one shape share their buffers."""
        parts = (part for layer in self.layers for part in (layer.mixer, layer.mlp))
        shapes = {(type(part), part.working_values(self.hidden_size)) for part in parts}
        return 6 * self.hidden_size + sum(values for _, values in shapes)

    @property
    def break_even_context(self) -> float:
        """The context at which a token's attention takes as many multiplications as its weights."""
        attention = sum(layer.mixer.multiplies_per_context_token for layer in self.layers)
        return self.num_used_layer_weights / max(attention, 1)
