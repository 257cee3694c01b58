"""Runs the cases of thread_pool_test.cpp under each sanitizer."""

import re
from pathlib import Path

import pytest

from tests.sanitizers import tools

pytestmark = pytest.mark.full

SOURCE = Path(__file__).with_name("thread_pool_test.cpp")


@pytest.fixture(scope="module", params=[tools.ADDRESS, tools.THREAD], ids=lambda sanitizer: sanitizer.name)
def program(request, tmp_path_factory):
    return tools.build_program(request.param, SOURCE, tmp_path_factory.mktemp("thread_pool"))


@pytest.mark.parametrize("case", re.findall(r"^ +CASE\((\w+)\)", SOURCE.read_text(), re.MULTILINE))
def test_the_pool(program, case):
    tools.run([program, case])
