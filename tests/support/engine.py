"""The engine's core in the test's own process, which spares each test the start of a child."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
from llguidance import grammar_from
from msgspec import structs

from firstlight.config.engine_config import Vocabulary
from firstlight.config.options import EngineOptions
from firstlight.config.resolve import Model
from firstlight.engine.core import Core
from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.kernels.ladder import usable_rungs
from firstlight.plan import Job, Sampling, pack_tokens
from firstlight.thinking import Thinking
from tests.support.checkpoints import random_tokens


def engine_config(model, num_token_ids=None, **options):
    checked = EngineOptions(model=str(model), **{"dtype": "float32"} | options)
    return Model(checked).engine_config(num_token_ids and Vocabulary(num_token_ids), ())


def grammar_config(model, **options):
    """For a model with the tokenizer of `write_tokenizer`."""
    vocabulary = Vocabulary(300, (2,), tokenizer_file=str(model / "tokenizer.json"))
    return structs.replace(engine_config(model, **options), vocabulary=vocabulary)


def new_core(model, kernels=None, **options):
    kernels = kernels or NativeKernels(load_library(), usable_rungs()[0], 2)
    return Core(engine_config(model, **options), kernels)


def job(prompt, job_id=0, *, output=(), cache_salt=None, priority=0, boundaries=(), media=(), adapter=None, **sampling):
    """Each of the media has its `start` set."""
    defaults = {"seed": 0, "max_tokens": 1, "temperature": 0.0}
    settings = Sampling(**defaults | sampling)
    return Job(
        job_id,
        pack_tokens(prompt),
        settings,
        list(output),
        priority,
        cache_salt,
        tuple(boundaries),
        tuple(media),
        adapter=adapter,
    )


@dataclass
class Result:
    token_ids: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    error: str | None = None
    num_cached_tokens: int = field(default=0, compare=False)


def run(core, *jobs):
    results = defaultdict(Result)
    for each in jobs:
        core.add(each)
    while core.has_work:
        for update in core.step():
            result = results[update.job_id]
            result.token_ids += update.token_ids
            result.scores += update.scores or []
            result.prompt_scores += update.prompt_scores or []
            result.error, result.num_cached_tokens = update.error, update.num_cached_tokens
    return [results[each.id] for each in jobs]


def as_table(positions, vocab_size):
    """Scores that cover the whole vocabulary, as [positions, vocabulary]."""
    table = torch.full((len(positions), vocab_size), torch.nan)
    for row, scores in zip(table, positions, strict=True):
        row[[score.token_id for score in scores]] = torch.tensor([score.logprob for score in scores])
    return table


def random_jobs(count, first_id=1, **sampling):
    """Of mixed lengths, sampled with penalties, and scored."""
    settings = {"max_tokens": 24, "temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.3, "logprobs": 3} | sampling
    return [
        job(random_tokens(3 + 41 * i % 200, seed=i), i, seed=i, **settings) for i in range(first_id, first_id + count)
    ]


def varied_jobs(max_tokens):
    """Each depends on its latest token in a way of its own. They end at different steps, and the last with an error."""
    letters, ends = list(range(260, 266)), {"stop_token_ids": frozenset({2})}
    thinking = Thinking("<t>", "</t>", "open", budget=3)
    settings = [
        {"temperature": 0.0, "prompt_logprobs": 2, "logprob_token_ids": [7, 8]},
        {"repetition_penalty": 1.5, "top_k": 20, "logprobs": None},
        {"frequency_penalty": 1.0, "presence_penalty": 0.5, "allowed_token_ids": letters, "max_tokens": max_tokens - 1},
        {"allowed_token_ids": letters[:3], "bad_sequences": [[260, 260], [261, 262]], "logit_bias": {260: 3.0}},
        {"allowed_token_ids": letters[:2], "stop_token_ids": frozenset({260}), "min_tokens": 3, "top_p": 0.9},
        {"grammar": grammar_from("regex", "(ab|cd){2}"), **ends},
        {"grammar": grammar_from("regex", "[a-c]{2}"), "thinking": thinking, **ends},
        {"allowed_token_ids": [260], "bad_sequences": [[260, 260, 260]]},
    ]
    usual = {"max_tokens": max_tokens, "temperature": 1.0, "logprobs": 2}
    return [job(random_tokens(70 - 8 * i, seed=i), i, seed=i, **usual | each) for i, each in enumerate(settings)]
