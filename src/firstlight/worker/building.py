"""From a spec to a model with its weights."""

from collections.abc import Callable
from pkgutil import resolve_name

import torch

from firstlight import progress
from firstlight.config.engine_config import EngineConfig
from firstlight.config.split_checks import cannot_split
from firstlight.exceptions import ModelError
from firstlight.kernels.interface import Kernels
from firstlight.layers.base import Backend
from firstlight.loader.weights import load_weights
from firstlight.log import quote
from firstlight.models.base import CausalModel
from firstlight.parallel.group import Group


def build_model(
    config: EngineConfig, kernels: Kernels, group: Group, prepare: Callable[[CausalModel], None] | None = None
) -> CausalModel:
    """`prepare` gets the model before it has its weights."""
    backend = Backend(kernels, getattr(torch, config.dtype), group, config.share)
    with progress.by_cpu_time():  # a plugin, or transformers, counts nothing
        model_class = _import_class(config.spec.model_class)
        if config.place.split.num_ranks > 1 and not model_class.can_be_split:
            reason = f"its class {quote(config.spec.model_class)} does not extend `Decoder`"
            raise cannot_split(config.spec.architecture, config.place.split, reason)
        model = model_class(backend, config.spec)
        if prepare is not None:
            prepare(model)
    if not model.loads_itself:
        load_weights(model, config.weights)
    return model


def _import_class(name: str) -> type[CausalModel]:
    hint = "mend or uninstall the package that it comes from; docs/plugins.md says what the class must be"
    try:
        found = resolve_name(name)
    except Exception as error:
        raise ModelError(f"the model class {quote(name)} cannot be imported", note=repr(error), hint=hint) from error
    if not (isinstance(found, type) and issubclass(found, CausalModel)):
        raise ModelError(f"{quote(name)} is not a firstlight model class", hint=hint)
    return found
