"""Fills a model's layers from a checkpoint, a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from torch import nn

from firstlight import progress
from firstlight.config.checkpoint import FLOATS, StoredTensor
from firstlight.config.gguf.tensors import BlockMatrix
from firstlight.config.quantization.packed import WRONG_CONFIG, PackedMatrix
from firstlight.config.quantization.scheme import is_vocabulary
from firstlight.config.weights import Stored, Weights
from firstlight.exceptions import ModelError
from firstlight.layers.base import Elsewhere, Layer, Portion, Projections, Table, Weight
from firstlight.loader.files import Files
from firstlight.loader.gguf import FromBlocks
from firstlight.loader.sources import Noise, Plain, Random, RoundedToFp8, Source, ToBeRounded
from firstlight.loader.unpacking import Unpacked
from firstlight.log import quote

_DERIVED = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")


class _Transfer(NamedTuple):
    name: str
    pieces: Iterator[tuple[int, Any]]
    write: Callable[[int, Any], None]


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Every weight must be there in its shape, and nothing else may be. All that is checked before any is read.

    A rank reads its portions only, and leaves to other ranks the checking of what they alone hold.
    """
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, Layer))
    declared = [each for path, layer in layers for each in layer.weights(path)]
    wanted = [each for each in declared if not isinstance(each, Elsewhere)]
    elsewhere = {each.name for each in declared if isinstance(each, Elsewhere)}
    tensors, noise = weights.tensors and _without(elsewhere, weights.tensors), Noise()
    with closing(Files()) as files:

        def open_source(name: str, portion: Portion, may_be_rounded: bool) -> Source:
            scheme, held = (weights.made_scheme(name), weights.made_layout(name)) if may_be_rounded else (None, None)
            if tensors is None:
                return Random(noise, name, portion, held)
            if isinstance(stored := tensors[name], PackedMatrix):
                return Unpacked(files, stored, portion)
            if isinstance(stored, BlockMatrix):
                return FromBlocks(files, stored, portion)
            if scheme and scheme.kind == "fp8":
                return RoundedToFp8(files, stored, portion, scheme)
            return ToBeRounded(files, stored, portion, held) if held else Plain(files, stored, portion)

        if tensors is None:
            transfers = [each for each in _allocate(wanted, open_source) if not each.name.endswith("norm.weight")]
        else:
            _check(_shapes(wanted), tensors, files)
            transfers = sorted(_allocate(wanted, open_source), key=lambda each: _place(tensors[each.name]))
        for transfer in transfers:
            for first_row, piece in transfer.pieces:
                transfer.write(first_row, piece)


def _without(paths: set[str], tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Leaves out the tensors that are at, or under, any of the paths."""

    def is_left_out(name: str) -> bool:
        return name in paths or ("." in name and is_left_out(name.rpartition(".")[0]))

    return {name: stored for name, stored in tensors.items() if not is_left_out(name)} if paths else tensors


def _allocate(
    wanted: Iterable[Weight | Table | Projections], open_source: Callable[[str, Portion, bool], Source]
) -> Iterator[_Transfer]:
    for each in wanted:
        progress.tick()
        if isinstance(each, Weight):
            yield _Transfer(each.name, open_source(each.name, each.portion, False).values(), each.write)
        elif isinstance(each, Table):
            source = open_source(each.name, each.portion, is_vocabulary(each.name.removesuffix(".weight")))
            form = source.form if source.form and source.form.layout.integer else None
            yield _Transfer(each.name, source.pieces() if form else source.values(), each.allocate(form))
        else:
            sources = [open_source(name, portion, True) for name, portion in each.portions.items()]
            writers = each.allocate([source.form for source in sources])
            yield from map(_Transfer, each.portions, (source.pieces() for source in sources), writers)


def _place(stored: Stored) -> tuple[str, int]:
    main = stored if isinstance(stored, StoredTensor) else stored.codes
    return main.path, main.offset


def _shapes(wanted: Iterable[Weight | Table | Projections]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for each in wanted:
        own = each.portions if isinstance(each, Projections) else {each.name: each.portion}
        assert not any(name in shapes for name in own), f"two layers claim one of {list(own)}"
        shapes.update((name, portion.shape) for name, portion in own.items())
    return shapes


def _check(shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Stored], files: Files) -> None:
    if missing := [name for name in shapes if name not in tensors]:
        raise ModelError(
            f"the checkpoint lacks {len(missing)} of the model's {len(shapes)} tensors",
            note=f"missing: {quote(missing)}",
            hint=f"download it again, and {WRONG_CONFIG}",
            kind="corrupt-weights",
        )
    if extra := [name for name in tensors if name not in shapes and not _is_idle(name, tensors, files)]:
        raise ModelError(
            f"the model has no place for {len(extra)} of the checkpoint's {len(tensors)} tensors",
            note=f"unexpected: {quote(extra)}",
            hint=WRONG_CONFIG,
        )
    for name, shape in shapes.items():
        stored = tensors[name]
        if isinstance(stored, PackedMatrix) and len(shape) == 2:
            stored.check(*shape)
        elif isinstance(stored, StoredTensor) and stored.dtype not in FLOATS:
            raise ModelError(
                f"{name} is stored as {quote(stored.dtype)}, which no quantization setting accounts for",
                hint=WRONG_CONFIG,
            )
        elif stored.shape != shape:
            raise ModelError(f"{name} has the shape {stored.shape}, and config.json implies {shape}", hint=WRONG_CONFIG)


def _is_idle(name: str, tensors: Mapping[str, Stored], files: Files) -> bool:
    """Computed from the config anyway, or the bias of zeros that older AutoGPTQ gives every matrix it packs."""
    stored, (module, _, suffix) = tensors[name], name.rpartition(".")
    if suffix == "bias" and isinstance(tensors.get(f"{module}.weight"), PackedMatrix):
        return isinstance(stored, StoredTensor) and stored.dtype in FLOATS and not files.whole(stored).any()
    return name.endswith(_DERIVED)
