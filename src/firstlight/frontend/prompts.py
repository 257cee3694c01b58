"""Turns any form of prompt into checked token ids."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from firstlight.config.engine_config import EngineConfig
from firstlight.exceptions import FirstlightError, ValidationError
from firstlight.frontend.boundaries import find_boundaries
from firstlight.frontend.chat_template import Chat
from firstlight.frontend.media.parts import MediaRequest, Part, parts_of_chat, parts_of_data
from firstlight.frontend.media.placing import Placed, Placing, flatten, truncate
from firstlight.frontend.messages import text_of
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.tokenizer import ESCAPE, Tokenizer
from firstlight.log import logger, quote
from firstlight.plan import Medium
from firstlight.readers import Integer, JsonObject, Maybe, OneOf, Text, read_field
from firstlight.thinking import Thinking

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "cache_salt")
_MAX_CONTEXTS_OF_MEDIA = 4  # in a prompt that is yet to be truncated, or is only counted
_MAX_SHRINKAGE = 4  # characters that Unicode normalisation can fold into one

_Error = TypeVar("_Error", bound=FirstlightError)


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    cache_salt: str | None = None
    continued: bool = True  # the output goes on from its text, rather than starting a reply
    thinking: Thinking | None = None
    boundaries: tuple[int, ...] = ()  # as in `Job`
    media: tuple[Medium, ...] = ()  # the same


@dataclass(frozen=True)
class Tokenization:
    add_special_tokens: bool
    truncate_prompt_tokens: int | None = None  # -1: as many as leave room for the output
    truncation_side: str | None = None
    max_tokens: int | None = None


class PromptReader:
    def __init__(self, info: ModelInfo, config: EngineConfig) -> None:
        self._info = info
        self._max_model_len = config.memory.max_model_len
        self._token_id = Integer(0, config.spec.vocab_size - 1)
        self._saves_states = config.memory.states is not None and config.memory.states.max_saved > 0
        self._attends_to_media = config.spec.encoder is not None and config.spec.encoder.is_attended_to
        self._pools = config.spec.pooling is not None
        self._warned_of_double_bos = False

    def read(self, given: object, how: Tokenization, mm_processor_kwargs: object = None) -> Prompt:
        """`given` is text, token ids, a `TextPrompt` or a `TokensPrompt`."""
        self._check_generates()
        fields = fields_of(given)
        parts, salt = parts_of_data(fields.get("multi_modal_data")), read_salt(fields.get("cache_salt"))
        request = MediaRequest(_merged(mm_processor_kwargs, fields.get("mm_processor_kwargs")))
        if self._attends_to_media:
            return self._read_beside(fields, parts, request, how)
        prompt = self._read(fields, how, self._load(parts, request, salt, must_fit=self.part_kept(how) is None))
        reasoning, tokenizer = self._info.reasoning, self._info.tokenizer
        if reasoning is None or tokenizer is None:
            return prompt
        # A plain prompt is in a think block only if it has just opened one.
        ending = b"".join(map(tokenizer.token_bytes, prompt.token_ids[-16:])).rstrip()
        opened = ending.endswith(reasoning.start.encode())
        return replace(prompt, thinking=Thinking(reasoning.start, reasoning.end, "open" if opened else "undecided"))

    def read_chat(self, chat: Chat, how: Tokenization, cache_salt: str | None = None) -> Prompt:
        self._check_generates()
        text, placing = self._open_chat(chat, read_salt(cache_salt), must_fit=self.part_kept(how) is None)
        prompt = self._read({"prompt": text, "cache_salt": cache_salt}, how, placing)
        if self._saves_states and prompt.text is not None:  # unless truncated
            offsets, tokenizer = find_boundaries(chat, text, self.render), self.require_tokenizer("messages")
            whole = placing.expand_text(text) if placing else text
            offsets = list(map(placing.moved, offsets)) if placing else offsets
            counts = tokenizer.count_before(whole, offsets, add_special_tokens=how.add_special_tokens)
            counts += [medium.end for medium in prompt.media[-1:]]  # another question about the same media
            prompt = replace(prompt, boundaries=tuple(sorted(set(counts) - {0})))
        thinking = None
        if (reasoning := self._info.reasoning) is not None:
            state = reasoning.state_after(text, text_of(chat.messages[-1]) if chat.continue_final_message else None)
            thinking = Thinking(reasoning.start, reasoning.end, state)
        shown = prompt.text and prompt.text.replace(ESCAPE, "")
        return replace(prompt, text=shown, continued=chat.continue_final_message, thinking=thinking)

    def expand_chat(self, chat: Chat) -> str:
        """The text that would be tokenized, with the slots of its media."""
        text, placing = self._open_chat(chat, None, must_fit=False)
        return placing.expand_text(text) if placing else text

    def render(self, chat: Chat) -> str:
        options = self._info.options
        self.require_tokenizer("messages")
        assert self._info.renderer is not None
        content_format = options.chat_template_content_format if chat.content_format == "auto" else chat.content_format
        variables = {**(options.default_chat_template_kwargs or {}), **(chat.variables or {})}
        return self._info.renderer.render(replace(chat, content_format=content_format, variables=variables))

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self._info.tokenizer is None:
            raise ValidationError(f"`{param}` needs a tokenizer, and `--skip-tokenizer-init` is set", param=param)
        return self._info.tokenizer

    def check_token_ids(self, token_ids: Iterable[object], param: str) -> list[int]:
        checked = []
        for token_id in token_ids:
            try:
                checked.append(self._token_id.read(token_id))
            except ValueError:
                raise ValidationError(
                    f"`{param}` holds {quote(token_id)}, and the model's token ids end at {self._token_id.high}",
                    param=param,
                ) from None
        return checked

    def _check_generates(self) -> None:
        if self._pools:
            raise ValidationError(
                "this model embeds or classifies, and does not generate text",
                param="model",
                hint="use /v1/embeddings, /classify, /score or /rerank, or `LLM.embed`, `classify` or `score`",
            )

    def _open_chat(self, chat: Chat, salt: str | None, *, must_fit: bool) -> tuple[str, Placing | None]:
        if self._attends_to_media:
            raise _only_transcribes("messages")
        parts = parts_of_chat(chat.messages)
        self._check_media(parts)
        return self.render(chat), self._load(parts, chat.media, salt, must_fit=must_fit)

    def _check_media(self, parts: Sequence[Part]) -> None:
        if self._info.media is not None:
            self._info.media.check(parts)
        elif parts and self._info.model.family.read_encoder and not self._info.options.media_limit(parts[0].kind):
            raise parts[0].refuse(
                f"it holds {parts[0].kind}, and the model was loaded for text only",
                hint="start without `--language-model-only`, and with no zero in `--limit-mm-per-prompt`",
            )
        elif parts:
            raise parts[0].refuse(f"it holds {parts[0].kind}, and this model takes only text")

    def _load(self, parts: list[Part], request: MediaRequest, salt: str | None, *, must_fit: bool) -> Placing | None:
        """Stops at the first item for which there is no room, so the context bounds the memory that they take."""
        if not parts:
            return None
        self._check_media(parts)
        media, tokenizer = self._info.media, self.require_tokenizer("multi_modal_data")
        assert media is not None
        room = self._max_model_len * (1 if must_fit else _MAX_CONTEXTS_OF_MEDIA)
        prepared, num_tokens = [], 0
        with closing(media.load(parts, request, salt)) as loaded:
            for part, each in zip(parts, loaded, strict=True):
                prepared.append(each)
                num_tokens += sum(medium.num_tokens for medium in each.media)
                if num_tokens >= room:
                    raise self.too_long(
                        f"{num_tokens} tokens of media up to `{part.where}`",
                        hint="send fewer or smaller ones, shrink them with `--mm-processor-kwargs`",
                    )
        return Placing(media.processor, tokenizer, parts, prepared)

    def _read_beside(
        self, fields: Mapping[str, Any], parts: list[Part], request: MediaRequest, how: Tokenization
    ) -> Prompt:
        """For a model that attends to its medium, which so has no place among the tokens."""
        if not parts:
            raise _only_transcribes("prompt")
        assert self._info.media is not None
        prompt = self._read(fields, replace(how, add_special_tokens=False), None)  # they would close the transcript
        if len(parts) > 1:
            raise parts[1].refuse("this model takes one recording in a prompt")
        (prepared,) = self._info.media.load(parts, request, prompt.cache_salt)
        return replace(prompt, media=tuple(prepared.media))

    def _read(self, fields: Mapping[str, Any], how: Tokenization, placing: Placing | None) -> Prompt:
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if not isinstance(text, str | None):
            raise ValidationError(f"`prompt` must be a string, not {quote(text)}", param="prompt")
        salt, kept = read_salt(fields.get("cache_salt")), self.part_kept(how)
        if token_ids is not None:
            token_ids = list_token_ids(token_ids)
            token_ids = placing.expand_tokens(self.check_token_ids(token_ids, "prompt")) if placing else token_ids
        elif placing:
            token_ids = self.encode(placing.expand_text(text or ""), how, None)
        else:
            token_ids = [] if text is None else self.encode(text, how, kept)
        placed: Placed = placing.place(token_ids) if placing else []
        if kept is not None and len(token_ids) > abs(kept):
            (token_ids, placed), text = truncate(token_ids, placed, kept), None
        if len(token_ids) == 0:
            raise ValidationError("the prompt is empty", param="prompt")
        if len(token_ids) >= self._max_model_len:
            raise self.too_long(f"{len(token_ids)} tokens")
        return Prompt(self.check_token_ids(token_ids, "prompt"), text, salt, media=flatten(placed))

    def part_kept(self, how: Tokenization) -> int | None:
        """How many tokens truncation keeps: from the start if positive, from the end if negative."""
        side = read_field("truncation_side", Maybe(OneOf("left", "right")), how.truncation_side)
        if how.truncate_prompt_tokens is None:
            return None
        if how.truncate_prompt_tokens == -1:
            count = max(1, self._max_model_len - (0 if self._pools else how.max_tokens or 1))
        else:
            count = read_field("truncate_prompt_tokens", Integer(1, self._max_model_len), how.truncate_prompt_tokens)
        return count if side == "right" or (side is None and self._pools) else -count

    def encode(self, text: str, how: Tokenization, kept: int | None) -> list[int]:
        """Of a long text, no more is tokenized than it takes to refuse it, or to find the `kept` tokens."""
        tokenizer = self.require_tokenizer("prompt")
        if len(text) > 8 * self._max_model_len:  # worth a look before tokenizing it all
            per_token = tokenizer.longest_token * _MAX_SHRINKAGE
            if kept is not None:
                text = _keep(text, 2 * kept * per_token)
            elif len(text) // per_token >= self._max_model_len:
                raise self.too_long(f"{len(text)} characters, so at least {len(text) // per_token} tokens")
            if enough := tokenizer.length_with(text, abs(kept or self._max_model_len), from_end=(kept or 0) < 0):
                if kept is None:
                    raise self.too_long(f"{len(text)} characters, and too many tokens in the first {enough} alone")
                text = _keep(text, enough if kept > 0 else -enough)
        token_ids = tokenizer.encode(text, add_special_tokens=how.add_special_tokens)
        if token_ids[:2] == [tokenizer.bos_token_id] * 2 and not self._warned_of_double_bos:
            self._warned_of_double_bos = True
            logger.warning("a prompt starts with two BOS tokens; drop its own, or set `add_special_tokens` false")
        return token_ids

    def too_long(self, size: str, hint: str = "shorten the prompt, set `truncate_prompt_tokens`") -> ValidationError:
        # Clients match the first sentence.
        return ValidationError(
            f"This model's maximum context length is {self._max_model_len} tokens. "
            f"The prompt has {size}{'' if self._pools else ', which leaves no room for output'}.",
            param="prompt",
            hint=f"{hint}, or raise `--max-model-len`",
        )


def list_token_ids(given: Any) -> list[Any]:
    token_ids = given.tolist() if hasattr(given, "tolist") else given  # an array or a tensor
    if not isinstance(token_ids, list | tuple | range):
        raise ValidationError(f"`prompt_token_ids` must be a list, not {quote(token_ids)}", param="prompt")
    return list(token_ids)


def in_prompt(error: _Error, index: int, count: int) -> _Error:
    """Says which of several prompts the error is about."""
    if count > 1:
        error.note = "; ".join(filter(None, (f"in prompt {index} of {count}, counting from 0", error.note)))
    return error


def _keep(text: str, count: int) -> str:
    return text[:count] if count > 0 else text[count:]


def read_salt(given: object) -> str | None:
    salt: str | None = read_field("cache_salt", Maybe(Text(128)), given)
    return salt


def _merged(*settings: object) -> dict[str, Any]:
    """The last wins."""
    read = (read_field("mm_processor_kwargs", Maybe(JsonObject()), each) or {} for each in settings)
    return {name: value for each in read for name, value in each.items()}


def _only_transcribes(param: str) -> ValidationError:
    return ValidationError(
        "this model only writes down what it hears",
        param=param,
        hint="send a recording to /v1/audio/transcriptions, or give `LLM.generate` one in `multi_modal_data`",
    )


def fields_of(given: object) -> Mapping[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if isinstance(given, list):
        return {"prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise ValidationError(f"a prompt must be a string, token ids or a dict, not {quote(given)}", param="prompt")
    for key, value in given.items():
        if key not in _PROMPT_KEYS and value not in (None, {}):
            raise ValidationError(
                f"{quote(key)} in a prompt is not supported",
                param="prompt",
                note=f"it may have {', '.join(_PROMPT_KEYS)}",
            )
    return given
