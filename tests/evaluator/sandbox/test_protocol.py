import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.sandbox.protocol import BATCH, BatchReader, BatchWriter, Channel
from gridarena.evaluator.suites import load_suite
from gridarena.plugins.api import Batch
from gridarena.plugins.errors import AgentError


@pytest.mark.parametrize("env_id", ["MiniGrid-Empty-5x5-v0", "CartPole-v1", "Taxi-v4"])
def test_batches_arrive_whole_through_the_pipe_or_shared_memory(tmp_path, env_id):
    """The sizes lie below a pipe's capacity, within the shared memory, and beyond it."""
    rng, spaces, texts = np.random.default_rng(0), load_suite(Task(env_id), [0]).spaces, []
    (tmp_path / "shared").write_bytes(bytes(1 << 20))
    incoming, outgoing = os.pipe()
    with (tmp_path / "shared").open("r+b") as shared, ThreadPoolExecutor(1) as sender:
        channel = Channel(incoming, outgoing, shared.fileno())
        writer, reader = BatchWriter(channel), BatchReader()
        for row_count in rng.choice([1, 2, 5000, 6000, 100_000], 20):
            texts += ["é" * rng.integers(9)] * rng.integers(2)
            parts = [rng.integers(3, size=(*part.shape[::-1], row_count)).astype(part.dtype).T for part in spaces.parts]
            episodes, needs_scores = rng.integers(1 << 60, size=row_count), bool(rng.integers(2))
            sent = sender.submit(writer.send, Batch(spaces, parts, texts, episodes, episodes % 2 == 0, needs_scores))
            kind, frame = channel.receive()
            sent.result()
            actual = reader.read(frame)
            assert (kind, actual.texts, actual.needs_scores) == (BATCH, texts, needs_scores)
            arrays = [actual.episode, actual.first, *actual.parts]
            assert all(map(np.array_equal, arrays, [episodes, episodes % 2 == 0, *parts]))
            assert all(array.flags.aligned for array in arrays)
    os.close(incoming)
    os.close(outgoing)


def test_a_run_cannot_resize_the_shared_memory(run):
    with pytest.raises(AgentError, match="PermissionError"):
        run("os.ftruncate(5, 0)")
