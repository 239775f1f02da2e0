"""The example course's hidden variant reaches neither a participant nor an agent that searches for it."""

import json
import os
import shutil
import sys

import pytest
from installing import ROOT, SitePackages

from gridarena.evaluator.sandbox import get_unconfined_reason

pytestmark = [
    pytest.mark.skipif(get_unconfined_reason(), reason="needs the sandbox"),
    pytest.mark.xdist_group("hidden variant"),
]
VARIANT_MARKERS = {"ChasePursuit", "speed=0.35", "max_steps=137"}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    site = SitePackages(tmp_path_factory.mktemp("exam"))
    for name in ("chase", "chase_exam"):
        site.add_plugin(package := f"gridarena_{name}", "")  # The package takes precedence over this empty module.
        shutil.copytree(ROOT / "examples" / name / package, site.packages / package)
    site.environment["PYTHONPATH"] += "".join(f"{os.pathsep}{path}" for path in (ROOT / "tests/support").iterdir())
    script = ROOT / "tests/support/servers/hidden_variant_probe.py"
    variant_source = site.packages / "gridarena_chase_exam/env.py"
    assert "ChasePursuit" in variant_source.read_text()
    challenge = ROOT / "examples/chase_exam/challenge.toml"
    return json.loads(site.run(sys.executable, script, challenge, variant_source).stdout)


def test_no_route_reveals_the_variants_before_they_are_published(report):
    assert [report[key] for key in ("open", "closed", "anonymous", "personal data")] == [[]] * 4


def test_the_crawl_finds_the_variants_after_publishing(report):
    assert set(report["published"]) >= VARIANT_MARKERS


def test_an_agent_finds_the_same_on_every_task(report):
    """The outputs are those of two public and three private runs. Only the first has uncalibrated options."""
    assert len(report["outputs"]) == 5
    assert len({output.splitlines()[0] for output in report["outputs"][1:]}) == 1
    assert "Setup(env='Chase-v0'" in report["outputs"][0]
    assert not any("Pursuit" in output or "exam" in output for output in report["outputs"])
