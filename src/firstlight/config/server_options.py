"""The options that only `firstlight serve` has, in the groups that `--help` shows."""

from dataclasses import dataclass

from firstlight.config.declare import Options, option
from firstlight.exceptions import OptionError
from firstlight.readers import Boolean, Integer, JsonList, JsonObject, ListOf, Maybe, Number, OneOf, Reader, Size, Text
from firstlight.sampling_params import MAX_N

_TEXT, _TEXTS = Maybe(Text()), Maybe(ListOf(Text()))
MAX_LORA_NAME = 256


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str
    base_model_name: str | None = None


class _ModuleReader(Reader):
    expects = "name=path, or a JSON object of `name`, `path` and optionally `base_model_name`"

    def read(self, value: object) -> LoraModule:
        if isinstance(value, LoraModule):
            return value
        if isinstance(value, str) and not value.lstrip().startswith("{"):
            value = dict(zip(("name", "path"), value.split("=", 1), strict=True))
        given = JsonObject().read(value)
        readers = {"name": Text(MAX_LORA_NAME), "path": Text(), "base_model_name": _TEXT}
        if given.keys() - readers.keys():
            raise ValueError
        return LoraModule(**{key: reader.read(given.get(key)) for key, reader in readers.items()})


@dataclass(frozen=True, kw_only=True)
class HttpOptions(Options):
    """Where the server listens, and who may call it."""

    host: str = option("0.0.0.0", _TEXT, "Address to listen on.")
    port: int = option(8000, Integer(0, 65535), "Port to listen on; 0 picks a free one.")
    uds: str | None = option(None, _TEXT, "Listen on this Unix socket instead.")
    api_key: list[str] | None = option(
        None, _TEXTS, "API keys, needed everywhere but probes and metrics.", env="VLLM_API_KEY", secret=True
    )
    ssl_certfile: str | None = option(None, _TEXT, "Serve TLS with this certificate.")
    ssl_keyfile: str | None = option(None, _TEXT, "The certificate's private key.")
    ssl_ca_certs: str | None = option(None, _TEXT, "Authorities that sign clients' certificates.")
    ssl_cert_reqs: int = option(0, Integer(0, 2), "Client certificates: 0 not asked for, 1 optional, 2 required.")
    root_path: str | None = option(None, _TEXT, "Path prefix behind a proxy.")
    disable_page: bool = option(False, Boolean(), "Serve no web page at `/`.")
    allowed_origins: list[str] = option([], JsonList(Text()), "CORS origins.")
    allowed_methods: list[str] = option(["*"], JsonList(Text()), "CORS methods.")
    allowed_headers: list[str] = option(["*"], JsonList(Text()), "CORS headers.")
    allow_credentials: bool = option(False, Boolean(), "Allow CORS requests with credentials.")
    middleware: list[str] | None = option(
        None, _TEXTS, "Dotted name of an ASGI class or async function to wrap the app in.", repeats=True
    )
    http_timeout_keep_alive: int = option(
        5, Integer(), "Seconds that an idle connection stays open.", env="VLLM_HTTP_TIMEOUT_KEEP_ALIVE"
    )
    client_timeout: float = option(
        60, Number(0, above=True), "Seconds that a client may stall in sending a request or reading a reply."
    )
    shutdown_timeout: float = option(25, Number(0), "Seconds that running requests get after SIGTERM.")

    @property
    def path_prefix(self) -> str:
        """`root_path` as "/name", or empty."""
        prefix = (self.root_path or "").strip("/")
        return prefix and f"/{prefix}"


