"""A `gridarena serve` process, and the command line configured for it."""

import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx2
from installing import GRIDARENA
from typer.testing import CliRunner

from gridarena.cli import app
from gridarena.plugins.errors import GridArenaError

LAZY_TORCH_DIRECTORY = Path(__file__).parent / "lazy_torch"


def wait_until(check, timeout=90):
    """Poll `check`, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(0.05)
    return value


def get_children(pid):
    """Map each child's pid to its command line."""
    children = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in list(Path(f"/proc/{pid}/task").iterdir()):
            with suppress(FileNotFoundError, ProcessLookupError):
                for child in (thread / "children").read_text().split():
                    children[int(child)] = Path(f"/proc/{child}/cmdline").read_text()
    return children


def get_descendants(pid):
    return [descendant for child in get_children(pid) for descendant in (child, *get_descendants(child))]


class Server:
    def __init__(self, directory, *, preload_torch=True, **settings):
        """Preloading torch is most of a worker's start-up time. Without it, the first torch upload starts it."""
        self.data, self.log = directory / "data", directory / "server.log"
        self.environment = os.environ | {"XDG_CONFIG_HOME": str(directory / "config"), "GRIDARENA_DATA": str(self.data)}
        self.environment |= {
            f"GRIDARENA_{name.upper()}": str(value) for name, value in settings.items() if value is not None
        }
        if not preload_torch:
            paths = [os.environ.get("PYTHONPATH"), str(LAZY_TORCH_DIRECTORY)]
            self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def __enter__(self):
        with self.log.open("w") as log:
            command = [GRIDARENA, "serve", "--bind", self.environment.get("GRIDARENA_BIND", "127.0.0.1:0")]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log, cwd=self.log.parent)
        try:
            self.address = wait_until(self._read_address, 180)
        except BaseException:
            self.stop()
            raise
        self.http = httpx2.Client(base_url=self.address, timeout=120, trust_env=False)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()

    def _read_address(self):
        assert self.process.poll() is None, self.log.read_text()
        match = re.search(r"running at (\S+)\n(?s:.*)wait=30", self.log.read_text())
        return match and match[1]

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def run(self, *arguments, check=True, **options):
        command = [GRIDARENA, *map(str, arguments)]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert (result.returncode == 0) == check, result.stdout + result.stderr
        return result

    def invoke(self, *arguments, check=True):
        """As `run`, but in this process. Returns standard output, or the error message if `check` is False."""
        result = CliRunner().invoke(app, list(map(str, arguments)), env=self.environment)
        if result.exception and not isinstance(result.exception, (GridArenaError, SystemExit)):
            raise result.exception
        assert (result.exit_code == 0) == check, f"{result.output}{result.exception}"
        return result.stdout if check else f"{result.stderr}{result.exception}"

    def add_user(self, name, *options):
        return json.loads(self.invoke("admin", "add-user", name, "--json", *options))["token"]

    def upload(self, token, content, slug="doorkey-6x6", wait=60, name="model.onnx"):
        return self.http.post(
            f"/api/v1/challenges/{slug}/submissions?wait={wait}",
            headers={"Authorization": f"Bearer {token}"},
            files={"checkpoint": (name, content)},
        )

    def wait_until_idle(self, organiser_token):
        """Wait until no run is queued or running."""
        while True:
            metrics = self.http.get("/metrics", headers={"Authorization": f"Bearer {organiser_token}"})
            counts = re.findall(r"^gridarena_runs\{.*\} (\S+)$", metrics.raise_for_status().text, re.MULTILINE)
            if not any(map(float, counts)):
                return
            time.sleep(0.25)

    def get_web_worker_pids(self):
        masters = [pid for pid, command in get_children(self.process.pid).items() if "gunicorn_app" in command]
        return [pid for master in masters for pid in get_children(master)]
