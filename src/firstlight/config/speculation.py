"""`--speculative-config`: what it may say, and what a draft model needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from msgspec import structs

from firstlight.config.declare import Option, suggest
from firstlight.config.engine_config import MOST_DRAFTING, EngineConfig, Speculation
from firstlight.config.kv_dtype import bytes_per_token
from firstlight.config.memory_plan import LOGIT_ROWS
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Seat
from firstlight.config.spec import ModelSpec
from firstlight.exceptions import FirstlightError, ModelError, OptionError
from firstlight.log import logger, quote
from firstlight.readers import Boolean, Integer, Reader, Size, Text

_METHODS = {"ngram": "ngram", "ngram_gpu": "ngram", "[ngram]": "ngram", "draft_model": "draft_model"}
_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_COMMON = {"method": Text(), "model": Text(), "num_speculative_tokens": Integer(1, LOGIT_ROWS // 2)}
_KEYS: dict[str, dict[str, Reader]] = {
    "ngram": dict.fromkeys(("prompt_lookup_min", "prompt_lookup_max"), Integer(1, 1024)),
    "draft_model": {
        **dict.fromkeys(("revision", "quantization", "kv_cache_dtype"), Text()),
        "max_model_len": Size(2**30),
        "enforce_eager": Boolean(),
    },
}
_NO_EFFECT = """draft_tensor_parallel_size disable_by_batch_size num_speculative_tokens_per_batch_size code_revision
    disable_padded_drafter_batch use_local_argmax_reduction moe_backend attention_backend draft_sample_method
    enable_adaptive_verification disable_logprobs disable_mqa_scorer""".split()  # noqa: SIM905
_DRAFT_CONTEXT = 16384  # tokens in the draft model's cache, by default
_DRAFT_STEP_TOKENS = 256
_MOST_PADDING = 1024  # by which two models with one tokenizer may differ in their count of token ids


class SpeculationSettings:
    """Checked before any model is looked for."""

    def __init__(self, given: Mapping[str, Any], options: EngineOptions) -> None:
        self._options = options
        self.method = _read_method(given)
        readers = _COMMON | _KEYS[self.method]
        idle = {*_NO_EFFECT, *(key for keys in _KEYS.values() for key in keys)} - readers.keys()
        if unknown := next((key for key in given if key not in readers and key not in idle), None):
            raise OptionError(
                f"{quote(unknown)} in `--speculative-config` is not supported",
                hint=suggest(str(unknown), readers) or f"`{self.method}` takes {', '.join(readers)}",
            )
        if ignored := [key for key in given if key in idle]:
            logger.info("no effect in firstlight: %s in `--speculative-config`", ", ".join(ignored))
        self._values = {
            key: Option(None, reader).read(f"speculative_config.{key}", given[key])
            for key, reader in readers.items()
            if key in given
        }
        least, most = self._values.get("prompt_lookup_min"), self._values.get("prompt_lookup_max")
        self._lookup = least or min(2, most or 2), most or max(8, least or 8)
        if self._lookup[0] > self._lookup[1]:
            raise OptionError(f"`prompt_lookup_min` is {least}, which is more than `prompt_lookup_max`, {most}")
        if options.logits_processors:
            raise OptionError(
                "`--speculative-config` cannot be combined with `--logits-processors`",
                note="a processor expects one row for each request in a step",
                hint="leave one of them out",
            )
        if options.async_scheduling:
            raise OptionError(
                "`--speculative-config` cannot be combined with `--async-scheduling`",
                note="a draft goes on from the latest token, which an overlapping step does not know yet",
                hint="leave `--async-scheduling` out",
            )
        if self.method == "draft_model" and options.distributed_executor_backend == "ray":
            raise _only_ngram("with `--distributed-executor-backend ray`")

    @classmethod
    def of(cls, options: EngineOptions) -> "SpeculationSettings | None":
        given = {key: value for key, value in (options.speculative_config or {}).items() if value is not None}
        for name, key in _SHORTHANDS.items():
            if (value := getattr(options, name)) is not None and given.setdefault(key, value) != value:
                raise OptionError(f"`{key}` is given twice, in `--speculative-config` and as a flag of its own")
        return cls(given, options) if given else None

    def draft_options(self) -> EngineOptions | None:
        """For one rank, whose pools `fit_draft` sizes."""
        if self.method != "draft_model":
            return None
        inherited = ("download_dir", "hf_token", "trust_remote_code", "dtype", "enforce_eager")
        values: dict[str, Any] = {
            name: getattr(self._options, name) for name in (*inherited, "block_size", "kv_cache_dtype")
        }
        if self._options.load_format == "dummy":  # any other describes the model's files, and not the draft's
            values["load_format"] = "dummy"
        values |= {key: value for key, value in self._values.items() if key in ("model", *_KEYS[self.method])}
        sizes: dict[str, Any] = {
            "max_model_len": 1,
            "max_num_seqs": MOST_DRAFTING,
            "max_num_batched_tokens": _DRAFT_STEP_TOKENS,
        }
        return EngineOptions(**values | sizes, language_model_only=True, enable_prefix_caching=False)

    def fit_draft(self, draft: EngineConfig, context: int) -> EngineConfig:
        """Its sequences share the blocks of one context, and each has two slots."""
        memory = draft.memory
        context = min(context, draft.spec.max_positions, self._values.get("max_model_len", _DRAFT_CONTEXT))
        num_blocks = -(-context // memory.block_size)
        pools = tuple(structs.replace(pool, num_blocks=num_blocks) for pool in memory.pools)
        token_bytes = sum(len(pool.layers) * bytes_per_token(pool.cache, draft.kv_dtype) for pool in pools)
        memory = structs.replace(
            memory,
            max_model_len=context,
            pools=pools,
            kv_bytes=num_blocks * memory.block_size * token_bytes,
            states=memory.states and structs.replace(memory.states, num_slots=2 * MOST_DRAFTING),
        )
        return structs.replace(draft, memory=memory, max_num_seqs=MOST_DRAFTING)

    def settle(self, draft: EngineConfig | None) -> Speculation:
        return Speculation(self._values.get("num_speculative_tokens", 8), *self._lookup, draft)


@contextmanager
def naming_the_draft() -> Iterator[None]:
    """The errors of a draft model are worded as those of any model, and would be taken for the served one's."""
    try:
        yield
    except FirstlightError as error:
        error.message = f"for the draft model of `--speculative-config`: {error.message}"
        raise


