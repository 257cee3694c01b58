"""How many tokens a sequence may have, before the memory plan has its say."""

from dataclasses import replace

from firstlight.config.options import EngineOptions
from firstlight.config.pooling import Pooling
from firstlight.config.spec import ModelSpec
from firstlight.config.vllm_options import is_switched_on
from firstlight.exceptions import OptionError
from firstlight.log import logger


def settle_context(
    options: EngineOptions, spec: ModelSpec, pooling: Pooling | None, tokenizer_limit: int | None
) -> int:
    asked, limit = options.max_model_len, spec.max_positions
    if asked is not None and asked != -1:
        if asked > limit:
            _check_may_exceed(spec, asked)
        return asked
    if pooling and pooling.max_length:
        return min(limit, pooling.max_length)
    stretched = any(rope.kind in ("linear", "yarn") for rope in spec.ropes)
    return limit if stretched else min(limit, tokenizer_limit or limit)


def for_whole_texts(options: EngineOptions, context: int) -> EngineOptions:
    if options.max_num_batched_tokens < context:
        logger.info("an encoder takes a text in one step, so `--max-num-batched-tokens` is raised to %d", context)
    for_caches = {
        "--kv-cache-dtype": options.kv_cache_dtype != "auto",
        "--kv-cache-memory-bytes": options.kv_cache_memory_bytes,
        "--num-gpu-blocks-override": options.num_gpu_blocks_override,
    }
    if idle := [flag for flag, is_given in for_caches.items() if is_given]:
        logger.info("no effect on an encoder, which has no KV cache: %s", ", ".join(idle))
    step_tokens = max(options.max_num_batched_tokens, context)
    return replace(options, max_num_batched_tokens=step_tokens, enable_prefix_caching=False)


def _check_may_exceed(spec: ModelSpec, asked: int) -> None:
    limit = spec.max_positions
    given, hint = f"`--max-model-len` is {asked}", f"pass `--max-model-len {limit}`"
    if spec.is_hosted:
        raise OptionError(
            f"{given}, and through transformers this model is limited to {limit} tokens",
            note="that is its own limit or, with `longrope`, its original length",
            hint=hint,
        )
    if spec.is_bidirectional:
        raise OptionError(f"{given}, and the model has a table of {limit} positions", hint=hint)
    if not is_switched_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        raise OptionError(
            f"{given}, and the model was made for {limit} tokens",
            hint=f"{hint}, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go past it",
        )
