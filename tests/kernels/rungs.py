"""The C++ rungs to test, as the library lists them.

A rung that is named nowhere here gets every test, at its strictest. The names are exceptions to that.
"""

import shutil
import subprocess
import sysconfig
from pathlib import Path

from firstlight.kernels.cpu.library import load_library

_FOLDER = Path(__file__).parent
CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"

HERE = [rung for rung in load_library().rungs if load_library().runs_here(rung)]
# The rungs that this CPU lacks run over a software stand-in for their few intrinsics.
STAND_INS = [rung for rung in load_library().rungs if rung not in HERE and "avx2" in HERE]
STAND_IN_OPTION = f"-DFIRSTLIGHT_AVX512_STAND_IN={_FOLDER}/avx512_stand_in.h"

# But for its integer products, each is the very code of another rung. Even those have that rung's bits.
SAME_BITS_AS = {"avx512vnni": "avx512", "avxvnni": "avx2", "neondot": "neon"}
ROUNDS_INPUTS_TO_BFLOAT16 = {"avx512bf16"}
HAS_TWO_DECODERS = {"avx2"}


def build_library(folder, *options):
    source = _FOLDER.parents[1] / "csrc"
    subprocess.run([CMAKE, "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options], check=True)
    subprocess.run([CMAKE, "--build", folder, "--parallel", "2"], check=True)
    return folder / "libfirstlight_kernels.so"
