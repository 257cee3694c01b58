"""The LoRA adapters that requests can name as their `model`, and the routes that change them."""

import asyncio
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from firstlight.config.server_options import MAX_LORA_NAME, LoraModule, ServerOptions
from firstlight.engine.replicas import Replicas
from firstlight.exceptions import ModelError, OptionError, ResourceError, ValidationError
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.peft import read_adapter
from firstlight.log import format_bytes, logger, quote
from firstlight.plan import Adapter
from firstlight.readers import Text, read_field
from firstlight.server.body import Bodies
from firstlight.server.errors import HttpError


class Served(NamedTuple):
    module: LoraModule
    adapter: Adapter
    loaded_at: int


class ServedAdapters:
    """The front holds their weights. A request keeps the adapter that it started with, whatever happens to its name."""

    def __init__(self, info: ModelInfo, options: ServerOptions) -> None:
        """Reads `--lora-modules`, which needs none of the model's weights."""
        self.by_name: dict[str, Served] = {}  # replaced and never changed, so any thread may read it
        self._info = info
        self._model_names = options.served_model_name or [info.options.model]
        self._lock = threading.Lock()
        is_enabled = info.options.enable_lora
        self.can_change = is_enabled and options.allow_runtime_lora_updating
        if options.lora_modules and not is_enabled:
            raise OptionError("`--lora-modules` needs `--enable-lora`")
        if options.allow_runtime_lora_updating and not is_enabled:
            logger.info("no effect without `--enable-lora`: VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        if self.can_change and not options.api_key:
            logger.warning("any client can load adapters from this machine's folders; `--api-key` limits who")
        for module in options.lora_modules or ():
            if module.name in (*self._model_names, *self.by_name):
                raise OptionError(f"`--lora-modules` has the name {quote(module.name)}, which is in use already")
            self.load(module)

    def load(self, module: LoraModule, *, in_place: bool = False) -> None:
        with self._lock:
            if module.name in self._model_names:
                raise _invalid(f"{quote(module.name)} is a name of the model itself")
            if module.name in self.by_name and not in_place:
                raise _invalid(f"the adapter {quote(module.name)} has already been loaded; `load_inplace` replaces it")
            adapter = read_adapter(module.name, module.path, self._info.model, self._info.options)
            self.by_name = self.by_name | {module.name: Served(module, adapter, int(time.time()))}
        rank = max(factors.rank for factors in adapter.factors.values())
        line = "loaded the adapter %s: rank %d in %d projections, %s"
        logger.info(line, quote(module.name), rank, len(adapter.factors), format_bytes(adapter.nbytes))

    def unload(self, name: str) -> None:
        with self._lock:
            if name not in self.by_name:
                raise HttpError(404, f"no adapter {quote(name)} is loaded", kind="NotFoundError", param="lora_name")
            self.by_name = {other: served for other, served in self.by_name.items() if other != name}
        logger.info("unloaded the adapter %s", quote(name))

    def names_of(self, keys: Iterable[bytes]) -> list[str]:
        wanted = set(keys)
        return [name for name, served in self.by_name.items() if served.adapter.key in wanted]


def _invalid(message: str) -> HttpError:
    return HttpError(400, message, kind="InvalidUserInput", param="lora_name")


class LoadAdapterRequest(msgspec.Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterRequest(msgspec.Struct):
    lora_name: str
    lora_int_id: int | None = None  # vLLM takes it, and goes by the name too


LOAD_PATH, UNLOAD_PATH = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
REQUESTS: dict[str, type] = {LOAD_PATH: LoadAdapterRequest, UNLOAD_PATH: UnloadAdapterRequest}


def adapter_routes(adapters: ServedAdapters, bodies: Bodies) -> Sequence[Route]:
    turn = asyncio.Lock()  # so that slow loads, waiting for each other, do not take all of the loop's threads

    async def load(http: Request) -> Response:
        async with bodies.read(http) as body:
            request = bodies.decode(body, LoadAdapterRequest)
        name = read_field("lora_name", Text(MAX_LORA_NAME), request.lora_name)
        module = LoraModule(name, read_field("lora_path", Text(4096), request.lora_path))
        try:
            async with turn:
                await asyncio.to_thread(adapters.load, module, in_place=request.load_inplace)
        except (ModelError, ResourceError) as error:
            if error.kind == "model-path-not-found":
                raise HttpError(404, str(error), kind="NotFoundError", param="lora_path") from None
            raise ValidationError(error.message, param="lora_path", note=error.note, hint=error.hint) from None
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(http: Request) -> Response:
        async with bodies.read(http) as body:
            name = bodies.decode(body, UnloadAdapterRequest).lora_name
        async with turn:
            adapters.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    routes = Route(LOAD_PATH, load, methods=["POST"]), Route(UNLOAD_PATH, unload, methods=["POST"])
    return routes if adapters.can_change else ()


class AdapterGauge(Collector):
    """Gateways route by the labels of the series with the latest time. There is only ever one."""

    def __init__(self, adapters: ServedAdapters, engine: Replicas, num_slots: int) -> None:
        self._adapters, self._engine, self._num_slots = adapters, engine, num_slots

    def collect(self) -> Iterator[GaugeMetricFamily]:
        figures = [client.stats for client in self._engine.clients if client.failure is None]
        running = self._adapters.names_of(key for stats in figures for key in stats.running_adapters)
        waiting = self._adapters.names_of(key for stats in figures for key in stats.waiting_adapters)
        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters in use, at this time.", labels=labels)
        family.add_metric([str(self._num_slots), ",".join(running), ",".join(waiting)], time.time())
        yield family
