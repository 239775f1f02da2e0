import os
import subprocess
import sys
from pathlib import Path

SAMPLING = """
import numpy as np
from gridarena.evaluator.kernels.row_table import RowTable
from gridarena.evaluator.kernels.rng import sample_actions
sample_actions(np.ones((1, 2)), np.zeros(1, np.int64), 1, np.zeros(1, np.int64))
RowTable(1).reserve(1)
"""
UNUSED_KERNELS = """
import sys
from gridarena.cli import app
app(["compile"], standalone_mode=False)
modules = [module for name, module in sys.modules.items() if name.startswith("gridarena.evaluator")]
jitted = {value for module in modules for value in vars(module).values() if hasattr(value, "py_func")}
kernels = [kernel for kernel in jitted if kernel.stats.cache_path]
print(len(kernels) > 5, sorted(kernel.__name__ for kernel in kernels if not kernel.signatures))
"""


def run_python(program, **variables):
    return subprocess.run(
        [sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True, check=True
    )


def test_only_the_first_run_logs_that_it_is_compiling(tmp_path):
    first, second = (run_python(SAMPLING, GRIDARENA_CACHE=str(tmp_path)) for _ in range(2))
    assert (first.stdout, first.stderr.count("Compiling")) == ("", 1)
    assert (second.stdout, second.stderr) == ("", "")


def test_a_damaged_kernel_is_compiled_again(tmp_path):
    run_python(SAMPLING, GRIDARENA_CACHE=str(tmp_path))
    first, *others = filter(Path.is_file, tmp_path.glob("kernels/**/*"))
    first.write_bytes(b"")
    for path in others:
        path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    rebuilding, cached = (run_python(SAMPLING, GRIDARENA_CACHE=str(tmp_path)) for _ in range(2))
    assert (bool(others), rebuilding.stderr.count("Compiling"), cached.stderr) == (True, 1, "")


def test_the_compile_command_leaves_no_kernel_out():
    assert run_python(UNUSED_KERNELS).stdout.splitlines()[-1] == "True []"
