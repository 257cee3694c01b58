"""The types that a GGUF tensor may have, by their numbers in the file."""

from typing import NamedTuple


class Format(NamedTuple):
    """A row is stored as blocks of `values` weights in `nbytes` each."""

    name: str
    values: int
    nbytes: int
    bits: int = 0  # of a code; 0 for plain floats
    group_size: int = 32  # the weights that share a scale
    offsets: bool = False  # a weight is scale * code + offset, and not scale * (code - middle)


FORMATS = {
    0: Format("F32", 1, 4),
    1: Format("F16", 1, 2),
    30: Format("BF16", 1, 2),
    8: Format("Q8_0", 32, 34, bits=8),
    2: Format("Q4_0", 32, 18, bits=4),
    3: Format("Q4_1", 32, 20, bits=4, offsets=True),
    6: Format("Q5_0", 32, 22, bits=5),
    7: Format("Q5_1", 32, 24, bits=5, offsets=True),
    12: Format("Q4_K", 256, 144, bits=4, offsets=True),
    13: Format("Q5_K", 256, 176, bits=5, offsets=True),
    14: Format("Q6_K", 256, 210, bits=6, group_size=16),
}
FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_UNSUPPORTED = {
    9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4",
    41: "Q1_0",
}  # fmt: skip


def name_of_type(number: int) -> str:
    return FORMATS[number].name if number in FORMATS else _UNSUPPORTED.get(number, f"type {number}")
