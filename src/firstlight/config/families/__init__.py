"""Finds the family that reads a model's config and names its class."""

from firstlight.config.declare import suggest
from firstlight.config.families import hosted
from firstlight.config.families.family import Family
from firstlight.config.families.registry import families
from firstlight.config.model_config import ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.source import Source
from firstlight.exceptions import ModelError
from firstlight.extras import how_to_install
from firstlight.log import logger, quote


def find_family(config: ModelConfig, source: Source, options: EngineOptions) -> tuple[str, Family]:
    """The architecture and its family."""
    names = config.architectures
    known = families() if options.model_impl != "transformers" else {}
    if name := next((name for name in names if name in known), None):
        if options.trust_remote_code:
            logger.info("`--trust-remote-code` has no effect: %s needs no code from the checkpoint", name)
        return name, known[name]
    if options.model_impl == "transformers" or (options.model_impl == "auto" and hosted.is_installed()):
        return names[0], hosted.hosted_family(names[0], source, options)
    other_way = how_to_install("transformers") if options.model_impl == "auto" else "leave out `--model-impl`"
    raise ModelError(
        f"the architecture {quote(names[0])} is not supported",
        note=f"the {len(known)} supported are {', '.join(known)}",
        hint=suggest(names[0], known, cutoff=0.95) or f"to serve it through transformers, {other_way}",
        kind="unknown-architecture",
    )
