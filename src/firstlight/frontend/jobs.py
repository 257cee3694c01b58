"""Checks a request against the model, and reduces it to jobs for the engine."""

import functools
import random
from collections.abc import Callable
from dataclasses import replace

from msgspec import MsgspecError, msgpack, structs

from firstlight.config.engine_config import EngineConfig
from firstlight.exceptions import ValidationError
from firstlight.frontend.generation import Handling
from firstlight.frontend.grammars import Grammars
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.prompts import Prompt, PromptReader
from firstlight.plan import Job, Sampling, pack_tokens
from firstlight.readers import Integer, read_field
from firstlight.sampling_params import SamplingParams
from firstlight.thinking import Thinking


class JobMaker:
    def __init__(
        self,
        info: ModelInfo,
        config: EngineConfig,
        prompts: PromptReader,
        grammars: Grammars,
        new_id: Callable[[], int],
    ) -> None:
        self._options = info.options
        self._max_tokens_cap = info.defaults.max_tokens_cap
        self._constrains_thinking = info.grammar_settings["enable_in_reasoning"]
        self._vocab_size = config.spec.vocab_size
        self._max_model_len = config.memory.max_model_len
        self._eos_token_ids = frozenset(config.vocabulary.eos_token_ids)
        self._has_processors = bool(config.logits_processors)
        self._prompts = prompts
        self._grammars = grammars
        self._new_id = new_id
        self._bad_sequences = functools.lru_cache(maxsize=1)(self._tokenize_bad_words)  # a batch shares them
        self._seeds = random.Random(info.options.seed)

    def make(self, prompt: Prompt, params: SamplingParams, handling: Handling) -> list[Job]:
        priority = read_field("priority", Integer(-(2**63)), handling.priority)
        if priority and self._options.scheduling_policy != "priority":
            raise ValidationError(
                f"`priority` is {priority}, but requests are served in order of arrival",
                param="priority",
                hint="start with `--scheduling-policy priority`",
            )
        grammar = handling.grammar
        if grammar is None and params.structured_outputs is not None:
            grammar = self._grammars.for_params(params.structured_outputs, "structured_outputs")
        for name in ("ignore_eos", "min_tokens"):
            if grammar is not None and getattr(params, name):
                raise ValidationError(f"`{name}` cannot go with structured output, which has its own end", param=name)
        first = self._sampling(params, len(prompt.token_ids))
        thinking = self._thinking(prompt, params, grammar is not None)
        first = structs.replace(first, grammar=grammar, thinking=thinking, speech=handling.speech)
        packed = pack_tokens(prompt.token_ids)
        # The prompt is scored once, so the other choices can take it from the cache.
        others = (
            structs.replace(first, seed=(first.seed + index) % 2**64, prompt_logprobs=None)
            for index in range(1, params.n)
        )
        shared = priority, prompt.cache_salt, prompt.boundaries, prompt.media, handling.adapter
        return [Job(self._new_id(), packed, sampling, [], *shared) for sampling in (first, *others)]

    def _sampling(self, params: SamplingParams, num_prompt_tokens: int) -> Sampling:
        if params.stop:
            self._prompts.require_tokenizer("stop")
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids"):
            self._prompts.check_token_ids(getattr(params, name) or (), name)
        logprobs = self._logprobs("logprobs", params.logprobs)
        max_tokens = self._max_tokens(params, num_prompt_tokens)
        stop_token_ids = frozenset(params.stop_token_ids or ())
        return Sampling(
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64,
            max_tokens=max_tokens,
            min_tokens=params.min_tokens,
            stop_token_ids=stop_token_ids if params.ignore_eos else stop_token_ids | self._eos_token_ids,
            temperature=params.temperature,
            top_p=params.top_p,
            top_k=max(0, params.top_k),
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias,
            allowed_token_ids=params.allowed_token_ids and sorted(set(params.allowed_token_ids)),
            bad_sequences=self._bad_sequences(tuple(params.bad_words)) if params.bad_words else None,
            logprobs=(logprobs or 0) if params.logprob_token_ids else logprobs,
            prompt_logprobs=self._logprobs("prompt_logprobs", params.prompt_logprobs),
            logprob_token_ids=params.logprob_token_ids,
            custom=self._for_processors(params),
        )

    def _for_processors(self, params: SamplingParams) -> bytes | None:
        if not self._has_processors:
            if params.extra_args:
                message = "`extra_args` (`vllm_xargs`) is for logits processors, and none is loaded"
                raise ValidationError(message, param="extra_args", hint="start with `--logits-processors`")
            return None
        try:
            packed = msgpack.encode(replace(params, structured_outputs=None))  # whose schema may be a class
            msgpack.decode(packed, type=SamplingParams)
        except (TypeError, ValueError, OverflowError, RecursionError, MsgspecError) as error:
            message = "`extra_args` may hold only numbers, strings, bytes, and lists and dicts of those"
            raise ValidationError(message, param="extra_args", note=str(error)) from None
        return packed

    def _thinking(self, prompt: Prompt, params: SamplingParams, has_grammar: bool) -> Thinking | None:
        """What the engine must know of the think block: when to close it, and when a grammar starts."""
        thinking, budget = prompt.thinking, params.thinking_token_budget
        if budget is not None and thinking is None:
            raise ValidationError(
                "`thinking_token_budget` needs a reasoning parser",
                param="thinking_token_budget",
                hint="start with `--reasoning-parser`",
            )
        if thinking is None or thinking.state == "closed":
            return None
        if has_grammar and self._constrains_thinking:
            if budget is not None:
                raise ValidationError(
                    "`thinking_token_budget` cannot go with structured output under `enable_in_reasoning`",
                    param="thinking_token_budget",
                )
            return None
        # A grammar on a plain prompt holds from the first token, unless the prompt has opened a block.
        delays_grammar = has_grammar and (thinking.state == "open" or not prompt.continued)
        return structs.replace(thinking, budget=budget) if delays_grammar or budget is not None else None

    def _max_tokens(self, params: SamplingParams, num_prompt_tokens: int) -> int:
        room = max(1, self._max_model_len - num_prompt_tokens)  # a prompt that is only pooled may fill the context
        limits = (room, params.max_tokens, self._max_tokens_cap)
        max_tokens = min(limit for limit in limits if limit is not None)
        if params.min_tokens > max_tokens:
            raise ValidationError(
                f"`min_tokens` is {params.min_tokens}, but there is room for only {max_tokens} tokens of output",
                param="min_tokens",
            )
        return max_tokens

    def _logprobs(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count, limit = self._vocab_size if asked == -1 else asked, self._options.max_logprobs
        if 0 <= limit < count:
            raise ValidationError(
                f"`{name}` asks for {count} tokens per position, and the limit is {limit}",
                param=name,
                hint="ask for fewer, or raise `--max-logprobs`",
            )
        return min(count, self._vocab_size)

    def _tokenize_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        """Each word as it is tokenized at the start of a text, and after a space."""
        tokenizer = self._prompts.require_tokenizer("bad_words")
        spellings = {space + (word.lstrip(" ") or word) for word in words for space in ("", " ")}
        sequences = (tokenizer.encode(text, add_special_tokens=False) for text in sorted(spellings))
        return [self._prompts.check_token_ids(sequence, "bad_words") for sequence in sequences if sequence]
