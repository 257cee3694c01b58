"""The type of the KV cache, and what a token takes in it."""

from firstlight.config.checkpoint import DTYPE_BYTES
from firstlight.config.options import EngineOptions
from firstlight.config.spec import LatentSpec, ModelSpec, PagedSpec, elements_per_token
from firstlight.exceptions import OptionError
from firstlight.log import logger


def float_kv_dtype(options: EngineOptions) -> str:
    """For keys and values that are never quantized."""
    if options.kv_cache_dtype in ("float16", "bfloat16"):
        return options.kv_cache_dtype
    # float16 has three more bits than bfloat16, for values that rarely pass 1,000.
    return "float32" if options.dtype == "float32" else "float16"


def settle_kv_dtype(options: EngineOptions, spec: ModelSpec, *, on_gpu: bool) -> str:
    asked = options.kv_cache_dtype
    if "8" not in asked:
        return float_kv_dtype(options)
    hint = "leave it out, for a 16-bit cache"
    if on_gpu:
        raise OptionError(f"`--kv-cache-dtype {asked}` works only on a CPU", hint=hint)
    if any(isinstance(layer.cache, LatentSpec) for layer in spec.layers):
        raise OptionError(
            f"`--kv-cache-dtype {asked}` does not work with {spec.architecture}",
            note="its latent attention caches one compressed vector for all heads, which is not quantized further",
            hint=hint,
        )
    if asked != "int8":
        logger.info("`--kv-cache-dtype %s` is served by int8, with a scale for each token and head", asked)
    return "int8"


def bytes_per_token(cache: PagedSpec, kv_dtype: str) -> int:
    """In one layer."""
    return elements_per_token(cache, kv_dtype) * DTYPE_BYTES[kv_dtype]
