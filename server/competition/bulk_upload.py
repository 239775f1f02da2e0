"""`submit-folder`: submits a directory downloaded from an LMS, assigning each file to the member that it names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from gridarena.plugins.checkpoint import find_checkpoint_files, get_primary_suffix, is_report
from gridarena.server.competition import submissions, uploads
from gridarena.server.competition.uploads import Upload, open_upload, store_upload
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.teams import get_members_by_user_id
from gridarena.server.errors import ApiError
from gridarena.server.scoring import deadlines, standings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Member, Submission, utc_now
from gridarena.server.text import split_words

_IGNORED_SUFFIX = re.compile(r"\.(csv|jpg|png|txt|xlsx)", re.IGNORECASE)
_QUOTED_FILE_NAME = re.compile(rb"""["'/]([\w-][\w.-]{0,100}\.\w+)["']""")
_COPY_NUMBER = re.compile(r"\s*\(\d{1,2}\)")
"""The suffix that a browser adds to a repeated download."""
_ORPHAN_MESSAGE = (
    "It is a companion file that matches no single model of its owner. Put the two in their own directory."
)
_LONE_REPORT_MESSAGE = "It is a report, and its team has no checkpoint here. Put the team's checkpoint beside it."


@dataclass
class BulkEntry:
    """One checkpoint. Either `owner` or `error` is set."""

    files: dict[str, Path]
    """The paths by submitted file name, with the main file first."""
    owner: Member | None = None
    error: ApiError | None = None
    submission: Submission | None = None
    reports: list[Path] = field(default_factory=list)
    replaces_attachments: bool = False
    """Whether `reports` go to the existing `submission`. They never replace those that a team uploaded itself."""
    note: str = ""

    def __str__(self) -> str:
        if self.owner is None or self.error:
            return str(self.error)
        owner, submission = f"for {self.owner.display_name}, in the team {self.owner.team.name}", self.submission
        if submission is None:
            return f"would be submitted {owner}{self.note}"
        arrival, penalty = deadlines.format_local_time(submission.challenge, submission.created_at), submission.penalty
        lateness = {None: ", too late to count", 0.0: ""}.get(penalty, f", with a late penalty of {penalty}")
        return f"submission {submission.id} {owner}, arrived {arrival}{lateness}{self.note}"


def scan_directory(app_context: AppContext, db: Db, challenge: Challenge, directory: Path) -> list[BulkEntry]:
    """Return an entry for each checkpoint, without writing. A duplicate has `submission` set already."""
    owners, entries = OwnerIndex(db, challenge), []
    paths_by_owner: dict[Member, list[Path]] = defaultdict(list)
    reports_by_team: dict[int, list[Path]] = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        if path.is_file() and not _is_ignored(challenge, path.relative_to(directory)):
            try:
                owner = owners.get_owner(path.relative_to(directory))
            except ApiError as error:
                entries.append(BulkEntry({path.name: path}, error=error))
            else:
                (reports_by_team[owner.team_id] if is_report(path.name) else paths_by_owner[owner]).append(path)
    max_bytes = uploads.get_upload_limit(app_context, challenge)
    for owner, files in paths_by_owner.items():
        checkpoints, orphans = group_files(files)
        entries += [BulkEntry({path.name: path}, error=ApiError(_ORPHAN_MESSAGE)) for path in orphans]
        for checkpoint in checkpoints:
            entries.append(entry := BulkEntry(checkpoint, owner, reports=reports_by_team.get(owner.team_id, [])))
            try:
                with open_upload(checkpoint, max_bytes, attached_paths=entry.reports) as upload:
                    _match_entry(db, entry, owner, upload)
            except ApiError as error:
                entry.error = error
    attached = {path for entry in entries for path in entry.reports}
    unattached = (path for reports in reports_by_team.values() for path in reports if path not in attached)
    return entries + [BulkEntry({path.name: path}, error=ApiError(_LONE_REPORT_MESSAGE)) for path in unattached]


def _match_entry(db: Db, entry: BulkEntry, owner: Member, upload: Upload) -> None:
    """Find the entry's earlier submission, and decide whether its reports replace that one's attachments."""
    previous = submissions.find_duplicate(db, owner.team, replace(upload, attached_files=()), utc_now())
    entry.submission, is_required = previous, owner.team.challenge.spec.attachments == "required"
    if previous and submissions.has_new_attachments(upload, previous):
        entry.replaces_attachments = previous.handed_in or not previous.attachments
        entry.note = ", with new attachments" if entry.replaces_attachments else ", which keeps its team's attachments"
    elif is_required and not (entry.reports or (previous and previous.attachments)):
        entry.note = ", without the required attachment"


def correct_arrivals(db: Db, challenge: Challenge, entries: Sequence[BulkEntry], arrival: datetime, plan: Plan) -> None:
    """Set the time of entries that an earlier bulk upload submitted. A team's own upload keeps its time."""
    with db.begin_write():
        existing = dict.fromkeys(entry.submission for entry in entries if entry.submission)
        misdated = [submission for submission in existing if submission.handed_in and submission.created_at != arrival]
        for submission in misdated:
            old, new = (deadlines.format_local_time(challenge, time) for time in (submission.created_at, arrival))
            plan.changed.append(f"Submission {submission.id} of {submission.team.name} arrived on {new}, not {old}")
            db.log(challenge, plan.changed[-1], submission.subject_ids)
            submission.created_at = arrival
            submission.attached_at = submission.attached_at and arrival
        standings.update_penalties(db, challenge, {submission.team for submission in misdated})


def submit_entries(
    app_context: AppContext, db: Db, challenge: Challenge, entries: Sequence[BulkEntry], arrival: datetime | None
) -> None:
    """Submit the new entries, ignoring quotas. Without `arrival` they are on time, as the LMS tracks lateness."""
    arrival = arrival or min(filter(None, [utc_now(), challenge.spec.deadline]))
    max_bytes = uploads.get_upload_limit(app_context, challenge)
    valid = [(entry, entry.owner) for entry in entries if entry.owner and not entry.error]
    new = [(entry, owner) for entry, owner in valid if entry.replaces_attachments or not entry.submission]
    for entry, owner in new:
        try:
            with (
                open_upload(entry.files, max_bytes, attached_paths=entry.reports) as upload,
                store_upload(app_context, db, upload),
            ):
                entry.submission = submissions.find_duplicate(db, owner.team, upload, arrival)
                if entry.submission and submissions.has_new_attachments(upload, entry.submission):
                    submissions.update_attachments(app_context, db, entry.submission, upload, arrival)
                elif entry.submission is None:
                    entry.submission = submissions.create_submission(db, owner.team, owner.user, upload, arrival)
                    entry.submission.handed_in = True
        except ApiError as error:
            entry.error = error
    with db.begin_write():
        db.log(challenge, f"Submitted {len(new)} checkpoints from a folder")


def _is_ignored(challenge: Challenge, path: Path) -> bool:
    if _IGNORED_SUFFIX.fullmatch(path.suffix) or (is_report(path.name) and challenge.spec.attachments == "none"):
        return True
    return any(part.startswith((".", "__", "~$")) for part in path.parts)


def group_files(files: Sequence[Path]) -> tuple[list[dict[str, Path]], list[Path]]:
    """Return each checkpoint's paths by file name, and the companion files that belong to no checkpoint."""
    main_files = [path for path in files if not get_primary_suffix(path.name)]
    checkpoints = []
    for path in main_files:
        is_code = path.suffix.lower() == ".py"
        companions = _find_referenced_files(path, files) if is_code else _find_companion_files(path, main_files, files)
        checkpoints += [{path.name: path, name: companion} for name, companion in companions] or [{path.name: path}]
    grouped = {path for checkpoint in checkpoints for path in checkpoint.values()}
    return checkpoints, [path for path in files if path not in grouped]


def _find_companion_files(model: Path, main_files: Sequence[Path], files: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield (name, path). An LMS renames files, so a sole model is paired with a sole companion of its format."""
    suffix = model.suffix.lower()
    candidates = [path for path in files if get_primary_suffix(path.name) == suffix]
    found = [path for path in find_checkpoint_files(model).values() if path in candidates] if candidates else []
    for is_in_scope in (lambda path: path.parent == model.parent, lambda path: True):
        models = [path for path in main_files if path.suffix.lower() == suffix and is_in_scope(path)]
        if not found and len(nearby := list(filter(is_in_scope, candidates))) == len(models) == 1:
            found = nearby
    return ((path.name, path) for path in found)


def _find_referenced_files(source: Path, files: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Yield (name, path) for each file name quoted in `source`, allowing for a prefix that an LMS added.

    Such a file is also submitted alone, because `source` may be the training script that saved it.
    """
    for name in dict.fromkeys(map(bytes.decode, _QUOTED_FILE_NAME.findall(source.read_bytes()))):
        for path in files:
            is_referenced = re.search(rf"(^|[_ ]){re.escape(name)}$", path.name) and path.suffix.lower() != ".py"
            if is_referenced and path.parent == source.parent:
                yield name, path


class OwnerIndex:
    """Finds a file's owner from the user name, full name, student ID or team name in its path."""

    def __init__(self, db: Db, challenge: Challenge) -> None:
        self._by_spelling: dict[str, set[Member]] = defaultdict(set)
        for member in get_members_by_user_id(db, challenge).values():
            user, team, name = member.user, member.team.name, split_words(member.user.full_name)
            rotations = [" ".join(name[offset:] + name[:offset]) for offset in range(len(name))]
            spellings = (user.name, user.name.partition("@")[0], user.student_id, *rotations)
            for spelling in (*spellings, team, f"team {team}", f"group {team}"):
                self._by_spelling[_join_words(split_words(spelling))].add(member)

    def get_owner(self, path: Path) -> Member:
        named = [members for part in path.with_suffix("").parts for members in self._match_path_part(part)]
        if not named:
            raise ApiError("Its name matches nobody on the roster. Put the user name in it.")
        owners = set.intersection(*named)
        if len({owner.team_id for owner in owners}) != 1:
            names = ", ".join(sorted(owner.user.name for owner in set.union(*named)))
            raise ApiError(f"Its name matches more than one person: {names}. Rename it after one user.")
        return min(owners, key=lambda owner: owner.id)

    def _match_path_part(self, part: str) -> list[set[Member]]:
        """Return the members of each longest whole-word match, so student-1 does not match inside student-1-b."""
        words = split_words(_COPY_NUMBER.sub(" ", part))
        spans = {(start, end): _join_words(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
        matches = {
            span: self._by_spelling[spelling]
            for span, spelling in spans.items()
            if spelling in self._by_spelling and (span == (0, len(words)) or not _is_ambiguous(spelling))
        }
        return [
            members
            for (start, end), members in matches.items()
            if not any(other != (start, end) and other[0] <= start and end <= other[1] for other in matches)
        ]


def _join_words(parts: list[str]) -> str:
    """Join without separators, except between two numbers: student-1_2 is not student-12."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(parts))


def _is_ambiguous(spelling: str) -> bool:
    """Single letters and small numbers are common in file names, so they match only a whole path component."""
    return (len(spelling) == 1 and spelling.isascii()) or (spelling.isdigit() and len(spelling) < 4)
