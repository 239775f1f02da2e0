import shutil
from pathlib import Path

import grimp
import pytest

from gridarena.evaluator.kernels import jit

ROOT = Path(jit.__file__).parents[1]
KERNEL_FILES = sorted(
    str(path.relative_to(ROOT)) for path in ROOT.rglob("*.py") if "\n@compile_kernel\n" in path.read_text()
)
MINIGRID_KERNELS = "envs/minigrid/kernels.py"


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("gridarena", cache_dir=None)
    compiler = "gridarena.evaluator.kernels.jit"
    for imported in graph.find_modules_directly_imported_by(compiler):
        graph.remove_import(importer=compiler, imported=imported)
    return graph


def test_kernel_files_are_found():
    assert MINIGRID_KERNELS in KERNEL_FILES


@pytest.mark.parametrize("name", KERNEL_FILES)
def test_a_kernels_sources_are_all_that_its_file_imports(imports, name):
    def get_module_name(path):
        return ".".join(["gridarena.evaluator", *path.relative_to(ROOT).with_suffix("").parts])

    kernel_module = get_module_name(ROOT / name)
    assert set(map(get_module_name, jit.list_source_files(ROOT / name))) == {
        kernel_module,
        *imports.find_upstream_modules(kernel_module),
    }


def test_only_an_edit_to_a_source_changes_the_hash(tmp_path, monkeypatch):
    root = shutil.copytree(ROOT, tmp_path / "evaluator", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(jit, "_ROOT", root)
    monkeypatch.setattr(jit, "_COMPILER", root / "kernels" / "jit.py")
    hash_sources, sources = jit.hash_sources.__wrapped__, set()
    for path in root.rglob("*.py"):
        previous_hash = hash_sources(root / MINIGRID_KERNELS)
        path.write_text(path.read_text() + "EDITED = 1\n")
        if hash_sources(root / MINIGRID_KERNELS) != previous_hash:
            sources.add(path)
    assert sources == set(jit.list_source_files(root / MINIGRID_KERNELS))
    assert {"kernels.py", "rules.py", "cells.py", "layout.py", "outcomes.py", "jit.py"} < {p.name for p in sources}
    assert not {"env.py", "search.py", "suite.py", "collector.py"} & {path.name for path in sources}
