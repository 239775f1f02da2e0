"""Validates and hashes an upload's files, parses its options, and puts the files in the store."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from sqlalchemy.exc import SQLAlchemyError

from gridarena.plugins.errors import OptionError
from gridarena.plugins.options import Options
from gridarena.plugins.registry import get_registry
from gridarena.server.competition.attachments import MAX_ATTACHMENTS, Attachment
from gridarena.server.competition.pruning import delete_unused_files
from gridarena.server.errors import ApiError, PayloadTooLarge, ServiceUnavailable
from gridarena.server.storage import tombstones
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.files import StoreUnavailableError, compute_digest
from gridarena.server.storage.models import Challenge

log = logging.getLogger(__name__)
MAX_UPLOAD_FILES = 2
_MAX_FILE_NAME_LENGTH = 255


@dataclass(frozen=True)
class UploadFile:
    name: str
    content: IO[bytes] | None
    """None if the file is in the store already."""
    digest: str
    size: int


@dataclass(frozen=True)
class Upload:
    files: Sequence[UploadFile]
    agent: str | None
    options: dict[str, Any]
    attached_files: Sequence[UploadFile] = ()

    @property
    def all_files(self) -> list[UploadFile]:
        return [*self.files, *self.attached_files]

    @property
    def attachments(self) -> list[Attachment]:
        return sorted(Attachment(file.name, file.digest, file.size) for file in self.attached_files)

    @property
    def fingerprint(self) -> str:
        identity = [sorted(file.digest for file in self.files), self.agent, sorted(self.options.items())]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def get_upload_limit(app_context: AppContext, challenge: Challenge) -> int:
    challenge_limit_mb = challenge.spec.quota.upload_mb
    return int(challenge_limit_mb * 1e6) if challenge_limit_mb else app_context.settings.max_upload_bytes


def make_size_error(limit: float) -> PayloadTooLarge:
    return PayloadTooLarge(
        f"The upload is too large: the limit is {limit / 1e6:g} MB. "
        "Save the network alone, without its optimiser state or replay buffer. Attachments count too."
    )


def make_storage_error(error: OSError) -> ServiceUnavailable:
    log.error("Cannot store an upload: %s", error)
    return ServiceUnavailable("The server cannot store files at present. No quota was used; tell an organiser.")


def read_upload(
    files: Sequence[tuple[str, IO[bytes]]],
    limit: float,
    agent: str | None = None,
    options: Mapping[str, Any] | None = None,
    attached_files: Sequence[tuple[str, IO[bytes]]] = (),
) -> Upload:
    """Validate and hash (name, content) pairs of at most `limit` bytes in total. Only the sandbox parses them."""
    if not files:
        raise ApiError("The upload has no file. Send the multipart field `checkpoint`: curl -F checkpoint=@model.onnx")
    if len(files) > MAX_UPLOAD_FILES:
        raise ApiError(f"The upload has {len(files)} files. Send one checkpoint, a model and its weights, or one zip.")
    all_files = read_files(files, attached_files, limit)
    try:
        reader = get_registry().get_agent(agent).name if agent else None
    except OptionError as error:
        raise ApiError(str(error)) from None
    return Upload(all_files[: len(files)], reader, validate_options(options), all_files[len(files) :])


def read_files(
    files: Sequence[tuple[str, IO[bytes]]], attached_files: Sequence[tuple[str, IO[bytes]]], limit: float
) -> list[UploadFile]:
    if len(attached_files) > MAX_ATTACHMENTS:
        raise ApiError(f"The upload has {len(attached_files)} attachments. Send at most {MAX_ATTACHMENTS}, or one zip.")
    upload_files: list[UploadFile] = []
    for raw_name, content in (*files, *attached_files):
        name = _sanitize_file_name(raw_name)
        while any(file.name == name for file in upload_files):
            name = f"2-{name}"
        size = content.seek(0, os.SEEK_END)
        if size == 0:
            raise ApiError(f"{name} is empty (0 bytes). Check that it was saved in full, and send it again.")
        if size + sum(file.size for file in upload_files) > limit:
            raise make_size_error(limit)
        upload_files.append(UploadFile(name, content, compute_digest(content), size))
    return upload_files


@contextmanager
def open_upload(
    paths: Mapping[str, Path], limit: float, agent: str | None = None, attached_paths: Sequence[Path] = ()
) -> Iterator[Upload]:
    """Open local files as an upload. `paths` is keyed by the name to submit."""
    with ExitStack() as stack:
        files = [(name, stack.enter_context(path.open("rb"))) for name, path in paths.items()]
        attached_files = [(path.name, stack.enter_context(path.open("rb"))) for path in attached_paths]
        yield read_upload(files, limit, agent, attached_files=attached_files)


def _sanitize_file_name(raw: str) -> str:
    """Change `raw` as little as possible, because the command that reproduces a score contains the name."""
    name = "".join(filter(str.isprintable, raw)).replace("\\", "/").rpartition("/")[2]
    if len(name) > _MAX_FILE_NAME_LENGTH:
        raise ApiError(f"A file name has {len(name)} characters, and the limit is {_MAX_FILE_NAME_LENGTH}. Rename it.")
    return name if name.strip(". ") else "checkpoint"


def parse_options(raw: Iterable[str]) -> dict[str, Any]:
    """Merge texts that are each a JSON object, or KEY=VALUE pairs separated by spaces or commas."""
    options: dict[str, Any] = {}
    for text in filter(None, map(str.strip, raw)):
        for name, value in _parse_option_pairs(text):
            if options.setdefault(name, value) != value:
                raise ApiError(f"`options` gives {name} twice, as {options[name]} and as {value}. Leave one out.")
    return options


def _parse_option_pairs(text: str) -> list[tuple[str, Any]]:
    if text.startswith("{"):
        try:
            return json.loads(text, object_pairs_hook=list)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"`options` is not valid JSON: {error}.") from None
    # Users paste the --option lines of an error message, with their comments.
    before, *pairs = re.split(r"(?:^|[\s,;&]+)(\w+)\s*=\s*", text.partition("#")[0].replace("--option", "").strip())
    if before:
        raise ApiError('Write `options` as KEY=VALUE pairs, such as "axes=cxy scale=255", or as a JSON object.')
    return list(zip(pairs[::2], pairs[1::2], strict=True))


def validate_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return Options.parse(options).to_dict()
    except OptionError as error:
        raise ApiError(str(error)) from None


@contextmanager
def store_upload(app_context: AppContext, db: Db, upload: Upload) -> Iterator[None]:
    """Put the files in the store and open a write transaction. If it fails, the unused files are deleted."""

    def put_missing() -> None:
        for file in upload.all_files:
            if file.content and not app_context.store.has(file.digest, file.size):
                app_context.store.put(file.digest, file.content)

    digests = [file.digest for file in upload.all_files]
    try:
        with tombstones.begin_write_after_put(db, digests, put_missing):
            yield
    except StoreUnavailableError as error:
        # A deletion would time out too, and its unfinished tombstone would then reject the user's next attempt.
        raise make_storage_error(error) from None
    except Exception as error:
        try:
            delete_unused_files(app_context, db, digests)
        except (OSError, SQLAlchemyError) as cleanup_error:
            log.warning("Cannot delete a failed upload's files; `gridarena admin prune` will: %s", cleanup_error)
        if isinstance(error, OSError):
            raise make_storage_error(error) from None
        raise