@dataclass(frozen=True, kw_only=True)
class ApiOptions(Options):
    """What requests may do and what replies hold."""

    served_model_name: list[str] | None = option(None, _TEXTS, "Names that requests may use; replies carry the first.")
    skip_model_name_validation: bool = option(
        False, Boolean(), "Accept any `model` in a request.", env="VLLM_SKIP_MODEL_NAME_VALIDATION"
    )
    lora_modules: list[LoraModule] | None = option(
        None, Maybe(ListOf(_ModuleReader())), "Adapters that a request may name as its `model`, each as `name=path`."
    )
    allow_runtime_lora_updating: bool = option(
        False,
        Boolean(),
        "Open `/v1/load_lora_adapter` and `/v1/unload_lora_adapter`.",
        env="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    )
    response_role: str = option("assistant", Text(), "The role in chat replies.")
    trust_request_chat_template: bool = option(False, Boolean(), "Let a request bring its own chat template.")
    trust_request_mm_kwargs: bool = option(
        False, Boolean(), "Let a request bring its own `mm_processor_kwargs` and `media_io_kwargs`."
    )
    clamp_max_tokens: bool = option(False, Boolean(), "Cut a `max_tokens` beyond the context to fit, not refuse it.")
    enable_prompt_tokens_details: bool = option(False, Boolean(), "Report cached tokens in `usage`.")
    enable_force_include_usage: bool = option(False, Boolean(), "Put `usage` in every chunk, and in a final one.")
    enable_request_id_headers: bool = option(False, Boolean(), "Put `X-Request-Id` on responses.")
    server_dev_mode: bool = option(
        False,
        Boolean(),
        "Open `/sleep`, `/wake_up`, `/is_sleeping`, `/reset_prefix_cache`.",
        env="VLLM_SERVER_DEV_MODE",
    )
    enable_responses_api_store: bool = option(
        True, Boolean(), "Keep responses in memory, for `previous_response_id`.", env="VLLM_ENABLE_RESPONSES_API_STORE"
    )
    responses_store_bytes: int = option(2**26, Size(), "Size of that store; the least recently used go first.")
    stream_interval: int = option(1, Integer(1), "Tokens per streamed chunk, after the first.")
    sse_keep_alive_interval: float = option(15, Number(0), "Seconds of silence before an SSE comment; 0 for none.")


@dataclass(frozen=True, kw_only=True)
class ToolOptions(Options):
    """Tool calls."""

    tool_call_parser: str | None = option(
        None,
        _TEXT,
        "`hermes`, `qwen3_coder`, `qwen3_xml`, `llama3_json`, `mistral`, `pythonic` or `none`. "
        "Without it: recognised from the chat template.",
    )
    enable_auto_tool_choice: bool | None = option(
        None, Maybe(Boolean()), "Let the model decide whether to call. Without it: on when there is a parser."
    )
    exclude_tools_when_tool_choice_none: bool = option(
        False, Boolean(), "Leave tools out of the prompt when `tool_choice` is `none`."
    )
    tool_strict_level: str = option(
        "auto",
        OneOf("auto", "off", "function", "parameter"),
        "Under `tool_choice: auto`, enforce: tools marked `strict`, nothing, all names, or all arguments too.",
    )


@dataclass(frozen=True, kw_only=True)
class LimitOptions(Options):
    """Limits on requests and on the queue."""

    max_num_queued_reqs: int = option(4096, Integer(1), "Sequences waiting or running; more get a 503.")
    max_num_queued_tokens: int = option(2**24, Size(), "Prompt tokens of those sequences; more get a 503.")
    max_queued_media_bytes: int = option(2**31, Size(), "Their media, once resized; more get a 503.")
    max_request_bytes: int | None = option(
        None, Maybe(Size()), "Size of a JSON body. Without it: 32 MiB, or 256 MiB with its media."
    )
    max_audio_clip_filesize_mb: float = option(
        256, Number(0, 2**20, above=True), "MiB of a file to transcribe.", env="VLLM_MAX_AUDIO_CLIP_FILESIZE_MB"
    )
    max_n_sequences: int = option(MAX_N, Integer(1, MAX_N), "`n` times prompts.", env="VLLM_MAX_N_SEQUENCES")
    max_completion_prompts: int = option(1024, Integer(1), "Prompts per request.", env="VLLM_MAX_COMPLETION_PROMPTS")
    max_stop_strings: int = option(4, Integer(1), "Stop strings per request.", env="VLLM_MAX_STOP_STRINGS")


@dataclass(frozen=True, kw_only=True)
class LoggingOptions(Options):
    """Logs and metrics."""

    log_format: str = option("text", OneOf("text", "json"), "`json` writes one object per line.")
    uvicorn_log_level: str = option(
        "warning",
        OneOf("critical", "error", "warning", "info", "debug", trace="debug"),
        "Level of the HTTP library's log.",
    )
    disable_uvicorn_access_log: bool = option(True, Boolean(), "Log no line per HTTP request.")
    enable_log_requests: bool = option(False, Boolean(), "Log each request's prompt.")
    enable_log_outputs: bool = option(False, Boolean(), "Log each output too; needs `--enable-log-requests`.")
    max_log_len: int | None = option(None, Maybe(Integer()), "Characters of a prompt or output to log.")
    disable_log_stats: bool = option(False, Boolean(), "No periodic line of figures, and no `vllm:` metrics.")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(LoggingOptions, LimitOptions, ToolOptions, ApiOptions, HttpOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.enable_log_outputs and not self.enable_log_requests:
            raise OptionError("`--enable-log-outputs` needs `--enable-log-requests`")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise OptionError("the `--ssl-*` options need `--ssl-certfile`")
