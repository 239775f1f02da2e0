"""The trusted side of the sandbox's RPC protocol. No response of the sandboxed process is trusted."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gridarena.evaluator.sandbox.launcher import PreforkedProcess
from gridarena.evaluator.sandbox.process import SandboxProcess, sanitize_output
from gridarena.evaluator.sandbox.protocol import (
    ACTIONS,
    FILE,
    MAX_MESSAGE_BYTES,
    MESSAGE,
    SCORES,
    BatchWriter,
    ProtocolError,
)
from gridarena.evaluator.sandbox.resources import Limits, is_pinning_allowed
from gridarena.evaluator.sandbox.runner import Runner
from gridarena.plugins.api import Batch, PolicyInfo, Setup
from gridarena.plugins.errors import (
    AgentError,
    CheckpointError,
    EntryPointNeeded,
    GpuRequiredError,
    OptionError,
    UnknownCheckpoint,
)
from gridarena.plugins.hooks import AgentSpec
from gridarena.plugins.loaders.code_fingerprint import CodeFingerprint
from gridarena.plugins.options import OPTION_NAMES, Options
from gridarena.plugins.registry import get_registry

_MAX_SCORES = 1024
_MAX_CONVENTIONS = 256
_MAX_ENTRY_POINTS = 20
_MAX_TEXT_LENGTH = 200
_PARSE_ERRORS = (ProtocolError, ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)
_REMOTE_ERRORS = {
    error_type.__name__: error_type
    for error_type in (CheckpointError, UnknownCheckpoint, OptionError, GpuRequiredError)
}
"""Any other error is raised as `AgentError`, so that an upload cannot blame the sandbox."""


class SandboxRunner(Runner):
    """Calls the `LocalRunner` in a sandboxed process.

    As a context manager it starts a request's timeout, and converts a missing or malformed response into an error.
    """

    def __init__(self, preforked: PreforkedProcess, files: Mapping[str, Path], limits: Limits) -> None:
        self._server, self._process = preforked.server, SandboxProcess(preforked, limits)
        self._channel, self._batch_writer = self._process.channel, BatchWriter(self._process.channel)
        self._directory, self._file_names, self._limits = self._process.directory, list(files), limits
        try:
            copies = {name: str(self._directory.copy_upload(path)) for name, path in files.items()}
            self._process.start()
            self._channel.spins = not is_pinning_allowed()
            self._request("open", files=copies, spins=self._channel.spins)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> None:
        self._process.reset_response_timeout()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, EOFError | ConnectionError):
            raise self._process.get_exit_error() from None
        if isinstance(error, _PARSE_ERRORS):
            raise AgentError("it sent a malformed response.", limit="protocol") from error

    def recognise(self) -> AgentSpec | None:
        with self:
            name = self._request("recognise")
            return get_registry().agents[name] if name else None

    def compute_code_fingerprint(self) -> CodeFingerprint:
        with self:
            digest, node_count, data_bytes = self._request("compute_code_fingerprint")
            return CodeFingerprint(_sanitize_text(digest), int(node_count), int(data_bytes))

    def load_policy(self, spec: AgentSpec, setup: Setup) -> PolicyInfo:
        if spec.preload_on_use:
            self._server.preload(spec.preload_on_use)
        with self:
            fields = vars(setup) | {"spaces": setup.spaces.to_json(), "options": setup.options.to_dict()}
            return _parse_policy_info(self._request("load", agent=spec.name, setup=fields), self._process.has_gpu)

    def use(self, convention: Options) -> None:
        self._request("use", convention=convention.to_dict())

    def act(self, batch: Batch) -> np.ndarray:
        row_count = len(batch)
        with self:
            self._batch_writer.send(batch)
            max_bytes = {ACTIONS: 8 * row_count, SCORES: 8 * row_count * _MAX_SCORES, MESSAGE: MAX_MESSAGE_BYTES}
            kind, payload = self._channel.receive(max_bytes)
            if kind == MESSAGE:
                self._parse_response(payload)
                raise ProtocolError
            if kind == ACTIONS:
                return np.frombuffer(payload, np.int64, row_count)
            return np.frombuffer(payload, np.float64).reshape(row_count, -1)

    def has_drawn_random_numbers(self) -> bool:
        return self._request("has_drawn_random_numbers") is True

    def has_carried_state(self) -> bool:
        return self._request("has_carried_state") is True

    def count_flops(self) -> int | None:
        with self:
            count = self._request("count_flops")
            return None if count is None else int(count)

    def has_used_gpu(self) -> bool:
        return self._process.has_gpu and self._request("has_used_gpu") is True

    def list_unused_files(self) -> list[str]:
        with self:
            unused_files = self._request("list_unused_files")
            return [name for name in self._file_names if name in unused_files]

    def get_cpu_seconds(self) -> float:
        return self._process.get_cpu_seconds()

    def get_output(self) -> str:
        return self._process.get_output()

    def close(self) -> None:
        self._process.close()

    def _request(self, method: str, **params: Any) -> Any:
        """While it loads, the process may send files to write: they are not limited as its scratch files are."""
        with self:
            self._channel.send_message(method=method, **params)
            while True:
                file_limit = {FILE: self._directory.bytes_left + MAX_MESSAGE_BYTES} if method == "load" else {}
                kind, payload = self._channel.receive({MESSAGE: MAX_MESSAGE_BYTES} | file_limit)
                if kind == MESSAGE:
                    result = self._parse_response(payload)
                    if method in ("load", "has_drawn_random_numbers"):  # The watchdog misses a short run.
                        self._process.check_written_bytes()
                    return result
                name, _, content = payload.partition(b"\n")
                path = self._directory.write_file(json.loads(name[:MAX_MESSAGE_BYTES]), content)
                self._channel.send_message(path=str(path))

    def _parse_response(self, payload: bytearray) -> Any:
        response = json.loads(payload)
        if "error" not in response:
            return response["result"]
        if response["limit"] in ("memory", "gpu_memory"):
            raise self._limits.create_error(response["limit"])
        if response["error"] == EntryPointNeeded.__name__:
            candidates = [Options.parse({"entry_point": text}) for text in response["entry_points"][:_MAX_ENTRY_POINTS]]
            entry_points = [str(options.entry_point) for options in candidates]
            raise EntryPointNeeded(sanitize_output(response["message"]), entry_points)
        raise _REMOTE_ERRORS.get(response["error"], AgentError)(sanitize_output(response["message"]))


def _parse_policy_info(fields: dict[str, Any], has_gpu: bool) -> PolicyInfo:
    if not 0 < len(fields["conventions"]) <= _MAX_CONVENTIONS:
        raise CheckpointError(f"A policy must offer between 1 and {_MAX_CONVENTIONS} conventions.")
    return PolicyInfo(
        deterministic=bool(fields["deterministic"]),
        memoryless=bool(fields["memoryless"]),
        reads_direction=bool(fields["reads_direction"]),
        reads_mission=bool(fields["reads_mission"]),
        reads_reward=bool(fields["reads_reward"]),
        reads_info=bool(fields["reads_info"]),
        max_episodes=max(1, int(fields["max_episodes"])) if fields["max_episodes"] else None,
        carries_state=bool(fields["carries_state"]),
        scores=str(fields["scores"]),
        device="cuda" if has_gpu and fields["device"] == "cuda" else "cpu",
        cpu_fallback_reason=_sanitize_text(fields["cpu_fallback_reason"]),
        conventions=list(map(Options.parse, fields["conventions"])),
        guesses=[name for name in OPTION_NAMES if name in fields["guesses"]],
        ignores=[name for name in OPTION_NAMES if name in fields["ignores"]],
        layers=list(map(_sanitize_text, fields["layers"])),
        unused_entries=list(map(_sanitize_text, fields["unused_entries"])),
        action_method=_sanitize_text(fields["action_method"]),
        execution_path=_sanitize_text(fields["execution_path"]),
    )


def _sanitize_text(text: object) -> str:
    return sanitize_output(" ".join(str(text)[:_MAX_TEXT_LENGTH].split()))
