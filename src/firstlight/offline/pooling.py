"""`LLM`'s methods for models that embed or classify."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeVar

from firstlight.exceptions import ValidationError
from firstlight.frontend.pooling import Reading, Result, generations_of
from firstlight.inputs import PromptType
from firstlight.offline.preparing import tokenization
from firstlight.offline.running import Progress, Running, as_prompts, one_each
from firstlight.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from firstlight.pooling_params import PoolingParams

Prompts = PromptType | Sequence[PromptType]
Params = PoolingParams | Sequence[PoolingParams] | None
Tokenizing = Mapping[str, Any] | None
_Output = TypeVar("_Output", bound=PoolingRequestOutput[Any])


class PoolingMethods(Running):
    """Each returns one output per prompt, in order. If a prompt is refused, none is run."""

    def embed(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Progress = True,
        pooling_params: Params = None,
        lora_request: None = None,
        tokenization_kwargs: Tokenizing = None,
    ) -> list[EmbeddingRequestOutput]:
        results = self._pool("embed", prompts, pooling_params, reading_of(tokenization_kwargs, lora_request))
        return self._outputs(results, use_tqdm, EmbeddingRequestOutput, lambda value: EmbeddingOutput(value.tolist()))

    def classify(
        self,
        prompts: Prompts,
        *,
        use_tqdm: Progress = True,
        pooling_params: Params = None,
        lora_request: None = None,
        tokenization_kwargs: Tokenizing = None,
    ) -> list[ClassificationRequestOutput]:
        results = self._pool("classify", prompts, pooling_params, reading_of(tokenization_kwargs, lora_request))
        return self._outputs(
            results, use_tqdm, ClassificationRequestOutput, lambda value: ClassificationOutput(value.tolist())
        )

    def encode(
        self,
        prompts: Prompts,
        pooling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: None = None,
        pooling_task: str | None = None,
        tokenization_kwargs: Tokenizing = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """What `embed` or `classify` gives, as a tensor. It imports torch."""
        results = self._pool(pooling_task, prompts, pooling_params, reading_of(tokenization_kwargs, lora_request))
        return self._outputs(results, use_tqdm, PoolingRequestOutput, as_tensor)

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        /,
        *,
        use_tqdm: Progress = True,
        pooling_params: PoolingParams | None = None,
        lora_request: None = None,
        tokenization_kwargs: Tokenizing = None,
    ) -> list[ScoringRequestOutput]:
        """One query with each document, or pair by pair: a cross-encoder's score, or the embeddings' cosine."""
        pooler, reading = self._frontend.require_pooler(), reading_of(tokenization_kwargs, lora_request)
        results = pooler.score(as_prompts(data_1), as_prompts(data_2), pooling_params or PoolingParams(), reading)
        return self._outputs(results, use_tqdm, ScoringRequestOutput, lambda value: ScoringOutput(value.item()))

    def _pool(self, task: str | None, prompts: Prompts, params: Params, reading: Reading) -> list[Result]:
        pooler, given = self._frontend.require_pooler(task), as_prompts(prompts)
        return pooler.pool(given, one_each("pooling_params", params or PoolingParams(), len(given)), reading)

    def _outputs(
        self, results: list[Result], progress: Progress, kind: type[_Output], wrap: Callable[[Any], object]
    ) -> list[_Output]:
        self._run_all(generations_of(results), progress, raise_errors=True)
        return [output_of(kind, str(next(self._request_ids)), result, wrap) for result in results]


def reading_of(tokenization_kwargs: Tokenizing, lora_request: object) -> Reading:
    if lora_request:
        raise ValidationError("`lora_request` is not supported for embedding or classifying", param="lora_request")
    return Reading(tokenization(tokenization_kwargs, add_special_tokens=True))


def output_of(kind: type[_Output], request_id: str, result: Result, wrap: Callable[[Any], object]) -> _Output:
    token_ids = [token_id for each in result.generations for token_id in each.prompt.token_ids]
    num_cached = sum(each.num_cached_tokens for each in result.generations)
    return kind(request_id, wrap(result.value()), token_ids, num_cached, finished=True)


def as_tensor(value: object) -> PoolingOutput:
    return PoolingOutput(import_module("torch").tensor(value))
