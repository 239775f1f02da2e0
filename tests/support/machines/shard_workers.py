"""Makes shard workers take part in a job, however short it is and however busy the machine."""

import time

from gridarena.evaluator import parallel


def force_shard_workers(monkeypatch, tmp_path, core_count, *, shard_count, niceness=0):
    """Block the caller's first shard until workers have finished `shard_count`. Return the indices that it then skips.

    At their real niceness, other tests would starve the workers.
    """
    monkeypatch.setenv("GRIDARENA_CORES", str(core_count))
    monkeypatch.setattr(parallel, "MIN_REMAINING_SECONDS", 0)
    monkeypatch.setattr(parallel, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(parallel, "_WORKER_NICENESS", niceness)
    monkeypatch.setattr(parallel, "get_cache_directory", lambda: tmp_path)
    check_shard, stolen_indices, deadline = parallel._WorkerPool.check_shard, [], time.monotonic() + 300

    def wait_and_check_shard(pool, index):
        while index == 0 and len(pool.results) < shard_count:
            assert time.monotonic() < deadline, "no worker has finished"
            time.sleep(0.01)
        if index in pool.results:
            stolen_indices.append(index)
        check_shard(pool, index)

    monkeypatch.setattr(parallel._WorkerPool, "check_shard", wait_and_check_shard)
    return stolen_indices
