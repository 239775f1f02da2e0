"""Imports a parsed roster in one transaction."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from sqlalchemy import exists, select

from gridarena.server.accounts import auth
from gridarena.server.accounts.details import UserDetails, get_user_details, normalize_student_id
from gridarena.server.courses import courses, enrolment, team_assignment
from gridarena.server.courses.account_edits import set_details
from gridarena.server.courses.courses import Scope
from gridarena.server.courses.permissions import Access, Permissions
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.rosters.matching import Matches, match_entries, resolve_details
from gridarena.server.courses.rosters.parsing import Roster, RosterEntry
from gridarena.server.errors import ApiError, Forbidden
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Course, Submission, User
from gridarena.server.text import normalize_name, split_words

_MAX_SUGGESTIONS = 20
"""With more missing or new users than this, the file is another class and not a correction."""


@dataclass(frozen=True)
class ImportOptions:
    """The organiser's responses to the warnings of a preview."""

    user_names_by_line: Mapping[int, str] = field(default_factory=dict)
    """Manual matches: the user name of the account, by line number."""
    trust_names: bool = False
    """Match self-registered accounts by user name alone."""
    override: bool = False
    """Undo the moves and removals made since the last import."""
    remove_missing: bool = False
    is_complete: bool = True
    """Whether to report enrolled users who are not listed. False when one user is added manually."""


@dataclass
class ImportResult:
    user_count: int
    invitations: list[tuple[User, str]]
    """Each participant who cannot sign in yet, with the secret of a link that sets their password."""
    suggested_names: dict[RosterEntry, list[str]]
    """For each entry with an uncertain match, the names of the other candidate users."""
    matched_names: dict[RosterEntry, str]
    """The user name, before the import, of each entry's account."""
    users: dict[RosterEntry, User]
    """The account of each entry, new or not."""


def import_roster(
    db: Db, scope: Scope, roster: Roster, options: ImportOptions, organiser: User | None, plan: Plan
) -> ImportResult:
    """Match the entries to accounts, create or update the accounts, enrol them and assign their teams.

    Raises:
        ApiError: An entry conflicts with another account, or `options` has an invalid manual match.
        Forbidden: A manual match names an account that `organiser` (None for the CLI) does not manage.
    """
    entries = roster.entries
    plan.notes += roster.diagnostics.notes
    plan.warnings += roster.diagnostics.warnings
    with db.begin_write():
        users = list(db.scalars(select(User).order_by(User.key)))
        enrolled, removed = set(db.scalars(enrolment.select_enrolled_ids(scope))), enrolment.get_removed_ids(db, scope)
        permissions = Permissions(db, organiser)
        locked = {user.id for user in users if user.is_organiser or permissions.get_access(user) < Access.MANAGE}
        known = enrolled | removed
        eligible = [user for user in users if not roster.is_from_lms or (user.id in known and not user.is_organiser)]
        matches = match_entries(
            entries, eligible, known, options.user_names_by_line, options.trust_names, permissions, plan
        )
        for entry, user in matches.users.items():
            if entry.line in options.user_names_by_line and user.id in locked - enrolled:
                raise Forbidden(f"Line {entry.line} cannot be matched to {user.name}, whose account you do not manage.")
        matches.duplicates = _select_unused(db, matches.duplicates, locked)
        matched = {*matches.users.values(), *matches.duplicates}
        missing = [user for user in users if user.id in enrolled and user not in matched and not user.is_organiser]
        missing = [user for user in missing if options.is_complete and permissions.can_read_details(user)]
        suggested_names = _report_missing(entries, matches, missing, enrolled, plan)
        matched_names = {entry: user.name for entry, user in matches.users.items()}

        details, displaced = resolve_details(entries, matches, users, locked, permissions, plan)
        set_details(db, displaced | {user: details[entry] for entry, user in matches.users.items()}, plan)
        listed = _save_accounts(db, matches, details)
        users_by_entry = {entry: user for user, entry in listed.items()}
        for user in [user for user in listed if user.id in removed and not options.override]:
            del listed[user]
            plan.warnings.append(
                f"{user.name} was removed, and stays out. The file can override that (on the command line, --override)."
            )
        if leaving := [*matches.duplicates, *(missing if options.remove_missing else [])]:
            enrolment.remove_users(db, scope, leaving, plan)
        _enrol_entries(db, scope, listed, enrolled, options.override, plan)
        _warn_of_shared_ids(db, scope, listed, permissions, plan)
        db.log(scope, f"Imported a roster of {len(entries)}")
        invitations = [] if roster.is_from_lms else invite_users(db, [*listed], Permissions(db, organiser), plan)
        return ImportResult(len(listed), invitations, suggested_names, matched_names, users_by_entry)


def import_single_user(db: Db, scope: Scope, details: UserDetails, organiser: User, plan: Plan) -> ImportResult:
    """Import a roster of one entry. A user name without other details matches the account that has it."""
    if not (details.name or details.email or details.student_id):
        raise ApiError("Give their user name or their email.")
    options = ImportOptions(trust_names=not any(details[1:]), override=True, is_complete=False)
    return import_roster(db, scope, Roster([RosterEntry(1, details, None, "")], Plan()), options, organiser, plan)


