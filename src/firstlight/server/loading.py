"""From options to a model behind its routes. It runs on a thread, while the port already answers."""

import gc

from firstlight.config.options import EngineOptions
from firstlight.config.server_options import ServerOptions
from firstlight.engine.replicas import Replicas
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.model_info import ModelInfo
from firstlight.server.adapters import ServedAdapters
from firstlight.server.app import App
from firstlight.server.routes import routes_for
from firstlight.server.service import Service
from firstlight.server.status import Status
from firstlight.server.tools import ToolPolicy


def load(model: EngineOptions, options: ServerOptions, engine: Replicas, status: Status, app: App) -> Service:
    info = ModelInfo(model)
    tools = ToolPolicy(options, info)
    adapters = ServedAdapters(info, options)
    service = Service(Frontend(info, engine), options, tools, adapters, status)
    app.open(routes_for(service), service.metrics.http_request)
    gc.freeze()
    return service
