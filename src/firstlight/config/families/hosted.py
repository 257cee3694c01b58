"""The family of last resort: any causal model that transformers can build, run by `firstlight.models.hosted`."""

import os
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

import msgspec

from firstlight.config.families.family import Family
from firstlight.config.model_config import ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.config.spec import HOSTED_CLASS, ModelSpec
from firstlight.exceptions import InstallationError, ModelError, OptionError
from firstlight.extras import how_to_install
from firstlight.log import logger, printable, quote

_DESCRIBE_TIMEOUT_S = 600


class HostedSettings(msgspec.Struct):
    folder: str
    overrides: dict[str, Any]
    trust_remote_code: bool
    random: bool


class Description(msgspec.Struct):
    spec: ModelSpec | None
    problem: str = ""


def is_installed() -> bool:
    return find_spec("transformers") is not None


def cannot_host(architecture: str, reason: str) -> ModelError:
    return ModelError(
        f"the architecture {quote(architecture)} is not supported, and cannot run through transformers",
        note=printable(reason),
        hint="choose a model of a family in docs/models.md, or write a plugin for it",
        kind="unknown-architecture",
    )


def hosted_family(architecture: str, source: Source, options: EngineOptions) -> Family:
    if not is_installed():
        raise InstallationError("`--model-impl transformers` needs transformers", hint=how_to_install("transformers"))
    if options.trust_remote_code:
        source.fetch_code()
    random, overrides = options.load_format == "dummy", options.hf_overrides or {}
    settings = HostedSettings(str(source.folder), overrides, options.trust_remote_code, random)

    def read_spec(config: ModelConfig) -> ModelSpec:
        if options.quantization or config.values.get("quantization_config"):
            raise cannot_host(architecture, "only the built-in families can be quantized")
        found = _describe(settings)
        if found.spec is None and "custom code" in found.problem and not options.trust_remote_code:
            raise OptionError(
                f"{quote(source.name)} brings its own code, which has to be run",
                hint="read that code, and then pass `--trust-remote-code`",
            )
        if found.spec is None:
            raise cannot_host(architecture, found.problem)
        logger.warning(
            "running %s through transformers' modules: slower than a built-in family, and batching may change rounding",
            quote(architecture),
        )
        return msgspec.structs.replace(found.spec, settings=msgspec.to_builtins(settings))

    return Family(read_spec, model_class=HOSTED_CLASS)


def _describe(settings: HostedSettings) -> Description:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "firstlight.models.hosted.describe"],
            input=msgspec.json.encode(settings),
            capture_output=True,
            timeout=_DESCRIBE_TIMEOUT_S,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        return msgspec.json.decode(child.stdout.rstrip().rpartition(b"\n")[2], type=Description)
    except subprocess.TimeoutExpired:
        return Description(None, f"transformers did not build it in {_DESCRIBE_TIMEOUT_S} s")
    except msgspec.DecodeError:
        last = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        return Description(None, f"transformers failed with status {child.returncode}: {last}")
