"""The few settings that scripts and logits processors read from vLLM's config objects, under vLLM's names."""

from dataclasses import dataclass
from typing import Self

from firstlight.config.engine_config import EngineConfig


@dataclass(frozen=True)
class ModelConfig:
    model: str
    tokenizer: str
    max_model_len: int
    vocab_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class VllmConfig:
    model_config: ModelConfig
    scheduler_config: SchedulerConfig

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        model, tokenizer = config.names
        return cls(
            ModelConfig(model, tokenizer, config.memory.max_model_len, config.spec.vocab_size),
            SchedulerConfig(config.max_num_seqs, config.max_num_batched_tokens),
        )
