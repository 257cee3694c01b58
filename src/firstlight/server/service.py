"""What the routes share: the model and its names, and the server's own checks of a request."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from msgspec import msgpack, structs

from firstlight.config.server_options import ServerOptions
from firstlight.exceptions import ValidationError
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.generation import Generation, Handling
from firstlight.frontend.prompts import Prompt
from firstlight.log import quote
from firstlight.plan import Adapter
from firstlight.sampling_params import SamplingParams
from firstlight.server.adapters import AdapterGauge, ServedAdapters
from firstlight.server.admission import Admission, Demand
from firstlight.server.dialects.responses_store import ResponseStore
from firstlight.server.errors import HttpError
from firstlight.server.media_work import MediaWork
from firstlight.server.metrics import Metrics
from firstlight.server.requests import GenerationRequest
from firstlight.server.status import Status
from firstlight.server.tools import ToolPolicy

MAX_EXPANDED_BYTES = 64 * 2**20  # a request's prompts and options, times `n`
_MOST_LISTED = 20  # adapters, in an error


class Service:
    def __init__(
        self, frontend: Frontend, options: ServerOptions, tools: ToolPolicy, adapters: ServedAdapters, status: Status
    ) -> None:
        self.frontend = frontend
        self.options = options
        self.tools = tools
        self.adapters = adapters
        self.status = status
        self.names = options.served_model_name or [frontend.info.options.model]
        self.metrics = Metrics(frontend, self.names[0], enabled=not options.disable_log_stats)
        if frontend.config.adapters and not options.disable_log_stats:
            self.metrics.registry.register(AdapterGauge(adapters, frontend.engine, frontend.config.adapters.num_slots))
        self.media_work = MediaWork()
        self.responses = ResponseStore(options.responses_store_bytes if options.enable_responses_api_store else 0)
        self.started = int(time.time())
        self.admission = Admission(options, status, self.responses.max_bytes)

    def check_model(self, name: str | None) -> Adapter | None:
        """Returns the adapter, if that is what `name` is."""
        adapters = self.adapters.by_name
        if name and name in adapters:
            return adapters[name].adapter
        if name and name not in self.names and not self.options.skip_model_name_validation:
            known = [*self.names, *islice(adapters, _MOST_LISTED), *["..."] * (len(adapters) > _MOST_LISTED)]
            message = f"The model `{quote(name)[1:-1]}` does not exist. This server has: {', '.join(known)}."
            raise HttpError(404, message, kind="NotFoundError", param="model")
        return None

    def check_params(self, params: SamplingParams, num_prompts: int = 1) -> None:
        """The server's own limits. They come before any prompt is tokenized."""
        options, context = self.options, self.frontend.config.memory.max_model_len
        for param, what, count, limit in (
            ("prompt", "prompts", num_prompts, options.max_completion_prompts),
            ("n", "choices (`n` times prompts)", params.n * num_prompts, options.max_n_sequences),
            ("stop", "stop strings", len(params.stop or ()), options.max_stop_strings),
        ):
            if count > limit:
                raise ValidationError(f"the request has {count} {what}, and the limit is {limit}", param=param)
        if (params.max_tokens or 0) > context and not options.clamp_max_tokens:
            raise ValidationError(
                f"This model's maximum context length is {context} tokens. `max_tokens` asks for {params.max_tokens}.",
                param="max_tokens",
                hint="ask for fewer, or start the server with `--clamp-max-tokens`",
            )

    def prepare(
        self, request: GenerationRequest, prompts: Sequence[Prompt], params: SamplingParams, handling: Handling
    ) -> list[Generation]:
        handling = replace(handling, priority=request.priority or 0, adapter=self.check_model(request.model))
        if handling.grammar is None and (structured := request.structured()):
            handling = replace(handling, grammar=self.frontend.grammars.for_params(*structured))
        prepare: Callable[[Prompt, SamplingParams, Handling], Generation] = self.frontend.prepare
        if request.use_beam_search:
            prepare = partial(self.frontend.prepare_beams, length_penalty=request.length_penalty)
        generations, size = [], 0
        for prompt in prompts:
            generations.append(prepare(prompt, params, handling))
            bare = structs.replace(generations[-1].choices[0].job, media=(), adapter=None)
            size += params.n * len(msgpack.encode(bare))
            if size > MAX_EXPANDED_BYTES:
                raise _too_many_choices(MAX_EXPANDED_BYTES)
        if params.n > 1 and Demand.of(generations).media_bytes > self.options.max_queued_media_bytes:
            raise _too_many_choices(self.options.max_queued_media_bytes)
        return generations


def _too_many_choices(max_bytes: int) -> ValidationError:
    return ValidationError(
        f"the request, repeated for each choice, is over {max_bytes} bytes",
        param="n",
        hint="send it as several requests",
    )
