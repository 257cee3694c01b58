"""The options that `firstlight serve` and `LLM` share, in the groups that `--help` shows."""

from collections.abc import Iterable
from dataclasses import MISSING, dataclass
from typing import Any, get_args

from firstlight.config.adapters import MAX_RANK
from firstlight.config.declare import Options, option
from firstlight.config.parallel import Split
from firstlight.inputs import MediaKind
from firstlight.readers import Boolean, Integer, JsonObject, ListOf, Maybe, Number, OneOf, Reader, Size, Text

_MAX_POSITION = 2**30  # the kernels count positions in int32
_MOST_MEDIA = 999
_TEXT, _OBJECT = Maybe(Text()), Maybe(JsonObject())
_SECONDS = Number(0, 10**6, above=True)
_QUANTIZATIONS = OneOf(
    *("fp8", "fp8_per_channel", "fp8_per_block", "int8", "int4", "compressed-tensors", "awq", "gptq", "moe_wna16"),
    "gguf",
    fp8_per_tensor="fp8",
    compressed_tensors="compressed-tensors",
    **dict.fromkeys(("awq_marlin", "auto_awq", "cpu_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq", "cpu_gptq"), "gptq"),
)


class _MediaLimits(JsonObject):
    expects = 'a JSON object of counts of image, video and audio, such as {"image": 0}'

    def read(self, value: object) -> dict[str, Any]:
        kinds, limits = OneOf(*get_args(MediaKind)), super().read(value).items()
        # A limit may also be {"count": 1, "width": 512, ...}. The sizes are for vLLM's trial run.
        counts = {kind: n.get("count", _MOST_MEDIA) if isinstance(n, dict) else n for kind, n in limits}
        return {kinds.read(kind): Integer().read(count) for kind, count in counts.items()}


class MediaIo(JsonObject):
    expects = "a JSON object with only `video.num_frames`, `video.fps` and `image.rgba_background_color` (3 bytes)"

    def read(self, value: object) -> dict[str, Any]:
        known: dict[str, dict[str, Reader]] = {
            "image": {"rgba_background_color": ListOf(Integer(0, 255))},
            "video": {"num_frames": Integer(-1), "fps": Number(-1)},  # either is a limit only if it is positive
        }
        given = {kind: JsonObject().read(settings) for kind, settings in super().read(value).items()}
        if any(settings.keys() - known.get(kind, {}) for kind, settings in given.items()):
            raise ValueError
        read = {kind: {name: known[kind][name].read(each[name]) for name in each} for kind, each in given.items()}
        if len(read.get("image", {}).get("rgba_background_color", "RGB")) != 3:
            raise ValueError
        return read


class _ClassName(Text):
    expects = "`module:Class`, or a class at the top level of a module other than the script itself"

    def read(self, value: object) -> str:
        name = f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else super().read(value)
        if name.startswith("__main__") or "<locals>" in name:  # the engine's process could not import it
            raise ValueError
        return name


