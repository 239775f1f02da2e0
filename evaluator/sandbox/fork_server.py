"""The program that imports one runtime, and forks a process for each run, which confines itself and serves requests.

The fork server itself never sees an upload or a secret.
"""

import fcntl
import gc
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from py_landlock import get_abi_version

from gridarena.evaluator.devices import get_cuda_failure_reason, has_gpu, load_common_kernels
from gridarena.evaluator.sandbox.confinement import restrict_files, restrict_syscalls
from gridarena.evaluator.sandbox.filesystem import list_gpu_readable_paths, list_readable_paths
from gridarena.evaluator.sandbox.private_plugins import find_private_paths
from gridarena.evaluator.sandbox.protocol import ACTIONS, BATCH, FILE, SCORES, BatchReader, Channel
from gridarena.evaluator.sandbox.resources import set_parent_death_signal
from gridarena.evaluator.sandbox.runner import LocalRunner
from gridarena.plugins.api import Setup
from gridarena.plugins.checkpoint import Checkpoint
from gridarena.plugins.errors import EntryPointNeeded, GridArenaError
from gridarena.plugins.hooks import Runtime
from gridarena.plugins.options import Options
from gridarena.plugins.registry import exclude_packages, get_registry, log
from gridarena.plugins.spaces import Spaces

_MAX_ERROR_LENGTH = 4000
_FLOP_COUNTER = "gridarena.plugins.loaders.torch.flops"


def main(kind: str, control: socket.socket, directory: Path) -> None:
    try:
        gc.disable()
        log.disabled = True  # The client has already logged any broken plugin.
        private_paths = find_private_paths()
        exclude_packages(private_paths)
        _preload(kind)
        _serve_forks(_Profile(kind, list_readable_paths(), private_paths), control)
    except ConnectionError:
        pass  # The client has exited.
    finally:
        shutil.rmtree(directory, ignore_errors=True)


class _Profile(NamedTuple):
    """What all processes of one fork server have in common."""

    kind: str
    readable_paths: list[Path]
    private_paths: dict[str, list[Path]]


def _preload(kind: str) -> None:
    get_abi_version()  # The binding runs a subprocess to find libc, which should happen only once.
    if kind != "numpy":
        # An agent that calls torch.load without map_location then also runs where there is no GPU.
        import_module("torch").serialization.register_package(0, lambda storage: None, _keep_storage_on_cpu)
    _import_modules(_list_preloaded_modules(kind))
    _warm_up_readers(kind)
    gc.freeze()


def _keep_storage_on_cpu(storage: Any, location: str) -> Any:
    is_available = location.startswith("cuda") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    return storage if location.startswith(("cuda", "mps")) and not is_available else None


def _list_preloaded_modules(kind: str) -> list[str]:
    specs = get_registry().agents.values()
    if kind == "gpu":
        return [module for spec in specs for module in (*spec.preload, *spec.preload_on_use, *spec.preload_on_gpu)]
    modules = [module for spec in specs if spec.runtime == kind for module in spec.preload]
    return [*modules, _FLOP_COUNTER] if kind == "torch" and has_gpu() else modules


