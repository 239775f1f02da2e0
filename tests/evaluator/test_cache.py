import pytest

from gridarena.evaluator.envs.minigrid.solver import compute_optimal_returns
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.suites import load_suite

DAMAGES = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "cut to four zeros": lambda content: bytes(4),
    "one bit flipped": lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:],
}


def compute_best_returns():
    return compute_optimal_returns(load_suite(Task("MiniGrid-Empty-5x5-v0"), range(3))).tolist()


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_suite_or_solution_is_rebuilt(tmp_path, monkeypatch, damage):
    compute_best_returns()  # Loads the kernels from the usual cache.
    monkeypatch.setenv("GRIDARENA_CACHE", str(tmp_path))
    compute_best_returns()
    contents = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert {path.parent.name for path in contents} == {"suites", "solutions"}
    for path, content in contents.items():
        path.write_bytes(damage(content))
    assert compute_best_returns() == [pytest.approx(1 - 0.9 * 5 / 100)] * 3
    assert all(len(path.read_bytes()) == len(content) for path, content in contents.items())
