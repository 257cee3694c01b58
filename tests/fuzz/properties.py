"""What several targets hold their parsers to."""

import json
import math
import zlib
from contextlib import contextmanager
from random import Random

from msgspec import msgpack

from firstlight.config.engine_config import EngineConfig
from firstlight.config.host import Memory
from firstlight.config.parallel import Seat
from firstlight.exceptions import FirstlightError
from firstlight.frontend.model_info import ModelInfo

_SEAT = Seat(Memory(2**34, 2**34), 1)
NOT_JSON = object()
may_refuse = True  # not the seeds: from one that is refused, the fuzzer would see little of the parser


@contextmanager
def refusing(kind=FirstlightError):
    """Only this kind of error may escape, and it must be three lines at most that are safe to print."""
    try:
        yield
    except kind as error:
        if not may_refuse:
            raise
        lines = str(error).split("\n")
        assert len(lines) <= 3, lines
        assert all(line.startswith(("note: ", "hint: ")) for line in lines[1:]), lines
        assert not any(each < " " or "\ud800" <= each <= "\udfff" for line in lines for each in line), ascii(lines)
        assert max(map(len, lines)) < 2000, [line[:200] for line in lines]


def understand(options):
    """All that the front does before the engine loads. What it settles must be sane, and must reach the engine."""
    info = ModelInfo(options)
    vocabulary = info.tokenizer and info.tokenizer.vocabulary
    config = info.model.engine_config(vocabulary, info.eos_token_ids, seats=[_SEAT] * options.split.num_ranks)
    assert 1 <= config.memory.max_model_len <= 2**30, config.memory.max_model_len
    for rope in config.spec.ropes:
        assert all(map(math.isfinite, (rope.theta, rope.factor, rope.scale, rope.latent_score_scale))), rope
    msgpack.decode(msgpack.encode(config), type=EngineConfig)


def cuts_of(whole, data):
    """`whole` item by item, and in a few pieces. The places follow from the input, so that a finding repeats."""
    places = sorted(Random(zlib.crc32(data)).choices(range(len(whole) + 1), k=4))
    yield [whole[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]
    if len(whole) <= 300:
        yield [whole[index : index + 1] for index in range(len(whole))]


def stretched(data, size=2**16):
    """One input in a hundred gets a few of its bytes repeated, which is what shows time that grows too fast."""
    random = Random(zlib.crc32(data))
    if not data or random.randrange(100):
        return data
    start = random.randrange(len(data))
    piece = data[start : start + random.randint(1, 8)]
    return data[:start] + piece * (size // len(piece)) + data[start:]


def strict_json(text):
    """The value, or `NOT_JSON`."""

    def refuse(constant):
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse, parse_int=float)
    except (ValueError, RecursionError):
        return NOT_JSON