class _Token(Text):
    def read(self, value: object) -> Any:
        return value if isinstance(value, bool) else super().read(value)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Which model, and how it is loaded."""

    model: str = option(MISSING, Text(), "A Hugging Face model id, a folder, a GGUF file, or `org/repo:Q4_K_M`.")
    tokenizer: str | None = option(None, _TEXT, "Take the tokenizer from this model, folder or GGUF file.")
    skip_tokenizer_init: bool = option(False, Boolean(), "Load no tokenizer: token ids in, token ids out.")
    revision: str | None = option(None, _TEXT, "The model's branch, tag or commit on the hub.")
    tokenizer_revision: str | None = option(None, _TEXT, "The same for the tokenizer.")
    download_dir: str | None = option(None, _TEXT, "Keep downloads here, not in the hub's cache.")
    hf_token: str | bool | None = option(
        None, Maybe(_Token()), "Token for private and gated models; bare, the saved login.", secret=True, bare=True
    )
    load_format: str = option(
        "auto",
        OneOf("auto", "safetensors", "gguf", "dummy", fastsafetensors="safetensors", runai_streamer="safetensors"),
        "`dummy` makes random weights and reads none.",
    )
    model_impl: str = option(
        "auto",
        OneOf("auto", "vllm", "transformers"),
        "`vllm`: only a built-in or plugin family. `auto` falls back to transformers' modules, if it is installed.",
    )
    trust_remote_code: bool = option(False, Boolean(), "Let transformers run code that comes with the model.")
    hf_overrides: dict[str, Any] | None = option(None, _OBJECT, "Changes to config.json.")
    dtype: str = option(
        "auto",
        OneOf("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "How unquantized weights are held. `auto` follows the checkpoint, but holds a float32 one as bfloat16.",
    )
    quantization: str | None = option(
        None,
        Maybe(_QUANTIZATIONS),
        "`int8`, `int4`, `fp8` and its variants quantize a 16-bit checkpoint at load. A quantized one needs no option.",
        short="-q",
    )
    integer_products: bool | None = option(
        None,
        Maybe(Boolean()),
        "On a CPU, round the inputs of quantized matrices and multiply integers, which is faster. "
        "Without it: for `int8`, `int4` and GGUF.",
    )
    max_model_len: int | None = option(
        None,
        Maybe(Size(_MAX_POSITION, auto=True)),
        "Limit on prompt plus output, in tokens. Without it: the model's own, shortened to fit memory.",
    )


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """Sampling defaults, logprobs and structured output."""

    seed: int = option(0, Integer(-(2**63)), "Seeds the seeds of requests that bring none.")
    generation_config: str = option(
        "auto", Text(), "Source of sampling defaults: `auto` (the model), `vllm` (none) or a folder."
    )
    override_generation_config: dict[str, Any] | None = option(
        None, _OBJECT, "Sampling defaults that win over `--generation-config`."
    )
    max_logprobs: int = option(20, Integer(-1), "Most logprobs per position; -1 for no limit.")
    logprobs_mode: str = option(
        "raw_logprobs",
        OneOf("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
        "What is reported: values before or after penalties, temperature and truncation.",
    )
    logits_processors: list[str] | None = option(
        None, Maybe(ListOf(_ClassName())), "Classes that edit every request's logits, each as `module:Class`."
    )
    structured_outputs_config: dict[str, Any] | None = option(
        None, _OBJECT, "`disable_any_whitespace`, `disable_additional_properties`, `enable_in_reasoning`."
    )


@dataclass(frozen=True, kw_only=True)
class PoolingOptions(Options):
    """Embeddings, classification and scoring."""

    runner: str = option(
        "auto", OneOf("auto", "generate", "pooling"), "`pooling` embeds or classifies. `auto` follows the checkpoint."
    )
    convert: str = option(
        "auto", OneOf("auto", "none", "embed", "classify"), "`embed` drops a model's head, and pools its final states."
    )
    task: str = option(
        "auto",
        OneOf("auto", "generate", "embed", "classify", embedding="embed", score="classify"),
        "The older spelling of `--runner` and `--convert`.",
    )
    pooler_config: dict[str, Any] | None = option(
        None, _OBJECT, "`pooling_type`, `use_activation`, `dimensions`, `logit_mean`, `logit_sigma`, `task`."
    )
    override_pooler_config: dict[str, Any] | None = option(None, _OBJECT, "The older name of `--pooler-config`.")


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Options):
    """Chat templates and reasoning."""

    chat_template: str | None = option(None, _TEXT, "A Jinja chat template, or a file holding one.")
    chat_template_content_format: str = option(
        "auto", OneOf("auto", "string", "openai"), "`openai` gives the template a list of parts, not a string."
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, _OBJECT, "Variables for the template. A request's own win."
    )
    escape_special_tokens: bool = option(
        False, Boolean(), "Tokenize special tokens in user and tool messages as plain text, so none can forge a turn."
    )
    reasoning_parser: str | None = option(
        None, _TEXT, "`qwen3`, `deepseek_r1` or `none`. Without it: recognised from the chat template."
    )


@dataclass(frozen=True, kw_only=True)
class MediaOptions(Options):
    """Images, video and audio."""

    language_model_only: bool = option(False, Boolean(), "Serve a multimodal model for text alone: load no encoder.")
    limit_mm_per_prompt: dict[str, int] | None = option(
        None,
        Maybe(_MediaLimits()),
        "Most items of `image`, `video` and `audio` in a prompt; 999 of each. No images means no video, unless named.",
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, _OBJECT, "Settings of the model's preprocessing, such as `max_pixels`. A request's own win."
    )
    media_io_kwargs: dict[str, Any] | None = option(
        None,
        Maybe(MediaIo()),
        "`video.num_frames` and `video.fps` take frames evenly, in place of the model's way. "
        "`image.rgba_background_color` shows through where an image is transparent.",
    )
    mm_processor_cache_gb: float = option(0.5, Number(0), "GiB for media kept ready, so that each is decoded once.")
    allowed_local_media_path: str | None = option(
        None, Maybe(Text()), "The folder that `file:` URLs may lead into. Without it they are refused."
    )
    allowed_media_domains: list[str] | None = option(
        None, Maybe(ListOf(Text())), "The only hosts that media are fetched from. Without it: any public one."
    )
    allow_private_media_addresses: bool = option(
        False, Boolean(), "Fetch media from private, loopback and link-local addresses too."
    )
    media_url_allow_redirects: bool = option(
        True, Boolean(), "Follow redirects, each checked like the first URL.", env="VLLM_MEDIA_URL_ALLOW_REDIRECTS"
    )
    image_fetch_timeout: float = option(5, _SECONDS, "Seconds to fetch an image.", env="VLLM_IMAGE_FETCH_TIMEOUT")
    video_fetch_timeout: float = option(30, _SECONDS, "Seconds to fetch a video.", env="VLLM_VIDEO_FETCH_TIMEOUT")
    audio_fetch_timeout: float = option(10, _SECONDS, "Seconds to fetch a recording.", env="VLLM_AUDIO_FETCH_TIMEOUT")
    media_loading_thread_count: int = option(
        8, Integer(1, 1024), "Most URLs being fetched at once.", env="VLLM_MEDIA_LOADING_THREAD_COUNT"
    )
    max_media_file_mb: float = option(
        256, Number(0, 2**20, above=True), "MiB of one file, however it comes.", env="VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB"
    )
    max_image_pixels: int = option(2**26, Size(), "Pixels of an image or a frame.", env="VLLM_MAX_IMAGE_PIXELS")
    max_video_frames: int = option(768, Integer(1), "Frames that are taken from a video.")
    max_media_seconds: float = option(
        10800, _SECONDS, "Length of a recording or a video.", env="VLLM_MAX_AUDIO_DECODE_DURATION_S"
    )

    def media_limit(self, kind: MediaKind) -> int:
        limits = self.limit_mm_per_prompt or {}
        is_off = kind == "video" and limits.get("image") == 0  # which is how recipes ask for text alone
        return 0 if self.language_model_only else limits.get(kind, 0 if is_off else _MOST_MEDIA)

    def allows_any(self, kinds: Iterable[MediaKind]) -> bool:
        return any(map(self.media_limit, kinds))

    @property
    def asks_for_text_only(self) -> bool:
        has_audio = (self.limit_mm_per_prompt or {}).get("audio") and not self.language_model_only
        return not (has_audio or self.allows_any(("image", "video")))


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    """Memory and the KV cache."""

    gpu_memory_utilization: float = option(
        0.92, Number(0, 1, above=True), "Largest share of a GPU's memory, or of the machine's or cgroup's, to plan for."
    )
    kv_cache_memory_bytes: int | None = option(
        None, Maybe(Size()), "Size of each rank's KV cache. All of it may then keep cached prefixes."
    )
    num_gpu_blocks_override: int | None = option(
        None, Maybe(Integer(1, _MAX_POSITION)), "Size of the KV cache, in blocks."
    )
    state_cache_memory_bytes: int | None = option(
        None,
        Maybe(Size()),
        "Each rank's memory for the saved states of a hybrid model's prefix cache. Without it: 1 GiB or 8 states, "
        "if that is more, and on a GPU up to a quarter of the room.",
    )
    kv_cache_dtype: str = option(
        "auto",
        OneOf("auto", "float16", "bfloat16", "int8", "fp8", "fp8_e4m3", "fp8_e5m2", int8_per_token_head="int8"),
        "`auto` is float16, or float32 under `--dtype float32`. `int8`, for CPUs, has a scale for each token and head, "
        "and also serves the three kinds of FP8.",
    )
    block_size: int = option(16, Integer(16, 1024, step=16), "Tokens per block of the KV cache.")
    enable_prefix_caching: bool = option(True, Boolean(), "Reuse the KV cache of prompts that start alike.")


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions(Options):
    """Batching and order of service."""

    max_num_seqs: int = option(128, Integer(1, 16384), "Most sequences running at once.")
    max_num_batched_tokens: int = option(
        2048, Size(2**20), "Most tokens in a step. Steps are also kept to about half a second."
    )
    scheduling_policy: str = option(
        "fcfs", OneOf("fcfs", "priority"), "With `priority`, requests with a lower `priority` run first."
    )
    enforce_eager: bool = option(False, Boolean(), "Call each kernel from Python: no replay, and no CUDA graphs.")
    async_scheduling: bool | None = option(
        None, Maybe(Boolean()), "Start each step before the last has ended. Without it: on a GPU, and not on a CPU."
    )
    num_scheduler_steps: int = option(
        16,
        Integer(1, 256),
        "Most tokens that a sequence decodes in one step, which then ends within 50 ms. 1 sends each as it is drawn, "
        "as steps that overlap always do.",
    )
    speculative_config: dict[str, Any] | None = option(
        None,
        _OBJECT,
        "Speculative decoding: `method` (`ngram` or `draft_model`), `model`, `num_speculative_tokens` and more.",
        short="-sc",
    )
    spec_method: str | None = option(None, _TEXT, "Its `method`.")
    spec_model: str | None = option(None, _TEXT, "Its `model`.")
    spec_tokens: int | None = option(None, Maybe(Integer(1)), "Its `num_speculative_tokens`.")


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Options):
    """LoRA adapters."""

    enable_lora: bool = option(False, Boolean(), "Let each request name an adapter.")
    max_loras: int = option(1, Integer(1, 1024), "Most adapters in one step. Requests for others wait.")
    max_lora_rank: int = option(16, Integer(1, MAX_RANK), "Largest rank of an adapter.")
    max_cpu_loras: int | None = option(
        None, Maybe(Integer(1)), "Adapters that an engine keeps at hand, in host memory. Without it: `--max-loras`."
    )
    lora_dtype: str = option(
        "auto", OneOf("auto", "bfloat16", "float16", "float32"), "How adapters are held. `auto` follows `--dtype`."
    )


@dataclass(frozen=True, kw_only=True)
class ParallelOptions(Options):
    """Devices, and how the model is spread over them."""

    device: str = option("auto", OneOf("auto", "cpu", "cuda"), "`auto` is `cuda` on a machine with an NVIDIA GPU.")
    tensor_parallel_size: int = option(1, Integer(1, 1024), "Split each layer between this many ranks.", short="-tp")
    pipeline_parallel_size: int = option(1, Integer(1, 1024), "Split the layers into this many stages.", short="-pp")
    data_parallel_size: int = option(1, Integer(1, 1024), "Run this many replicas behind one port.", short="-dp")
    enable_expert_parallel: bool = option(
        False, Boolean(), "Give each rank whole experts, instead of a part of every expert.", short="-ep"
    )
    distributed_executor_backend: str = option(
        "mp", OneOf("mp", "ray", uni="mp"), "`mp` runs the ranks on this machine, and `ray` on a Ray cluster."
    )

    @property
    def split(self) -> Split:
        return Split(self.tensor_parallel_size, self.pipeline_parallel_size, self.enable_expert_parallel)


@dataclass(frozen=True, kw_only=True)
class RecoveryOptions(Options):
    """What happens when the engine or its kernels fail."""

    strict_kernels: bool = option(False, Boolean(), "Fail, rather than fall back to slower kernels.")
    stall_timeout: float = option(
        30, Number(0), "Seconds without any progress after which the engine is replaced; 0 for never."
    )
    report_file: str | None = option(
        None, _TEXT, "Write the full report of a fatal error here.", env="FIRSTLIGHT_REPORT_FILE"
    )


@dataclass(frozen=True, kw_only=True)
class EngineOptions(
    RecoveryOptions,
    ParallelOptions,
    LoraOptions,
    SchedulerOptions,
    CacheOptions,
    MediaOptions,
    ChatOptions,
    PoolingOptions,
    SamplingOptions,
    ModelOptions,
):
    pass
