"""Health checks of each component that a server depends on."""

import io
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from sqlalchemy import func, select

from gridarena.evaluator import devices
from gridarena.evaluator.envs.suite import Suite
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluation import Entry, evaluate_entry
from gridarena.evaluator.sandbox import Sandbox
from gridarena.evaluator.suites import build_suite
from gridarena.plugins.errors import GridArenaError
from gridarena.plugins.registry import get_registry
from gridarena.server.competition.pruning import select_used_digests
from gridarena.server.errors import ApiError
from gridarena.server.jobs import run_queue
from gridarena.server.logs import redact_secrets
from gridarena.server.ops.serving import check_confinement
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import SQLITE_FILE
from gridarena.server.storage.files import compute_digest
from gridarena.server.storage.models import Submission

_GPU_TEST_TASK = Task("MiniGrid-DoorKey-6x6-v0")


def run_checks(settings: Settings) -> Iterator[tuple[str, bool, str]]:
    """Yield (component, whether it is healthy, description) for each check."""
    get_app_context = cache(lambda: AppContext(settings))
    checks: dict[str, Callable[[], str]] = {
        "sandbox": lambda: _check_sandbox(settings),
        **_get_gpu_checks(),
        "plugins": _check_plugins,
    }
    if settings.database_url or (settings.data / SQLITE_FILE).exists():
        checks["database"] = lambda: _check_database(get_app_context())
        checks["store"] = lambda: _check_store(get_app_context())
    else:
        checks["database"] = lambda: f"none yet in {settings.data}; `gridarena serve` creates one"
    checks["broker"] = lambda: _check_broker(settings)
    for component, check in checks.items():
        try:
            yield component, True, check()
        except Exception as error:
            yield component, False, redact_secrets(" ".join(str(error).split()))


def _check_sandbox(settings: Settings) -> str:
    check_confinement(settings.model_copy(update={"trust_uploads": False, "workers": 1}))
    with Sandbox() as sandbox:
        evaluate_entry(Entry({}, "random"), build_suite(Task("MiniGrid-Empty-5x5-v0"), range(2)), sandbox)
    return "a test agent ran confined"


def _get_gpu_checks() -> dict[str, Callable[[], str]]:
    if not devices.has_gpu():
        return {"gpu": lambda: "none, so agents run on the CPU"}
    try:
        return {f"gpu {index}": partial(_check_gpu, gpu) for index, gpu in enumerate(devices.list_gpus())}
    except devices.DriverError as error:
        return {"gpu": partial(_fail_check, f"there is one, but it cannot be used: {error}")}


def _fail_check(reason: str) -> str:
    raise ApiError(reason)


def _check_gpu(gpu: devices.Gpu) -> str:
    suite = build_suite(_GPU_TEST_TASK, range(200))
    with Sandbox(gpu.id) as sandbox, tempfile.TemporaryDirectory() as directory:
        sandbox.warm_up("gpu")
        paths = {name: get_registry().get_agent(name).weights[_GPU_TEST_TASK.env] for name in ("dqn", "lstm")}
        try:
            for name, path in paths.items():
                _compare_devices(name, path, suite, sandbox)
            _compare_devices("an ONNX file", _write_onnx_file(Path(directory)), suite, sandbox)
        except (ApiError, GridArenaError) as error:
            raise ApiError(f"{gpu.name}: {error}") from error
    return f"{gpu.name}: dqn, lstm and an ONNX file ran confined, with the same actions as on the CPU"


def _write_onnx_file(directory: Path) -> Path:
    import torch

    from gridarena.evaluator.export.api import export

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(147, 64), torch.nn.Tanh(), torch.nn.Linear(64, 7))
    return export(network, directory / "network.onnx", env=_GPU_TEST_TASK.env, axes="xyc", scale=1, seeds=range(20))


def _compare_devices(name: str, path: Path, suite: Suite, sandbox: Sandbox) -> None:
    run = partial(evaluate_entry, Entry({path.name: path}), suite, sandbox, record_actions=True)
    if (on_gpu := run(device="cuda")).device != "cuda":
        raise ApiError(f"{name} did not run on it. {on_gpu.notes[-1]}")
    actual, expected = (result.episodes.actions or () for result in (on_gpu, run(device="cpu")))
    if mismatch_count := len(suite.seeds) - sum(map(np.array_equal, actual, expected)):
        raise ApiError(f"{name}: {mismatch_count} of {len(suite.seeds)} episodes differ from the CPU's")


def _check_plugins() -> str:
    if broken := [f"{plugin.name}: {plugin.error}" for plugin in get_registry().plugins if plugin.error]:
        raise ApiError("; ".join(broken))
    return ", ".join(plugin.name for plugin in get_registry().plugins)


def _check_database(app_context: AppContext) -> str:
    app_context.upgrade_database()
    with app_context.open_session() as db:
        count = db.scalar(select(func.count(Submission.id)))
        worker_count = len(run_queue.get_active_workers(db))
    return f"{app_context.engine.url}, with {count} submissions and {worker_count} active workers"


def _check_store(app_context: AppContext) -> str:
    content = io.BytesIO(secrets.token_bytes())
    digest = compute_digest(content)
    app_context.store.put(digest, content)
    with app_context.store.open(digest) as stored:
        is_intact = compute_digest(stored) == digest
    app_context.store.delete(digest)
    if not is_intact:
        raise ApiError("a test file was corrupt when it was read back")
    with app_context.open_session() as db:
        used = set(db.scalars(select_used_digests()))
    if missing := used - set(app_context.store.iter_digests()):
        raise ApiError(f"{len(missing)} uploaded files are missing, such as {min(missing)}")
    free_gb = shutil.disk_usage(app_context.scratch).free / 1e9
    return f"{len(used)} files; {free_gb:.1f} GB free in the data directory"


def _check_broker(settings: Settings) -> str:
    if settings.broker_url is None:
        return "none, so workers are notified on this machine"
    from gridarena.server.storage.redis_notifications import RedisNotifier

    RedisNotifier(settings.broker_url).redis.ping()
    return "Redis responds"
