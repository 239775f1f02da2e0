"""Packaging: a wheel, from a clone with symlinks or without."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from installing import ROOT

DIRECTORIES = ("agents", "evaluator", "migrations", "plugins", "server")
FILE_READER_SOURCE = """
class Agent:
    def act(self, observation):
        return len(open({path!r}).read())
"""


def list_source_files():
    """Every file of the product, by its path in the checkout."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "gridarena", *DIRECTORIES]
    names = subprocess.run(listed, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def copy_checkout(directory, symlinks):
    for name in [*list_source_files(), "pyproject.toml", "README.md", "LICENSE"]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, directory / name)
    for name in DIRECTORIES:
        link = directory / "gridarena" / name
        link.symlink_to(f"../{name}") if symlinks else link.write_text(f"../{name}")
    return directory


@pytest.fixture
def linkless_clone(python_site, tmp_path):
    root = copy_checkout(tmp_path / "clone", symlinks=False)
    python_site.environment["PYTHONPATH"] = str(root)  # So that the fork server runs the clone too.
    return root


@pytest.mark.parametrize("symlinks", [True, False], ids=["symlinks", "no symlinks"])
def test_wheel_contains_every_source_file(python_site, tmp_path, symlinks):
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    python_site.run(sys.executable, "-m", "pip", "wheel", *offline, copy_checkout(tmp_path / "clone", symlinks))
    with zipfile.ZipFile(next(tmp_path.glob("gridarena-*.whl"))) as wheel:
        archived = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert archived == {f"gridarena/{name.removeprefix('gridarena/')}" for name in list_source_files()}
    assert {"py", "html", "css", "safetensors", "template", "toml"} <= {name.rpartition(".")[2] for name in archived}


def test_clone_without_symlinks_imports_its_own_directories(python_site, linkless_clone):
    imports = "; ".join(f"import gridarena.{name}; print(gridarena.{name}.__file__)" for name in DIRECTORIES)
    paths = python_site.run(sys.executable, "-c", imports).stdout.split()
    assert paths == [str(linkless_clone / name / "__init__.py") for name in DIRECTORIES]


def test_clone_without_symlinks_hides_its_data_from_the_sandbox(python_site, linkless_clone, tmp_path):
    root = linkless_clone
    (root / "data").mkdir()
    (root / "data/gridarena.db").write_text("seeds")
    (tmp_path / "agent.py").write_text(FILE_READER_SOURCE.format(path=str(root / "data/gridarena.db")))
    rejected = python_site.run_gridarena("evaluate", "agent.py", "--env", "MiniGrid-Empty-5x5-v0", succeeds=False)
    assert "it raised PermissionError" in rejected.stderr
    assert "(agent.py, line 4)" in rejected.stderr


def test_a_script_beside_the_clone_imports_the_package(python_site, tmp_path):
    (tmp_path / "gridarena").symlink_to(ROOT)
    (tmp_path / "script.py").write_text("import gridarena; print(gridarena.Options.__module__, *gridarena.__path__)")
    output = python_site.run(sys.executable, "script.py").stdout
    assert output.strip() == f"gridarena.plugins.options {ROOT.resolve() / 'gridarena'}"


def test_make_says_how_to_get_python_when_it_finds_none(python_site, tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / "constraints.txt").touch()
    assert "uv python install 3.99" in python_site.run("make", "serve", succeeds=False).stderr
    assert not (tmp_path / ".venv").exists()
