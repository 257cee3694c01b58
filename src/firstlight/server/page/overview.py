"""What the page shows of a server that is ready."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Literal

from firstlight.server.wire import Json

if TYPE_CHECKING:
    from firstlight.frontend.model_info import ModelInfo
    from firstlight.server.service import Service

Task = Literal["chat", "complete", "transcribe", "embed", "rerank", "classify"]
_MOST_LABELS = 1024  # they are sent every second; the page numbers the rest


def overview(service: "Service") -> Json:
    metrics, has_figures = service.metrics, not service.options.disable_log_stats
    return {
        "model": _model(service),
        "engine": _engine(service),
        "figures": asdict(metrics.totals) | metrics.load()._asdict() if has_figures else None,
    }


def _model(service: "Service") -> Json:
    info, config = service.frontend.info, service.frontend.config
    kinds = info.processor.encoder.kinds if info.processor else ()
    return {
        "names": [service.names[0], *service.adapters.by_name],
        "task": _task(info),
        "media": [kind for kind in kinds if info.options.media_limit(kind)],
        "max_file_bytes": info.media.limits.max_bytes if info.media else 0,
        "labels": info.model.pooling.labels[:_MOST_LABELS] if info.model.pooling else (),
        "context": config.memory.max_model_len,
        "weights": config.weights.describe(config.dtype),
        "weight_bytes": config.memory.weight_bytes,
        "needs_key": bool(service.options.api_key),
    }


def _task(info: "ModelInfo") -> Task | None:
    """None if it takes only token ids."""
    if info.renderer is None:
        return None
    if pooling := info.model.pooling:
        return "rerank" if len(pooling.labels) == 1 else pooling.task
    has_template, processor = "default" in info.renderer.templates, info.processor
    if processor and processor.transcription and (processor.encoder.is_attended_to or not has_template):
        return "transcribe"
    return "chat" if has_template else "complete"


def _engine(service: "Service") -> Json:
    engine = service.frontend.engine
    return {
        "hardware": engine.describe_hardware(),
        "num_restarts": engine.num_restarts,
        "is_sleeping": engine.sleep.is_sleeping,
        "replicas": [
            {"rung": client.rung, "skipped_rungs": client.skipped_rungs, "is_ready": client.is_ready}
            for client in engine.clients
        ],
    }
