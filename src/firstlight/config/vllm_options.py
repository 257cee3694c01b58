"""vLLM's options and variables that have no field of their own: ignored, refused or translated."""

import os
from collections.abc import Mapping
from typing import Any

from firstlight.config.declare import Option, flag
from firstlight.exceptions import OptionError
from firstlight.log import logger, quote
from firstlight.readers import Anything, Boolean, Integer, JsonObject, ListOf, Maybe, Number, OneOf, Reader, Text

_SHORT = {
    "compilation_config": "-cc",
    "optimization_level": "-O",
    "attention_config": "-ac",
    "api_server_count": "-asc",
    "nnodes": "-n",
    "node_rank": "-r",
    "data_parallel_backend": "-dpb",
    "data_parallel_size_local": "-dpl",
    "data_parallel_address": "-dpa",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_rank": "-dpn",
    "data_parallel_start_rank": "-dpr",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_external_lb": "-dpe",
}


def _declare(reader: Reader, names: str, default: object = None) -> dict[str, Option]:
    return {name: Option(default, reader, short=_SHORT.get(name)) for name in names.split()}


# They tune vLLM's internals, or a feature that cannot be switched on without an option refused below.
NO_EFFECT = {
    **_declare(
        Anything(),
        """compilation_config optimization_level performance_mode max_cudagraph_capture_size attention_backend
        attention_config kernel_config moe_backend linear_backend all2all_backend gdn_prefill_backend
        kda_prefill_backend kda_decode_backend mamba_backend mamba_cache_mode mamba_block_size mamba_cache_dtype
        mamba_ssm_cache_dtype mm_encoder_attn_backend mm_encoder_tp_mode
        mm_processor_cache_type safetensors_load_strategy prefix_caching_hash_algo
        long_prefill_token_threshold api_server_count swap_space guided_decoding_backend
        max_seq_len_to_capture code_revision master_addr master_port lora_extra_vocab_size
        data_parallel_address data_parallel_rpc_port""",
    ),
    **_declare(ListOf(Anything()), "cudagraph_capture_sizes cuda_graph_sizes"),
    **_declare(
        Boolean(),
        """disable_custom_all_reduce disable_cascade_attn enable_flashinfer_autotune
        disable_hybrid_kv_cache_manager skip_mm_profiling enable_dbo enable_eplb use_tqdm_on_load
        enable_chunked_prefill disable_log_requests enable_reasoning calculate_kv_scales
        disable_frontend_multiprocessing disable_mm_preprocessor_cache use_v2_block_manager
        enable_server_load_tracking fully_sharded_loras specialize_active_lora enable_sleep_mode""",
    ),
}

# With these, vLLM is started once on each machine.
_PER_MACHINE = {
    **_declare(Integer(1), "nnodes", [1]),
    **_declare(Integer(0), "node_rank data_parallel_start_rank", [0]),
    **_declare(Integer(0), "data_parallel_rank data_parallel_size_local", []),
    **_declare(Boolean(), "headless data_parallel_hybrid_lb data_parallel_external_lb", [False]),
}
_USE_RAY = "to span machines, join them with `ray start` and serve once, with `--distributed-executor-backend ray`"

# Their features do not exist yet. The default is the list of values that ask for nothing.
UNSUPPORTED = {
    **_PER_MACHINE,
    **_declare(Number(0), "cpu_offload_gb kv_offloading_size", [0]),
    **_declare(
        Boolean(),
        """enable_tower_connector_lora enable_mixed_moe_lora_format enable_prompt_embeds
        enable_tokenizer_info_endpoint enable_ssl_refresh""",
        [False],
    ),
    **_declare(
        Maybe(Text()),
        "otlp_traces_endpoint tool_parser_plugin reasoning_parser_plugin",
        [],
    ),
    **_declare(
        Maybe(JsonObject()),
        "kv_transfer_config kv_events_config default_mm_loras",
        [{}],
    ),
    **_declare(ListOf(Anything()), "lora_target_modules", [[]]),
    **_declare(Text(), "tokenizer_mode config_format", ["auto", "hf"]),
}

# Old flags that now belong in `--hf-overrides`.
TRANSLATED = _declare(Maybe(JsonObject()), "rope_scaling") | _declare(Maybe(Number(1)), "rope_theta")
# vLLM places replicas and ranks by two options, and we by one.
SYNONYMS = _declare(OneOf("mp", "ray"), "data_parallel_backend")

_FOR_LORA = ("max_loras", "max_lora_rank", "max_cpu_loras", "lora_dtype")
_CACHE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"
_UNSUPPORTED_VARIABLES = ("VLLM_USE_MODELSCOPE",)
ADDRESS_VARIABLE = "VLLM_HOST_IP"  # of a node in a Ray cluster
_OTHER_VARIABLES_HONOURED = (_CACHE_VARIABLE, ADDRESS_VARIABLE, "VLLM_LOGGING_LEVEL", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def settle(given: Mapping[str, Any], own: Mapping[str, Option], ignored: list[str]) -> dict[str, Any]:
    """Returns the values of `own` options. What has no effect is reported in one line, with `ignored`."""
    asked = {name: UNSUPPORTED[name].read(name, value) for name, value in given.items() if name in UNSUPPORTED}
    if "data_parallel_size_local" in asked:
        num_replicas = own["data_parallel_size"].read("data_parallel_size", given.get("data_parallel_size", 1))
        if asked["data_parallel_size_local"] == num_replicas:
            del asked["data_parallel_size_local"]
    asked = {name: value for name, value in asked.items() if value not in UNSUPPORTED[name].default}
    refused = [_spell(name, value) for name, value in asked.items()]
    refused += filter(is_switched_on, _UNSUPPORTED_VARIABLES)
    if refused:
        verb, them = ("is", "it") if len(refused) == 1 else ("are", "them")
        hint = f"leave {them} out" + (f"; {_USE_RAY}" if asked.keys() & _PER_MACHINE else "")
        raise OptionError(f"{' and '.join(refused)} {verb} not supported yet", hint=hint)

    if not own["enable_lora"].read("enable_lora", given.get("enable_lora", False)):
        ignored = [*ignored, *given.keys() & _FOR_LORA]
    honoured = {*_OTHER_VARIABLES_HONOURED, *(declared.env for declared in own.values())}
    variables = [name for name in sorted(os.environ) if name.startswith("VLLM_") and name not in honoured]
    if names := [*(flag(name) for name in [*given, *ignored] if name in NO_EFFECT or name in ignored), *variables]:
        logger.info("no effect in firstlight: %s", ", ".join(dict.fromkeys(names)))

    values = {name: value for name, value in given.items() if name in own}
    if moved := {name: TRANSLATED[name].read(name, value) for name, value in given.items() if name in TRANSLATED}:
        values["hf_overrides"] = moved | (own["hf_overrides"].read("hf_overrides", values.get("hf_overrides")) or {})
        logger.info("%s applied as `--hf-overrides`", " and ".join(map(flag, moved)))
    if any(SYNONYMS[name].read(name, given[name]) == "ray" for name in given.keys() & SYNONYMS):
        values["distributed_executor_backend"] = "ray"
    if gib := Option(None, Number(0), env=_CACHE_VARIABLE).when_absent():
        values.setdefault("kv_cache_memory_bytes", int(gib * 2**30))
    return values


def _spell(name: str, value: object) -> str:
    plain = isinstance(value, int | float) or (isinstance(value, str) and value.replace("-", "_").isidentifier())
    shown = f" {quote(value).strip(chr(39))}" if plain and value is not True else ""  # a URL could hold a secret
    return f"`{flag(name)}{shown}`"
