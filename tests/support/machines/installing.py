"""Plugins that child processes see as installed, and the command line that finds them."""

import os
import re
import subprocess
import sys
from pathlib import Path

GRIDARENA = Path(sys.executable).with_name("gridarena")
ROOT = Path(__file__).parents[3]


class SitePackages:
    """A site-packages directory of a test's own."""

    def __init__(self, directory):
        self.directory, self.packages = directory, directory / "site-packages"
        self.packages.mkdir()
        self.environment = os.environ | {"PYTHONPATH": str(self.packages)}

    def add_plugin(self, name, source):
        (self.packages / f"{name}.py").write_text(source)
        record = self.packages / f"{name}-1.2.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
        (record / "entry_points.txt").write_text(f"[gridarena]\n{name} = {name}\n")

    def pip_install(self, project):
        offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
        self.run(sys.executable, "-m", "pip", "install", *offline, "--target", self.packages, project)

    def run(self, *command, succeeds=True):
        process = subprocess.run(
            list(map(str, command)), cwd=self.directory, env=self.environment, capture_output=True, text=True
        )
        assert (process.returncode == 0) == succeeds, process.stdout + process.stderr
        assert "Traceback" not in process.stderr
        return process

    def run_gridarena(self, *arguments, succeeds=True):
        return self.run(GRIDARENA, *arguments, succeeds=succeeds)


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
