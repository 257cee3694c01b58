"""POST /v1/completions"""

from collections.abc import Iterator
from typing import Any

from firstlight.exceptions import ValidationError
from firstlight.frontend.detokenizer import Detokenizer
from firstlight.frontend.generation import Choice, Generation, Handling, Output
from firstlight.plan import Scores
from firstlight.server.choices import ChoicesReply
from firstlight.server.requests import GenerationRequest
from firstlight.server.service import Service
from firstlight.server.wire import Json, finite

MAX_REPEATED_SCORES = 2**20


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[str | int | list[int]] | None = None
    logprobs: int | None = None
    suffix: str | None = None
    prompt_embeds: Any = None

    def prompts(self) -> list[Any]:
        if not self.prompt or (isinstance(self.prompt, list) and "" in self.prompt):
            raise ValidationError("`prompt` is missing or empty", param="prompt")
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        frontend = service.frontend
        request.refuse("suffix", "prompt_embeds")
        self.request = request
        # Scoring the prompt takes a step that also makes a token, which is then not shown.
        self._echo_only = bool(request.echo) and request.max_tokens == 0
        derived: Json = {"logprobs": request.logprobs, "max_tokens": 1 if self._echo_only else request.max_tokens}
        if request.echo and request.prompt_logprobs is None:
            derived["prompt_logprobs"] = request.logprobs
        params = request.sampling_params({"max_tokens": 16} | frontend.info.defaults.sampling, **derived)
        given, how = request.prompts(), request.tokenization(params, add_special_tokens=True)
        service.check_params(params, len(given))
        named = ({"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in given)
        prompts = [frontend.prompts.read(each | {"cache_salt": request.cache_salt}, how) for each in named]
        super().__init__(service, request, service.prepare(request, prompts, params, Handling()))
        _check_repeated_scores(self.generations)
        self._prompt_texts: dict[Generation, str] = {}
        self._indices = {choice: index for index, choice in enumerate(self.choices)}
        self._offsets: dict[Choice, int] = {}  # of the next token's text; absent before a choice's first chunk
        self._early: dict[Generation, list[tuple[Choice, Output]]] = {each: [] for each in self.generations}

    def visible(self, output: Output) -> Output:
        return Output(finish_reason="length") if self._echo_only else output

    def whole_choice(self, choice: Choice) -> Json:
        fields = self._choice(choice, self.visible(choice.output))
        unset = {"token_ids": None, "prompt_token_ids": None}
        return unset | fields | {"prompt_logprobs": self.prompt_logprobs(choice.generation)}

    def chunks(self, choice: Choice, delta: Output) -> Iterator[Json]:
        # Choice 0 brings the prompt's scores, so an echo of another has to wait for it.
        ready = [(choice, delta)]
        if self.request.echo and choice.generation in self._early:
            self._early[choice.generation] += ready
            ready = self._early.pop(choice.generation) if choice.index == 0 else []
        for each in ready:
            yield {"choices": [self._choice(*each)]}

    def _choice(self, choice: Choice, output: Output) -> Json:
        generation, first = choice.generation, choice not in self._offsets
        self._offsets.setdefault(choice, 0)
        text, token_ids = output.text, output.token_ids
        scores: list[Scores | None] = list(output.scores)
        if first and self.request.echo:
            text = self._prompt_text(generation) + text
            token_ids = generation.prompt.token_ids + token_ids
            scores = [None, *(generation.prompt_scores or ()), *scores]
        scored = choice.job.sampling.logprobs is not None
        fields = {
            "index": self._indices[choice],
            "text": text,
            "logprobs": self._logprobs(choice, token_ids, scores) if scored else None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self.request.return_token_ids:
            fields["token_ids"] = output.token_ids
            fields["prompt_token_ids"] = generation.prompt.token_ids if first else None
        return fields

    def _prompt_text(self, generation: Generation) -> str:
        tokenizer = self.service.frontend.tokenizer
        if generation.prompt.text is not None or tokenizer is None:
            return generation.prompt.text or ""
        if generation not in self._prompt_texts:  # every choice echoes it
            detokenizer = Detokenizer(tokenizer, (), skip_special=False)
            self._prompt_texts[generation] = "".join(map(detokenizer.push, generation.prompt.token_ids))
        return self._prompt_texts[generation]

    def _logprobs(self, choice: Choice, token_ids: list[int], positions: list[Scores | None]) -> Json:
        tokenizer, offsets = self.service.frontend.tokenizer, []
        for token_id in token_ids:
            offsets.append(self._offsets[choice])
            data = tokenizer.token_bytes(token_id) if tokenizer else b""
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that it begins
        return {
            "text_offset": offsets,
            "tokens": [self.token_name(token_id) for token_id in token_ids],
            "token_logprobs": [finite(scores[0].logprob) if scores else None for scores in positions],
            "top_logprobs": [self._top(scores) if scores else None for scores in positions],
        }

    def _top(self, scores: Scores) -> dict[str, float]:
        top: dict[str, float] = {}
        for score in scores:  # parts of characters all read as U+FFFD: the first stands for them
            top.setdefault(self.token_name(score.token_id), finite(score.logprob))
        return top


def _check_repeated_scores(generations: list[Generation]) -> None:
    """A prompt is scored once, and the reply spells that out for each of its choices."""
    count = sum(
        (len(each.choices) - 1) * len(each.prompt.token_ids) * (1 + top)
        for each in generations
        if (top := each.choices[0].job.sampling.prompt_logprobs) is not None
    )
    if count > MAX_REPEATED_SCORES:
        raise ValidationError(
            f"the prompt's logprobs, repeated for each choice, are {count}, and the limit is {MAX_REPEATED_SCORES}",
            param="n",
            hint="ask for them in a request of its own, with `n` at 1",
        )
