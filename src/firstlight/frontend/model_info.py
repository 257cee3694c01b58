"""What the front knows of a model before any weight is fetched. Its mistakes are the cheap ones to find."""

from collections.abc import Callable, Collection
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from firstlight.config.declare import flag, suggest
from firstlight.config.generation import read_generation_defaults
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.config.source import OnDownload, Source
from firstlight.config.spec import ModelSpec
from firstlight.exceptions import ModelError, OptionError
from firstlight.frontend.chat_template import ChatRenderer, read_template_option
from firstlight.frontend.grammars import read_grammar_settings
from firstlight.frontend.parsers import REASONING_FORMATS, detect_reasoning_format
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.log import logger, quote

if TYPE_CHECKING:
    from firstlight.frontend.media.loader import MediaLoader


class ModelInfo:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        template = read_template_option(options.chat_template) if options.chat_template else None
        self.grammar_settings = read_grammar_settings(options.structured_outputs_config)
        check_parser_name("reasoning_parser", options.reasoning_parser, REASONING_FORMATS)
        self.model = Model(options)
        self.defaults = read_generation_defaults(self.model.source, self.model.config, options)
        words = _tokenizer_source(self.model, options)
        self.sources = [self.model.source, *filter(None, [words])]
        self.media = _open_media(self.model.spec, options)
        self.processor = processor = self.media.processor if self.media else None
        marks = processor.reserved_texts if processor else ()
        escapes = options.escape_special_tokens
        self.tokenizer = Tokenizer(words.gguf or words.folder, escapes=escapes, marks=marks) if words else None
        self.renderer = ChatRenderer(self.tokenizer, template, processor) if self.tokenizer else None
        name = self.choose_parser("reasoning_parser", options.reasoning_parser, detect_reasoning_format)
        self.reasoning = REASONING_FORMATS[name] if name else None

    @property
    def eos_token_ids(self) -> list[int]:
        """Beside the tokenizer's own."""
        stops = map(self.tokenizer.token_id, self.processor.stop_tokens) if self.tokenizer and self.processor else ()
        return [*self.defaults.eos_token_ids, *(token_id for token_id in stops if token_id is not None)]

    def fetch_tokenizer(self, on_download: OnDownload) -> None:
        """The engine reads it too, for grammars. Of a GGUF file, the front needed only the header."""
        if self.tokenizer and (gguf := self.sources[-1].gguf):
            self.sources[-1].fetch(gguf.headers, on_download)

    def choose_parser(self, option: str, asked: str | None, detect: Callable[[str], str | None]) -> str | None:
        if asked is not None:
            return None if asked == "none" else asked
        templates = self.renderer.templates.values() if self.renderer else ()
        name = next(filter(None, map(detect, templates)), None)
        if name is not None:
            logger.info("the chat template calls for `%s %s`; `none` turns it off", flag(option), name)
        return name


def check_parser_name(option: str, name: str | None, known: Collection[str]) -> None:
    if name not in (None, "none", *known):
        raise OptionError(
            f"`{flag(option)}` is {quote(name)}, which is not supported",
            note=f"the parsers are {', '.join(known)}",
            hint=suggest(str(name), known) or "leave it out to have it recognised from the chat template",
        )


def _open_media(spec: ModelSpec, options: EngineOptions) -> "MediaLoader | None":
    if spec.encoder is None:
        given = [flag(name) for name in ("mm_processor_kwargs", "media_io_kwargs") if getattr(options, name)]
        if given:
            logger.info("no effect where only text is served: %s", ", ".join(given))
        return None
    from firstlight.frontend.media.loader import MediaLoader  # it imports numpy, which text has no need of

    return MediaLoader(resolve_name(spec.encoder.processor)(spec, spec.encoder), options)


def _tokenizer_source(model: Model, options: EngineOptions) -> Source | None:
    if options.skip_tokenizer_init:
        return None
    name = options.tokenizer or options.model
    if name != options.model or options.tokenizer_revision is not None:
        return Source(name, options.tokenizer_revision, options, wants="tokenizer.json")
    if (borrowed := model.family.borrowed_tokenizer) and not (model.source.folder / "tokenizer.json").exists():
        raise ModelError(
            f"{quote(options.model)} has no tokenizer",
            note=f"it is published without one, and was trained with that of {borrowed}",
            hint=f"pass `--tokenizer {borrowed}`, which downloads none of that model's weights",
        )
    return model.source
