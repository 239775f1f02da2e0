"""Confinement works differently for root and an ordinary user, so root repeats this directory's tests as `nobody`."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from shutil import copytree

import pytest

NOBODY = 65534


def run_as_nobody(command, **kwargs):
    return subprocess.run(command, user=NOBODY, group=NOBODY, extra_groups=[], capture_output=True, text=True, **kwargs)


def create_python_for_nobody(home):
    """Root's Python may be in root's home, or be linked from it. Any of the same version runs the same packages."""
    system = Path(f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}")
    interpreter = system if system.exists() else Path(sys.executable).resolve()
    (home / "bin").mkdir()
    (home / "bin/python").symlink_to(interpreter)
    (home / "bin/gridarena").write_text(f"#!{home}/bin/python\nfrom gridarena.cli import main\nmain()\n")
    (home / "bin/gridarena").chmod(0o755)
    (home / "lib").symlink_to(Path(sys.prefix, "lib"))
    (home / "pyvenv.cfg").write_text(f"home = {interpreter.parent}\ninclude-system-site-packages = false\n")
    return home / "bin/python"


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="the other tests already ran without root")
def test_the_sandbox_tests_pass_without_root(sandbox, run):
    run("pass")  # Compiles the kernels, for the copy of the cache.
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        python = create_python_for_nobody(home)
        copytree(Path(os.environ["GRIDARENA_CACHE"], "kernels"), home / "cache/kernels")
        for path in [home, home / "cache", *(home / "cache").rglob("*")]:
            os.chown(path, NOBODY, NOBODY)
        if run_as_nobody(["/bin/sh", "-c", '"$0" -c "import gridarena" && test -r "$1"', python, __file__]).returncode:
            pytest.skip("an ordinary user cannot read this checkout or its Python")
        environment = {"PATH": os.environ["PATH"], "HOME": name, "GRIDARENA_CACHE": str(home / "cache")}
        tests = [
            python,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            f"--basetemp={home}/tmp",
            Path(__file__).parent,
        ]
        process = run_as_nobody(tests, cwd=home, env=environment)
    assert process.returncode == 0, process.stdout[-5000:] + process.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", process.stdout)[1]) > 70
