import shutil
import sys

from installing import ROOT, SitePackages

# One process runs every step, because imports would dominate separate ones.
SCRIPT = """
from pathlib import Path

import gridarena
from gridarena.cli import app

command = "train tabular --env Chase-v0 --out chase.safetensors --set steps=3e4 --set validations=1"
app(command.split(), standalone_mode=False)
learned = gridarena.evaluate("chase.safetensors", "Chase-v0", range(100))
assert learned.episodes == gridarena.evaluate("chase.safetensors", "Chase-v0", range(100)).episodes
baseline = gridarena.evaluate("random", "Chase-v0", range(100))
assert learned.mean_return > 0.6 > 0.3 > baseline.mean_return, (learned.mean_return, baseline.mean_return)
assert "failure" in {episode.outcome for episode in baseline.episodes}

from server_site import Site
from gridarena.server.settings import Settings

server = Site(Settings(data=Path("data")))
challenge = Path("chase/challenge.toml").read_text().replace('"chase"', '"course"')
server.save_challenge("public_seeds = 100\\nprivate_seeds = 10\\n" + challenge)
scored = server.add_user("student-1").score(Path("chase.safetensors").read_bytes())
assert scored["result"]["mean_return"] == learned.mean_return, scored
"""


def test_the_example_task_works_from_training_to_a_challenge_score(tmp_path):
    site = SitePackages(tmp_path)
    site.pip_install(shutil.copytree(ROOT / "examples" / "chase", tmp_path / "chase"))
    support = [str(directory) for directory in (ROOT / "tests" / "support").iterdir()]
    (tmp_path / "script.py").write_text(f"import sys\nsys.path += {support!r}\n{SCRIPT}")
    site.run(sys.executable, "script.py")
