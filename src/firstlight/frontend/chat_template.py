"""Finds a model's chat template and renders it in a sandbox, as transformers does."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from firstlight.config.text_files import read_json, read_text
from firstlight.exceptions import OptionError, ValidationError
from firstlight.frontend.media.parts import MediaRequest, parts_of_chat
from firstlight.frontend.messages import Form, escape_within, normalise_messages, with_arguments_as_text
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.inputs import MediaKind
from firstlight.log import quote

if TYPE_CHECKING:
    from firstlight.frontend.media.processor import Processor

_PROBE = "probe0123456789"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None
    content_format: str = "auto"
    variables: Mapping[str, Any] | None = None
    media: MediaRequest = field(default_factory=MediaRequest)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (jinja declares it so)

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # jinja's own escapes HTML and sorts keys


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, globals=functions)


def read_template_option(value: str) -> str:
    """`--chat-template` names a file or is a template itself."""
    if os.path.isfile(path := os.path.expanduser(value)):
        value = read_text(Path(path))
    elif "{" not in value:
        raise OptionError(f"`--chat-template` is {quote(value)}, which is neither a file nor a Jinja template")
    try:
        _compile(value)
    except jinja2.TemplateSyntaxError as error:
        raise OptionError(f"`--chat-template` has an error on line {error.lineno}: {error.message}") from None
    return value


def _find_templates(tokenizer: Tokenizer) -> dict[str, str]:
    folder, stored = tokenizer.origin, tokenizer.config.get("chat_template")
    if not isinstance(folder, Path):  # a GGUF file holds all of its own
        return {entry["name"]: entry["template"] for entry in stored or ()}
    stored = stored or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    templates = {"default": stored} if isinstance(stored, str) else {}
    if isinstance(stored, list):
        named = (entry for entry in stored if isinstance(entry, dict) and "template" in entry)
        templates = {str(entry.get("name")): str(entry["template"]) for entry in named}
    templates |= {path.stem: read_text(path) for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path)
    return templates


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, override: str | None, processor: "Processor | None" = None) -> None:
        self.templates = {"default": override} if override else _find_templates(tokenizer)
        if processor and not override and (chosen := processor.choose_template(self.templates.get("default"))):
            self.templates["default"] = chosen
        self._tokenizer = tokenizer
        self._marks = processor.marks if processor else {}
        self._probe = functools.lru_cache(maxsize=64)(self._render_probe)

    def render(self, chat: Chat) -> str:
        if chat.add_generation_prompt and chat.continue_final_message:
            raise ValidationError(
                "`continue_final_message` needs `add_generation_prompt` to be false", param="continue_final_message"
            )
        source = self._choose(chat)
        kinds = {part.kind for part in parts_of_chat(chat.messages)} & self._marks.keys()
        escape_marks = self._tokenizer.escape_marks if kinds else str
        form = self._form(source, chat.content_format, kinds)
        messages = normalise_messages(chat.messages, form, self._tokenizer.escape, escape_marks)
        marker = _mark_end(messages[-1]) if chat.continue_final_message else None
        given = {"tools": chat.tools, **(chat.variables or {})}
        variables: dict[str, Any] = {"documents": None, **self._tokenizer.special_tokens}
        variables |= escape_within(given, escape_marks) if kinds else given
        variables["add_generation_prompt"] = chat.add_generation_prompt
        try:
            try:
                text = _compile(source).render(variables | {"messages": messages})
            except TypeError:  # some templates join a call's arguments to a string
                text = _compile(source).render(variables | {"messages": with_arguments_as_text(messages)})
        except Exception as error:  # a template can raise anything, on messages that it does not expect
            late = [index for index, message in enumerate(messages) if index and message["role"] == "system"]
            raise ValidationError(
                f"the chat template refused these messages: {error}",
                param="messages",
                hint=f"`messages[{late[0]}]` is a system message; many templates allow one only first"
                if late
                else None,
            ) from None
        if marker is None:
            return text
        if marker not in text:
            raise ValidationError(
                "the chat template leaves out the final message, so it cannot be continued", param="messages"
            )
        return text[: text.rindex(marker)]

    def _form(self, source: str, content_format: str, kinds: set[MediaKind]) -> Form:
        """What a template takes is found by trying it. One that takes both gets strings, unless there are media."""
        taken = (kind for kind in kinds if self._takes(source, kind))
        written = {kind for kind in taken if self._probe(source, kind) != self._probe(source, "text")}
        as_parts = content_format == "openai"
        if content_format == "auto" and (written or not self._takes(source, "string")):
            as_parts = bool(written) or self._takes(source, "text")
        media: dict[MediaKind, dict[str, str]] = {
            kind: {"type": kind}
            if as_parts and kind in written
            else {"type": "text", "text": self._marks[kind].spelled}
            for kind in kinds
        }
        return Form(as_parts, "developer" in source, media)

    def _takes(self, source: str, shape: str) -> bool:
        text = self._probe(source, shape)
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"' not in text  # as a list is printed

    def _render_probe(self, source: str, shape: str) -> str:
        """One question: a string, a text part, or a medium of some kind and a text part."""
        parts = [*([] if shape == "text" else [{"type": shape}]), {"type": "text", "text": _PROBE}]
        messages = [{"role": "user", "content": _PROBE if shape == "string" else parts}]
        try:
            return _compile(source).render(self._tokenizer.special_tokens, messages=messages, tools=None)
        except Exception:  # which is an answer too
            return ""

    def _choose(self, chat: Chat) -> str:
        if chat.template is not None:
            return self.templates.get(chat.template, chat.template)
        if chat.tools and "tool_use" in self.templates:
            return self.templates["tool_use"]
        if "default" not in self.templates:
            raise ValidationError(
                "the model has no chat template",
                param="messages",
                hint="pass one with `--chat-template`, or send a plain prompt",
            )
        return self.templates["default"]


def _mark_end(message: dict[str, Any]) -> str:
    """Appends a marker to the message's text, at which the rendered prompt can be cut."""
    marker = f"END{os.urandom(8).hex()}"
    if isinstance(message["content"], str):
        message["content"] += marker
    else:
        message["content"].append({"type": "text", "text": marker})
    return marker