def _import_modules(modules: Sequence[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except Exception:
            traceback.print_exc()
    gc.freeze()  # A collection in a forked process would copy every page that holds an object.


def _warm_up_readers(kind: str) -> None:
    """In the fork server this initializes libraries. In a forked process it faults in the pages that a job needs."""
    for module in sorted(set(_list_preloaded_modules(kind))):
        try:
            if warm_up := getattr(sys.modules.get(module), "warm_up", None):
                warm_up()
        except Exception:
            traceback.print_exc()


def _serve_forks(profile: _Profile, control: socket.socket) -> None:
    gc.enable()
    while True:
        packet, descriptors, _, _ = socket.recv_fds(control, 4096, 4)
        if not packet:
            return
        request = json.loads(packet)
        if "kill" in request:
            # A run is reaped only here, so its pid cannot have been reused yet.
            os.kill(request["kill"], signal.SIGKILL)
            _, status, usage = os.wait4(request["kill"], 0)
            if request["report"]:
                control.send(json.dumps([os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime]).encode())
        elif "import" in request:
            _import_modules(request["import"])
        elif os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            control.close()
            _run_child(profile, descriptors, Path(request["directory"]), request["packages"])


def _run_child(profile: _Profile, descriptors: list[int], directory: Path, packages: list[str]) -> NoReturn:
    try:
        # Duplicated first, since they may have arrived with the numbers that they are about to replace.
        incoming, outgoing, output, shared = (fcntl.fcntl(descriptor, fcntl.F_DUPFD, 6) for descriptor in descriptors)
        for number, descriptor in enumerate([output, output, outgoing, incoming, shared], start=1):
            os.dup2(descriptor, number)
        # A Python that was built without close_range closes each number in turn, so the range must be short.
        os.closerange(6, max(int(path.name) for path in Path("/proc/self/fd").iterdir()) + 1)
        _run_confined(profile, Channel(incoming=4, outgoing=3, shared_memory=5), directory, packages)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _run_confined(profile: _Profile, channel: Channel, directory: Path, packages: list[str]) -> None:
    """Confine this process, and only then accept an upload."""
    set_parent_death_signal(signal.SIGKILL)
    channel.send_message(pid=os.getpid())
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.chdir(directory)
    # torch and Matplotlib fail if they find no user name or no directory for their caches.
    tempfile.tempdir, sys.dont_write_bytecode = str(directory), True
    os.environ.update(HOME=str(directory), TMPDIR=str(directory), USER="gridarena", MPLBACKEND="agg")
    if not (gpu := profile.kind == "gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So that torch.cuda.is_available() is False.
    private_paths = dict(profile.private_paths)
    readable = [path for package in packages for path in private_paths.pop(package, ()) if path.exists()]
    readable += profile.readable_paths + (list_gpu_readable_paths(profile.readable_paths) if gpu else [])
    restrict_files(readable, gpu=gpu, writable=directory, excluded=set(chain(*private_paths.values())))
    # CUDA's initialization needs system calls that an upload must not have.
    if gpu and (reason := get_cuda_failure_reason()):
        print(reason)
        return
    restrict_syscalls(gpu=gpu)
    exclude_packages(private_paths)
    _warm_up_readers(profile.kind)
    if gpu:
        load_common_kernels()
    channel.send_message(gpu=gpu)
    _RpcServer("numpy" if profile.kind == "numpy" else "torch", channel).serve()


class _RpcServer:
    """Serves the requests of a `SandboxRunner`."""

    def __init__(self, runtime: Runtime, channel: Channel) -> None:
        self._runtime, self._channel, self._runner = runtime, channel, LocalRunner()

    def serve(self) -> None:
        batch_reader = BatchReader()
        while True:
            kind, payload = self._channel.receive()
            try:
                if kind == BATCH:
                    output = self._runner.act(batch_reader.read(payload))
                    self._channel.send_arrays(ACTIONS if output.ndim == 1 else SCORES, output.nbytes, [output])
                else:
                    self._channel.send_message(result=self._handle_request(json.loads(payload)))
            except GridArenaError as error:
                message, limit = str(error.args[0])[:_MAX_ERROR_LENGTH], getattr(error, "limit", None)
                response: dict[str, Any] = {"error": type(error).__name__, "message": message, "limit": limit}
                if isinstance(error, EntryPointNeeded):
                    response.update(message=error.cause[:_MAX_ERROR_LENGTH], entry_points=error.entry_points)
                self._channel.send_message(**response)

    def _handle_request(self, request: dict[str, Any]) -> Any:
        match request["method"]:
            case "open":
                self._channel.spins = request["spins"]
                paths = {name: Path(path) for name, path in request["files"].items()}
                self._runner.open(self._runtime, Checkpoint(paths, self._write_file, is_confined=True))
            case "recognise":
                return (spec := self._runner.recognise()) and spec.name
            case "compute_code_fingerprint":
                return self._runner.compute_code_fingerprint()
            case "load":
                setup = request["setup"]
                setup.update(spaces=Spaces.from_json(setup["spaces"]), options=Options.parse(setup["options"]))
                info = self._runner.load_policy(get_registry().get_agent(request["agent"]), Setup(**setup))
                return vars(info) | {"conventions": [convention.to_dict() for convention in info.conventions]}
            case "use":
                self._runner.use(Options.parse(request["convention"]))
            case (
                "count_flops"
                | "has_carried_state"
                | "has_drawn_random_numbers"
                | "has_used_gpu"
                | "list_unused_files" as method
            ):
                return getattr(self._runner, method)()
        return None

    def _write_file(self, name: str, content: bytes) -> Path:
        self._channel.send(FILE, json.dumps(name).encode() + b"\n" + content)
        return Path(json.loads(self._channel.receive()[1])["path"])


if __name__ == "__main__":
    main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])), Path(sys.argv[3]))
    os._exit(0)