def _report_missing(
    entries: list[RosterEntry], matches: Matches, missing: list[User], enrolled: Set[int], plan: Plan
) -> dict[RosterEntry, list[str]]:
    """Warn of `missing` users, unless the file lists only new ones. Return `ImportResult.suggested_names`."""
    plan.missing += [str(get_user_details(user)) for user in missing]
    new = [entry for entry in entries if entry not in matches.users]
    full_names = {frozenset(split_words(user.full_name)) for user in missing if user.full_name}
    has_enrolled = any(user.id in enrolled for user in matches.users.values())
    if missing and (
        has_enrolled or any(frozenset(split_words(entry.details.full_name)) in full_names for entry in new)
    ):
        duplicate_hint = " If a line that is added is one of them, say so (on the command line, --same LINE=NAME)."
        plan.warnings.append(
            f"The file leaves out {len(missing)} of those enrolled. They stay, unless you remove them "
            f"(on the command line, --remove-missing).{duplicate_hint if new else ''}"
        )
    candidates = [user.name for user in missing] if max(len(missing), len(new)) <= _MAX_SUGGESTIONS else []
    conflicts = {entry: [user.name] for entry, user in matches.name_conflicts.items()}
    suggestions = {entry: [*dict.fromkeys(names)] for entry in new if (names := conflicts.get(entry, []) + candidates)}
    # A listed student may have registered a second account with the join code.
    self_registered = [user.name for user in missing if user.self_registered]
    inactive = [entry for entry, user in matches.users.items() if user.id in enrolled and not user.can_sign_in]
    if self_registered and max(len(self_registered), len(inactive)) <= _MAX_SUGGESTIONS:
        suggestions |= dict.fromkeys(inactive, self_registered)
    return suggestions | {entry: [user.name] for entry, user in matches.alternatives.items()}


def _select_unused(db: Db, duplicates: Mapping[User, RosterEntry], locked: Set[int]) -> dict[User, RosterEntry]:
    """Return the `duplicates` that an import may replace: they cannot sign in, and have no submission."""
    return {
        user: entry
        for user, entry in duplicates.items()
        if user.id not in locked and not user.can_sign_in
        if not db.scalar(select(exists().where(Submission.user_id == user.id)))
    }


def _warn_of_shared_ids(
    db: Db, scope: Scope, listed: Mapping[User, RosterEntry], permissions: Permissions, plan: Plan
) -> None:
    """Warn of two accounts with one student ID, whose marks an LMS would give to one student."""
    entry_by_id = {normalize_student_id(user.student_id): entry for user, entry in listed.items() if user.student_id}
    for user in enrolment.list_enrolled_users(db, scope):
        entry = None if user in listed else entry_by_id.get(normalize_student_id(user.student_id))
        if entry and permissions.can_read_details(user):
            plan.warnings.append(
                f"{user.name} stays enrolled with the same student ID as line {entry.line}. "
                "Edit or remove one of them before you export marks."
            )


def _save_accounts(db: Db, matches: Matches, details: Mapping[RosterEntry, UserDetails]) -> dict[User, RosterEntry]:
    """Create an account for each unmatched entry, and return all entries by account."""
    for user in matches.users.values():
        user.self_registered = False
    listed = {matches.users.get(entry) or build_user(details[entry]): entry for entry in details}
    db.add_all(listed)
    db.flush()
    return listed


def build_user(details: UserDetails) -> User:
    name, email, student_id, full_name = details
    return User(name=name, key=normalize_name(name), email=email or None, student_id=student_id, full_name=full_name)


def _enrol_entries(
    db: Db, scope: Scope, listed: dict[User, RosterEntry], enrolled: Set[int], override: bool, plan: Plan
) -> None:
    newcomers = {user.id for user in listed} - enrolled
    for user, entry in listed.items():
        if user.id in newcomers:
            team_suffix = f", in {entry.team}" if entry.team else ""
            plan.added.append(f"Line {entry.line}: {get_user_details(user)}{team_suffix}")
    teams = {user: entry.team for user, entry in listed.items() if entry.team is not None}
    assignments = team_assignment.resolve_roster_teams(db, scope, teams, override, plan)
    enrolment.enrol_users(db, scope, listed, plan, assignments)
    team_assignment.record_roster_teams(db, scope, teams)
    if aliases := {user: entry.alias for user, entry in listed.items() if entry.alias}:
        for challenge in courses.list_roster_challenges(db, scope) if isinstance(scope, Course) else [scope]:
            team_assignment.set_aliases(db, challenge, aliases, newcomers, plan)


def invite_users(db: Db, users: Sequence[User], permissions: Permissions, plan: Plan) -> list[tuple[User, str]]:
    """Create a password link for each user who cannot sign in yet. Earlier links stay valid."""
    inactive_users = [user for user in users if not (user.can_sign_in or user.is_organiser)]
    for user in inactive_users:
        if permissions.get_access(user) is Access.DETAILS:
            plan.notes.append(f"{user.name} gets no link here, since they are on another organiser's roster")
    managed_users = [user for user in inactive_users if permissions.get_access(user) is Access.MANAGE]
    return auth.create_password_links(db, managed_users)