def check_draft(draft: ModelSpec, model: ModelSpec, seat: Seat) -> None:
    if seat.gpu is not None:
        raise _only_ngram("on a GPU")
    if any(spec.encoder and spec.encoder.is_attended_to for spec in (draft, model)):
        raise _only_ngram("for a model that attends to its encoder, such as Whisper")
    if draft.pooling is not None:
        raise ModelError(
            f"the draft model, a {quote(draft.architecture)}, embeds or classifies, and so cannot guess tokens",
            hint="choose a draft model that generates, or use the `ngram` method",
        )
    if abs(draft.vocab_size - model.vocab_size) > _MOST_PADDING:
        raise ModelError(
            f"the draft model has {draft.vocab_size} token ids, and the model has {model.vocab_size}",
            hint="choose a draft model with the same tokenizer, or use the `ngram` method",
        )


def bytes_of_draft(draft: EngineConfig) -> int:
    spec, memory = draft.spec, draft.memory
    working = 4 * (draft.max_num_batched_tokens * spec.working_values_per_row + MOST_DRAFTING * spec.vocab_size)
    return memory.weight_bytes + memory.kv_bytes + memory.state_bytes + working


def _read_method(given: Mapping[str, Any]) -> str:
    model = given.get("model")
    named = _METHODS.get(str(model))  # an older way to name the method
    method = given.get("method") or named or (model and "draft_model")
    if not method:
        raise OptionError(
            "`--speculative-config` names neither a `method` nor a `model`", hint='pass \'{"method": "ngram"}\''
        )
    if str(method) not in _METHODS:
        raise OptionError(
            f"the speculative method {quote(method)} is not supported", hint="use `ngram` or `draft_model`"
        )
    if _METHODS[method] == "draft_model" and (not model or named):
        raise OptionError("the `draft_model` method needs a `model`", hint="name a small model with the same tokenizer")
    if _METHODS[method] == "ngram" and model and not named:
        raise OptionError("the `ngram` method takes no `model`", hint="leave one of the two out")
    return _METHODS[method]


def _only_ngram(where: str) -> OptionError:
    return OptionError(f"the speculative method `draft_model` is not supported {where}", hint="use the `ngram` method")
