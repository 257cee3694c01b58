"""The commands that errors offer. test_wheel.py runs them."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from firstlight import extras

ROOT = Path(__file__).parents[2]


def test_the_commands_install_what_pyproject_calls_each_extra():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name: wanted for name, wanted in declared.items() if name not in ("dev", "full")} == extras.REQUIREMENTS


@pytest.mark.parametrize(
    ("has_pip", "has_uv", "start"),
    [
        (True, True, ["/my env/python", "-m", "pip", "install"]),
        (False, True, ["uv", "pip", "install", "--python", "/my env/python"]),
        (False, False, ["pip", "--python", "/my env/python", "install"]),
    ],
)
def test_a_command_names_the_running_environment_and_is_quoted_for_a_shell(monkeypatch, has_pip, has_uv, start):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(extras, "find_spec", lambda _: has_pip)
    monkeypatch.setattr(extras.shutil, "which", lambda _: has_uv)
    command = extras.pip_install("ray>=2")
    assert shlex.split(command) == [*start, "ray>=2"]
    assert command.endswith("'ray>=2'")


def test_nothing_tells_anyone_to_fetch_the_name_firstlight_from_an_index():
    by_name = re.compile(r"""(pip install( -\S+)* |dependencies = \[)['"]?firstlight(\[[\w,]+\])?(['"`=>]|$)""", re.M)
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.toml"), *ROOT.glob("src/**/*.py")]
    assert by_name.search("pip install -U 'firstlight[ray]'")
    assert not [path for path in files if by_name.search(path.read_text())]
