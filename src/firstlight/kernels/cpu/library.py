"""The compiled library, and ctypes mirrors of the declarations in csrc/api.h."""

import ctypes
import functools
from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p
from importlib import resources
from typing import Any

from firstlight import progress

_FILE = "libfirstlight_kernels.so"


def _struct(name: str, **fields: Any) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_int, _ptr = c_int64, c_void_p
Rows = _struct("Rows", data=_ptr, stride=_int)
Matrix = _struct(
    "Matrix", data=_ptr, **_all(_int, "dtype outputs inputs gated codes group_size shift integer"), order=_ptr
)
KvCache = _struct(
    "KvCache",
    data=_ptr,
    **_all(_int, "dtype scaled block_stride block_size kv_heads head_dim latent_rank window"),
    **_all(_ptr, "positions table_starts block_table"),
)
StateCache = _struct("StateCache", data=Rows, positions=_ptr, slots=_ptr)
FullContext = _struct("FullContext", data=_ptr, **_all(_int, "dtype tokens heads head_dim"))
Norm = _struct("Norm", weight=_ptr, eps=c_double)
HeadTransform = _struct("HeadTransform", q_norm=Norm, k_norm=Norm, rotation=Rows, pairs=_int)

Pack = _struct("Pack", matrix=Matrix, values=_ptr, first_row=_int)
PackCodes = _struct("PackCodes", matrix=Matrix, codes=_ptr, scales=_ptr, zeros=_ptr, first_row=_int)
RoundWeights = _struct("RoundWeights", values=Rows, codes=_ptr, scales=_ptr, **_all(_int, "inputs group_size middle"))
Embed = _struct("Embed", matrix=Matrix, token_ids=_ptr, out=_ptr)
Linear = _struct("Linear", matrix=Matrix, x=Rows, bias=_ptr, out=Rows)
SiluMultiply = _struct("SiluMultiply", gate=Rows, up=Rows, out=Rows, width=_int)
RmsNorm = _struct("RmsNorm", x=Rows, residual=Rows, norm=Norm, out=Rows, width=_int)
Rotation = _struct("Rotation", positions=_ptr, frequencies=_ptr, out=_ptr, pairs=_int, scale=c_double)
Attend = _struct(
    "Attend", cache=KvCache, qkv=Rows, transform=HeadTransform, out=Rows, heads=_int, gated=_int, scale=c_double
)
LatentAttend = _struct(
    "LatentAttend",
    cache=KvCache,
    **_all(Rows, "q kv rotation"),
    norm=Norm,
    **_all(_ptr, "absorb expand"),
    out=Rows,
    heads=_int,
    scale=c_double,
)
GatedDelta = _struct(
    "GatedDelta",
    state=StateCache,
    **_all(Rows, "qkv z b a"),
    **_all(_ptr, "conv a_log dt_bias"),
    norm=Norm,
    out=Rows,
    **_all(_int, "key_heads value_heads key_dim value_dim conv_size"),
)
Lightning = _struct(
    "Lightning",
    state=StateCache,
    **_all(Rows, "qkv gate"),
    transform=HeadTransform,
    rates=_ptr,
    norm=Norm,
    out=Rows,
    **_all(_int, "heads head_dim norm_groups"),
)
Route = _struct(
    "Route",
    logits=Rows,
    **_all(_ptr, "bias ids weights"),
    **_all(_int, "experts top_k groups top_groups renormalize"),
    scale=c_double,
)
Experts = _struct(
    "Experts",
    x=Rows,
    **_all(_ptr, "ids weights experts"),
    **_all(Rows, "shared shared_gate out"),
    count=_int,
    top_k=_int,
)
Sample = _struct("Sample", logits=_ptr, draws=_ptr, token_ids=_ptr, vocab=_int)
Score = _struct("Score", logits=_ptr, token_ids=_ptr, log_totals=_ptr, ranks=_ptr, top_ids=_ptr, vocab=_int, top=_int)
RotationOnAxes = _struct("RotationOnAxes", rotation=Rotation, axes=_ptr, axis_stride=_int)
Rotate = _struct("Rotate", x=Rows, rotation=Rows, heads=_int, head_dim=_int, pairs=_int)
LayerNorm = _struct("LayerNorm", x=Rows, residual=Rows, norm=Norm, bias=_ptr, out=Rows, width=_int)
Gelu = _struct("Gelu", x=Rows, width=_int, exact=_int)
Depthwise = _struct("Depthwise", x=Rows, weight=_ptr, bias=_ptr, out=Rows, width=_int, size=_int)
WriteContext = _struct("WriteContext", context=FullContext, k=Rows, v=Rows, first=_int)
AttendFully = _struct("AttendFully", context=FullContext, q=Rows, out=Rows)
AttendWithinTexts = _struct("AttendWithinTexts", qkv=Rows, positions=_ptr, out=Rows, heads=_int, head_dim=_int)
PoolTexts = _struct("PoolTexts", x=Rows, positions=_ptr, width=_int, mode=_int)
LowRank = _struct("LowRank", down=Matrix, up=Matrix, scale=c_double, first_output=_int)
AddAdapters = _struct("AddAdapters", x=Rows, slots=_ptr, table=_ptr, parts=_int, out=Rows)
Call = _struct("Call", op=_int, args=_ptr)

_OPS = (
    Pack,
    PackCodes,
    Embed,
    Linear,
    SiluMultiply,
    RmsNorm,
    Rotation,
    Attend,
    LatentAttend,
    GatedDelta,
    Lightning,
    Route,
    Experts,
    Sample,
    Score,
    RotationOnAxes,
    Rotate,
    LayerNorm,
    Gelu,
    Depthwise,
    WriteContext,
    AttendFully,
    AddAdapters,
    AttendWithinTexts,
    PoolTexts,
    RoundWeights,
)


def as_calls(operations: list[Structure]) -> "ctypes.Array[Structure]":
    """The calls point at `operations`, which must outlive them."""
    calls = (Call(_OPS.index(type(args)), ctypes.addressof(args)) for args in operations)
    return (Call * len(operations))(*calls)


class Library:
    def __init__(self, path: str) -> None:
        self.c = ctypes.CDLL(path)
        for name, result, arguments in (
            ("fl_rung_name", c_char_p, [_int]),
            ("fl_rung_runs_here", _int, [_int]),
            ("fl_subnormals_are_fast", _int, []),
            ("fl_open", _ptr, [_int, _int, _int]),
            ("fl_close", None, [_ptr]),
            ("fl_run", _int, [_ptr, _ptr, _int, _int]),
            ("fl_progress", _int, []),
        ):
            function = getattr(self.c, name)
            function.restype, function.argtypes = result, arguments
        progress.include(self.c.fl_progress)
        self.rungs: list[str] = []  # fastest first
        while rung := self.c.fl_rung_name(len(self.rungs)):
            self.rungs.append(rung.decode())

    def runs_here(self, rung: str) -> bool:
        return bool(self.c.fl_rung_runs_here(self.rungs.index(rung)))


@functools.cache
def load_library() -> Library:
    """Raises OSError if the library was not built or cannot be loaded."""
    return Library(str(resources.files(__package__) / _FILE))
