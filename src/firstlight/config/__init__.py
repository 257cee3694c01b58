"""Options, model specs and the memory plan. Of its names, only `VllmConfig` is public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from firstlight.config.vllm_config import VllmConfig as VllmConfig
else:

    def __getattr__(name: str) -> object:
        if name != "VllmConfig":  # imported on first use, so that `--help` stays instant
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("firstlight.config.vllm_config").VllmConfig
