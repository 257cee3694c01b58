"""Commands that install what is missing, into the environment that is running.

They name libraries and never firstlight itself: it is not on PyPI, where that name may be anyone's.
"""

import shlex
import shutil
import sys
from importlib.util import find_spec
from typing import Literal

Extra = Literal["media", "ray", "transformers", "triton"]

REQUIREMENTS: dict[Extra, list[str]] = {  # as in pyproject.toml
    "media": ["av>=18.1,<19", "pillow>=11"],
    "ray": ["ray>=2.50"],
    "transformers": ["transformers>=5.0"],
    "triton": ["triton>=3.6"],
}


def how_to_install(extra: Extra) -> str:
    return f"run `{pip_install(*REQUIREMENTS[extra])}`"


def pip_install(*arguments: str) -> str:
    """A bare `pip` may be another environment's, and those that uv makes have none of their own."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    if shutil.which("uv"):
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])
    return shlex.join(["pip", "--python", sys.executable, "install", *arguments])
