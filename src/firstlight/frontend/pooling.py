"""From texts to jobs, and from the engine's vectors to embeddings, probabilities and scores.

The engine gives one raw vector for each job, so nothing that a request can choose reaches it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from firstlight.config.engine_config import EngineConfig
from firstlight.config.pooling import dimensions_problem
from firstlight.exceptions import ValidationError
from firstlight.frontend.framing import Frame, cut_to_fit
from firstlight.frontend.generation import Generation, Handling
from firstlight.frontend.jobs import JobMaker
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.prompts import (
    Prompt,
    PromptReader,
    Tokenization,
    fields_of,
    in_prompt,
    list_token_ids,
    read_salt,
)
from firstlight.log import quote
from firstlight.pooling_params import PoolingParams
from firstlight.sampling_params import SamplingParams

if TYPE_CHECKING:
    from firstlight.frontend.vectors import Vector

_ONE_STEP = SamplingParams(max_tokens=1, seed=0, detokenize=False)


@dataclass(frozen=True)
class Reading:
    """What a way in says of how its texts are to be read and run."""

    how: Tokenization
    handling: Handling = field(default_factory=Handling)
    cache_salt: str | None = None
    text_limits: tuple[int | None, int | None] = (None, None)  # in tokens, for the first and the second of a pair
    max_pair_tokens: int | None = None  # of all pairs together, in which a query counts once for each document


@dataclass(frozen=True)
class Result:
    """One answer, and the jobs that it is made of: two for the cosine of a pair, and otherwise one."""

    generations: tuple[Generation, ...]
    finish: Callable[..., "Vector"]  # takes the raw vector of each

    @property
    def num_tokens(self) -> int:
        return sum(len(generation.prompt.token_ids) for generation in self.generations)

    def value(self) -> "Vector":
        """Once the jobs have finished."""
        return self.finish(*(each.choices[0].output.pooled for each in self.generations))


def generations_of(results: Sequence[Result]) -> list[Generation]:
    """Results may share one."""
    return list(dict.fromkeys(generation for result in results for generation in result.generations))


class Pooler:
    def __init__(self, info: ModelInfo, config: EngineConfig, prompts: PromptReader, jobs: JobMaker) -> None:
        from firstlight.frontend import vectors  # it imports numpy, which generating has no need of

        assert info.model.pooling is not None
        self.pooling = info.model.pooling
        self._prompts, self._jobs, self._vectors = prompts, jobs, vectors
        spec, tokenizer = config.spec, info.tokenizer
        self._context, self._vocab_size = config.memory.max_model_len, spec.vocab_size
        is_told_types = tokenizer is not None and "token_type_ids" in (
            tokenizer.config.get("model_input_names") or ["token_type_ids"]
        )
        self._last_type = spec.settings["num_token_types"] - 1 if spec.is_bidirectional and is_told_types else 0
        self._frames = {(count, adds): Frame(tokenizer if adds else None, count) for count in (1, 2) for adds in (0, 1)}

    def check_task(self, task: str | None, param: str = "task") -> None:
        if task not in (None, "embed", "classify"):
            note = "`embed` and `classify` are; outputs for each token are not"
            raise ValidationError(f"the pooling task {quote(task)} is not supported", param=param, note=note)
        if task == "embed" != self.pooling.task:
            hint = "use /classify, /score or /rerank, or start with `--convert embed`"
            raise ValidationError("this model classifies or scores, and gives no embeddings", param=param, hint=hint)
        if task == "classify" != self.pooling.task:
            hint = "use /v1/embeddings, or serve a ForSequenceClassification model"
            raise ValidationError("this model gives embeddings, and cannot classify", param=param, hint=hint)

    def pool(self, inputs: Sequence[object], params: Sequence[PoolingParams], reading: Reading) -> list[Result]:
        """One result for each text, list of token ids or prompt. Nothing runs until it is submitted."""
        results = []
        for index, (given, each) in enumerate(zip(inputs, params, strict=True)):
            try:
                results.append(Result((self._prepare([self._read(given, reading)], reading),), self._finisher(each)))
            except ValidationError as error:
                raise in_prompt(error, index, len(inputs)) from None
        return results

    def score(
        self, queries: Sequence[object], documents: Sequence[object], params: PoolingParams, reading: Reading
    ) -> list[Result]:
        """One for each document: a classifier's output for the pair, or else the cosine of their embeddings."""
        if not documents or len(queries) not in (1, len(documents)):
            raise ValidationError(
                f"there are {len(queries)} queries for {len(documents)} documents",
                param="documents",
                hint="send at least one document, and one query for all or one for each",
            )
        if (count := len(self.pooling.labels)) > 1:
            message = f"this model has {count} labels, and a score needs a model with one"
            raise ValidationError(message, param="model", hint="use /classify")
        finish, results, num_tokens = self._finisher(params), [], 0
        for index, document in enumerate(documents):
            try:
                if index < len(queries):
                    query, embedded = self._read(queries[index], reading, reading.text_limits[0]), None
                text = self._read(document, reading, reading.text_limits[1])
                if self.pooling.task == "classify":
                    results.append(Result((self._prepare([query, text], reading),), finish))
                else:
                    embedded = embedded or self._prepare([query], reading)
                    pair = embedded, self._prepare([text], reading)
                    results.append(Result(pair, partial(self._vectors.cosine, finish)))
            except ValidationError as error:
                raise in_prompt(error, index, len(documents)) from None
            num_tokens += results[-1].num_tokens
            if num_tokens > (reading.max_pair_tokens or num_tokens):
                message = f"the pairs of query and document are over {reading.max_pair_tokens} tokens in all"
                raise ValidationError(message, param="documents", hint="send them as several requests")
        return results

    def _read(self, given: object, reading: Reading, limit: int | None = None) -> Prompt:
        """Its own tokens. One that came as token ids has no text, and is given no special tokens if it is alone."""
        fields: Mapping[str, Any] = fields_of(given)
        if fields.get("multi_modal_data"):
            raise ValidationError("only text can be embedded or classified", param="multi_modal_data")
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        kept = limit if limit and limit <= self._context else self._prompts.part_kept(reading.how)
        if token_ids is not None:
            if len(token_ids := list_token_ids(token_ids)) > self._context and kept is None:
                raise self._prompts.too_long(f"{len(token_ids)} tokens")
            text, token_ids = None, self._prompts.check_token_ids(token_ids, "input")
        elif isinstance(text, str):
            token_ids = self._prompts.encode(
                text.lower() if self.pooling.lower_case else text, Tokenization(False), kept
            )
            if token_ids and max(token_ids) >= self._vocab_size:  # a tokenizer with more tokens than the model
                self._prompts.check_token_ids(token_ids, "input")
        else:
            raise ValidationError(f"`prompt` must be a string, not {quote(text)}", param="input")
        return Prompt(token_ids[:limit], text, read_salt(fields.get("cache_salt", reading.cache_salt)))

    def _prepare(self, parts: list[Prompt], reading: Reading) -> Generation:
        first, texts = parts[0], [part.token_ids for part in parts]
        frame = self._frames[len(parts), reading.how.add_special_tokens and (len(parts) > 1 or first.text is not None)]
        if kept := self._prompts.part_kept(reading.how):
            if abs(kept) <= frame.num_special:
                message = f"`truncate_prompt_tokens` is {abs(kept)}, and the special tokens take {frame.num_special}"
                raise ValidationError(message, param="truncate_prompt_tokens")
            texts = cut_to_fit(texts, abs(kept) - frame.num_special, keep_start=kept > 0)
        token_ids, types = frame.around(*texts)
        if not token_ids:
            raise ValidationError("the input is empty", param="input")
        if len(token_ids) > self._context:
            raise self._prompts.too_long(f"{len(token_ids)} tokens")
        prompt = typed = Prompt(token_ids, first.text if len(parts) == 1 else None, first.cache_salt)
        if self._last_type and any(types):
            pairs = zip(token_ids, types, strict=True)
            typed = replace(
                prompt, token_ids=[id_ + min(kind, self._last_type) * self._vocab_size for id_, kind in pairs]
            )
        return Generation(prompt, _ONE_STEP, self._jobs.make(typed, _ONE_STEP, reading.handling), None, ())

    def _finisher(self, params: PoolingParams) -> Callable[[bytes], "Vector"]:
        if not isinstance(params, PoolingParams):
            raise ValidationError(f"`pooling_params` must be PoolingParams, not {quote(params)}")
        pooling, params = self.pooling, params.clone()
        self.check_task(params.task)
        if params.dimensions and pooling.task != "embed":
            raise ValidationError("`dimensions` is only for embeddings", param="dimensions")
        if params.dimensions and (problem := dimensions_problem(params.dimensions, pooling.allowed_dimensions)):
            raise ValidationError(problem[0], param="dimensions", hint=problem[1])
        activates = pooling.use_activation if params.use_activation is None else params.use_activation
        activation = pooling.activation if activates else "identity"
        if pooling.task == "embed":
            dimensions = params.dimensions or pooling.dimensions
            return partial(self._vectors.embedding, activation=activation, dimensions=dimensions)
        mean, sigma = pooling.logit_mean, pooling.logit_sigma
        return partial(self._vectors.probabilities, activation=activation, mean=mean, sigma=sigma)
