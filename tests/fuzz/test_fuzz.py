from importlib import import_module

import pytest

from tests.fuzz.campaign import NAMES, fuzz


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_a_short_seeded_campaign_finds_nothing(name, tmp_path):
    runs = import_module(f"tests.fuzz.targets.{name}").RUNS
    outcome = fuzz(name, tmp_path, "-seed=1", f"-runs={runs}")
    assert not outcome.findings, "\n".join(outcome.findings)
    assert outcome.runs >= runs
    assert outcome.edges > 10  # or `COVERS` names nothing
