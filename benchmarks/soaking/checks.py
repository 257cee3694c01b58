"""What counts as a fault. Each function gives the faults that it finds, in words."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import jsonschema

from soaking.client import Exchange
from soaking.mix import CHAT

_MEMORY_SLACK = 0.03  # of the earlier level. Freed memory is reused in no fixed order
_COUNT_SLACK = 1  # pools start their threads on demand


def losses(exchange: Exchange) -> Iterator[str]:
    """Of a well-formed request: what can be seen without a second run."""
    case, answer = exchange.case, exchange.answer
    assert isinstance(case.body, dict)
    if exchange.error is not None:
        yield f"status {exchange.status}: {exchange.error}"
    elif case.kind == "disconnect":
        return
    elif answer.finish is None or answer.num_tokens is None:
        yield "the reply has no end"
    elif case.path == CHAT and len(answer.logprobs) != answer.num_tokens:
        yield f"{len(answer.logprobs)} of {answer.num_tokens} tokens came"
    elif answer.finish == "length" and answer.num_tokens != case.body["max_tokens"]:
        yield f"it was cut at {answer.num_tokens} of {case.body['max_tokens']} tokens"
    elif case.schema and answer.finish != "length":
        texts = [arguments for _, arguments in answer.calls]
        for text in texts or ([] if case.body.get("tool_choice") == "auto" else [answer.text]):
            try:
                jsonschema.validate(json.loads(text), case.schema)
            except (ValueError, jsonschema.ValidationError):
                yield f"{text!r} does not satisfy its schema"


def wrong_refusals(exchange: Exchange) -> Iterator[str]:
    if not 400 <= (exchange.status or 0) < 500:
        yield f"status {exchange.status}: {exchange.error}"


def alterations(exchange: Exchange, idle: Exchange) -> Iterator[str]:
    """To the last bit of each logprob. A client that left must have had the start of the answer."""
    got, right = exchange.answer, idle.answer
    if exchange.case.kind == "disconnect":
        right = replace(got, text=right.text[: len(got.text)], logprobs=right.logprobs[: len(got.logprobs)])
    if idle.error is not None:
        yield f"the idle run failed: {idle.error}"
    elif names := [name for name, value in asdict(got).items() if value != getattr(right, name)]:
        yield f"it differs in {', '.join(names)}: {got.text!r}, and when idle {right.text!r}"


def thirds(series: Sequence[float]) -> list[float]:
    """The median of each."""
    return [statistics.median(series[len(series) * part // 3 : len(series) * (part + 1) // 3]) for part in range(3)]


def growth(name: str, series: Sequence[float]) -> Iterator[str]:
    """The first third is for caches to fill. A level that only swings, as a young engine's memory does, is no leak."""
    _, middle, last = thirds(series)
    slack = middle * _MEMORY_SLACK if name.endswith("MiB") else 0 if name == "processes" else _COUNT_SLACK
    if last > max(middle + slack, *series[: len(series) * 2 // 3]):
        yield f"{name} rose from {middle:g} to {last:g}"
