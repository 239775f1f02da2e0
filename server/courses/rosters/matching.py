"""Matches each roster entry to the account with the most equal fields, and resolves the accounts' new details."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

from gridarena.server.accounts.details import UserDetails, get_user_details, normalize_student_id
from gridarena.server.courses.permissions import Access, Permissions
from gridarena.server.courses.plan import Plan
from gridarena.server.courses.rosters.parsing import RosterEntry
from gridarena.server.errors import ApiError
from gridarena.server.storage.models import Course, User
from gridarena.server.text import is_email, normalize_name, split_words


@dataclass
class Matches:
    users: dict[RosterEntry, User] = field(default_factory=dict)
    name_conflicts: dict[RosterEntry, User] = field(default_factory=dict)
    """For an unmatched entry, the account that has its user name or student ID."""
    alternatives: dict[RosterEntry, User] = field(default_factory=dict)
    """For a matched entry, another enrolled account with as many equal fields."""
    duplicates: dict[User, RosterEntry] = field(default_factory=dict)
    """The other accounts that have the email or student ID of a manually matched entry."""


class _Candidate(NamedTuple):
    """An account that shares a user name, an email or a student ID with an entry."""

    entry: RosterEntry
    user: User
    equal_fields: set[str]
    unequal_fields: set[str]
    """A field that either side leaves empty is in neither set."""
    is_id_swapped: bool
    """Only the student ID differs, and another entry has the account's ID."""


def match_entries(
    entries: list[RosterEntry],
    users: list[User],
    enrolled: Set[int],
    user_names_by_line: Mapping[int, str],
    trust_names: bool,
    permissions: Permissions,
    plan: Plan,
) -> Matches:
    """Apply the manual matches in `user_names_by_line`, then each `user_id`, then match greedily by `_get_priority`.

    An account that `permissions` hides is matched only by an entry that identifies it in full.
    """
    hidden = {user for user in users if permissions.get_access(user) < Access.DETAILS}
    visible = [user for user in users if user not in hidden]
    matches = Matches(_resolve_manual_matches(entries, visible, user_names_by_line))
    manually_matched = set(matches.users.values())
    for entry in entries:
        if entry.user_id and (user := permissions.db.get_one(User, entry.user_id)) not in manually_matched:
            matches.users.setdefault(entry, user)
    candidates = [
        candidate
        for candidate in _find_candidates(entries, users)
        if candidate.user not in hidden or _is_identity_proven(candidate, permissions)
    ]
    candidates.sort(key=lambda candidate: _get_priority(candidate, enrolled), reverse=True)
    claimed, accepted = set(matches.users.values()), {}
    for candidate in candidates:
        entry, user = candidate.entry, candidate.user
        if entry not in matches.users and user not in claimed and _is_match(candidate, enrolled, trust_names):
            matches.users[entry], accepted[entry] = user, candidate
            claimed.add(user)
    for entry, user, equal_fields, *_ in candidates:
        if user in hidden:
            continue
        if entry not in matches.users:
            if user not in claimed:
                matches.name_conflicts.setdefault(entry, user)
        elif entry not in accepted:
            if user not in claimed and user.id in enrolled and equal_fields & {"email", "student_id"}:
                matches.duplicates[user] = entry
        elif user is not matches.users[entry] and user.id in enrolled:
            has_other_id = "student_id" in equal_fields - accepted[entry].equal_fields
            if has_other_id and len(equal_fields) == len(accepted[entry].equal_fields):
                matches.alternatives.setdefault(entry, user)
    _add_warnings(matches, accepted, enrolled, permissions, plan)
    return matches


def _resolve_manual_matches(
    entries: list[RosterEntry], users: list[User], user_names_by_line: Mapping[int, str]
) -> dict[RosterEntry, User]:
    entry_by_line, user_by_key = {entry.line: entry for entry in entries}, {user.key: user for user in users}
    resolved = {}
    for line, name in user_names_by_line.items():
        user = user_by_key.pop(normalize_name(name), None)
        if user is None or line not in entry_by_line:
            raise ApiError(f"Line {line} of the roster cannot be {name}: check the line's number and the user name.")
        resolved[entry_by_line[line]] = user
    return resolved


def _find_candidates(entries: list[RosterEntry], users: list[User]) -> list[_Candidate]:
    users_by_login: dict[str | None, list[User]] = defaultdict(list)
    users_by_id: dict[str, list[User]] = defaultdict(list)
    for user in users:
        for login in filter(None, {user.key, user.email}):
            users_by_login[login].append(user)
        if user.student_id:
            users_by_id[normalize_student_id(user.student_id)].append(user)
    listed_ids = {normalize_student_id(entry.details.student_id) for entry in entries}
    candidates = []
    for entry in entries:
        name, email, student_id, _ = entry.details.normalize()
        for user in dict.fromkeys([*users_by_id[student_id], *users_by_login[email], *users_by_login[name]]):
            equal_fields, unequal_fields = _compare_details(entry.details, user)
            is_id_swapped = unequal_fields == {"student_id"} and normalize_student_id(user.student_id) in listed_ids
            candidates.append(_Candidate(entry, user, equal_fields, unequal_fields, is_id_swapped))
    return candidates


def _compare_details(listed: UserDetails, user: User) -> tuple[set[str], set[str]]:
    """Return the names of the fields that are equal, and of those that differ."""
    # An email address also serves as a user name, on either side.
    if not listed.email and is_email(listed.name) and normalize_name(listed.name) == user.email:
        listed = listed._replace(name="", email=normalize_name(listed.name))
    elif listed.email == user.key != user.email:
        listed = listed._replace(name=listed.email)
    fields = zip(UserDetails._fields, _get_match_keys(listed), _get_match_keys(get_user_details(user)), strict=True)
    is_equal = {name: listed_key == stored_key for name, listed_key, stored_key in fields if listed_key and stored_key}
    equal_fields = {name for name in is_equal if is_equal[name]}
    return equal_fields, is_equal.keys() - equal_fields


def _get_match_keys(details: UserDetails) -> UserDetails:
    """The words of the full name are sorted, because LMS exports order them differently."""
    return details.normalize()._replace(full_name=" ".join(sorted(split_words(details.full_name))))


def _is_identity_proven(candidate: _Candidate, permissions: Permissions) -> bool:
    """Return whether the entry may enrol an account that the organiser cannot read, which reveals its details."""
    user, equal_fields = candidate.user, candidate.equal_fields
    stored_fields = {name for name, value in get_user_details(user)._asdict().items() if value}
    if "email" in equal_fields:
        return "student_id" in equal_fields or stored_fields - {"name"} <= equal_fields
    if candidate.unequal_fields:
        return False
    is_on_no_roster = user.id not in permissions.rosters_by_user_id
    return equal_fields >= {"name", "student_id", "full_name"} or (is_on_no_roster and stored_fields <= equal_fields)


def _get_priority(candidate: _Candidate, enrolled: Set[int]) -> tuple[int, ...]:
    """Email breaks a tie first, because the account's password link was sent to it."""
    equal_fields = candidate.equal_fields
    return (
        candidate.user.id in enrolled or "email" in equal_fields,
        len(equal_fields),
        "email" in equal_fields,
        candidate.is_id_swapped,
        "student_id" in equal_fields,
    )


def _is_match(candidate: _Candidate, enrolled: Set[int], trust_names: bool) -> bool:
    _, user, equal_fields, unequal_fields, is_id_swapped = candidate
    if "email" in equal_fields or equal_fields >= {"student_id", "full_name"}:
        return True
    if "student_id" in equal_fields and user.id in enrolled:
        # A new term may reuse the student IDs of the previous one.
        return len(equal_fields) > 1 or "full_name" not in unequal_fields or len(unequal_fields) == 1
    if "name" not in equal_fields or (user.self_registered and not trust_names):
        return False
    if user.id not in enrolled:
        return not unequal_fields
    is_correction = len(unequal_fields) <= 1 and "student_id" not in unequal_fields
    return is_correction or is_id_swapped or "full_name" in equal_fields


def _add_warnings(
    matches: Matches,
    accepted: Mapping[RosterEntry, _Candidate],
    enrolled: Set[int],
    permissions: Permissions,
    plan: Plan,
) -> None:
    for entry, user, equal_fields, unequal_fields, _ in sorted(accepted.values(), key=lambda item: item.entry.line):
        if equal_fields == {"student_id"} and (len(unequal_fields) > 1 or "email" in unequal_fields):
            plan.warnings.append(
                f"Line {entry.line} has the student ID of {user.name}, and nothing else of theirs. "
                "It takes over that account and its grades."
            )
        elif unequal_fields >= {"email", "full_name"}:
            plan.warnings.append(
                f"Line {entry.line} has another email and another full name than {user.name}. "
                "It takes over that account and its grades."
            )
        if other := matches.alternatives.get(entry):
            plan.warnings.append(
                f"Line {entry.line} is taken to be {user.name} with a corrected student ID, which is now that of "
                f"{other.name}. If it is {other.name}, say so (on the command line, --same {entry.line}={other.name})."
            )
        if user.is_organiser:
            plan.warnings.append(f"Line {entry.line} is taken to be the {user.role} {user.name}.")
        elif equal_fields == {"name"} and user.id not in enrolled and _is_in_a_course(user, permissions):
            plan.warnings.append(
                f"Line {entry.line} is taken to be {get_user_details(user)} of another course, by the user name alone. "
                "If it is someone else, give the line another user name."
            )
    for entry, user in matches.name_conflicts.items():
        if user.self_registered:
            cause = "who chose that name with a join code"
            extra_remedy = ", or trust all such names (--trust-names)"
        else:
            cause, extra_remedy = f"whose details differ: {get_user_details(user)}", ""
        plan.warnings.append(
            f"Line {entry.line} is taken to be someone other than the user {user.name}, {cause}. If they are one "
            f"person, say so (on the command line, --same {entry.line}={user.name}){extra_remedy}."
        )


def _is_in_a_course(user: User, permissions: Permissions) -> bool:
    return any(isinstance(scope, Course) for scope in permissions.rosters_by_user_id.get(user.id, ()))


def resolve_details(
    entries: list[RosterEntry],
    matches: Matches,
    users: list[User],
    locked: Set[int],
    permissions: Permissions,
    plan: Plan,
) -> tuple[dict[RosterEntry, UserDetails], dict[User, UserDetails]]:
    """Return the new details by entry, and by displaced account, with unique user names and emails.

    The displaced accounts are `matches.duplicates`, and the self-registered ones that have a listed user name.
    """
    resolved = {entry: _merge_details(entry, matches.users.get(entry), locked, plan) for entry in entries}
    conflicting = [user for user in matches.name_conflicts.values() if user.self_registered and user.id not in locked]
    changing = {*matches.users.values(), *conflicting, *matches.duplicates}
    login_owners = {key: user.name for user in users if user not in changing for key in (user.key, user.email) if key}
    login_owners |= {user.email: user.name for user in conflicting if user.email}
    _reject_hidden_emails(resolved, [user for user in users if user not in changing], permissions)
    for entry, details in resolved.items():
        if details.email in login_owners:
            raise ApiError(
                f"Line {entry.line} of the roster has the email {details.email}, which belongs to the user "
                f"{login_owners[details.email]}. Correct the line, or edit that user first."
            )
        if details.email:
            login_owners[details.email] = details.name

    def is_name_unchanged(entry: RosterEntry) -> bool:
        return entry in matches.users and matches.users[entry].name == resolved[entry].name

    for entry in sorted(entries, key=is_name_unchanged, reverse=True):
        details, user = resolved[entry], matches.users.get(entry)
        numbered = (f"{details.name}-{number}" for number in count(2))
        names = chain(filter(None, [details.name, user.name if user else "", details.email]), numbered)
        name = next(name for name in names if (key := normalize_name(name)) == details.email or key not in login_owners)
        if name != details.name:
            messages = plan.notes if user and name == user.name else plan.warnings
            messages.append(f"Line {entry.line} has the user name {name}, since {details.name} is someone else's.")
        resolved[entry], login_owners[normalize_name(name)] = details._replace(name=name), name
    displaced = {user: _rename_displaced_user(user, login_owners) for user in dict.fromkeys(conflicting)}
    for user in matches.duplicates:
        displaced[user] = UserDetails(_rename_displaced_user(user, login_owners).name, "", "", "")
    return resolved, displaced


def _reject_hidden_emails(
    details: Mapping[RosterEntry, UserDetails], unmatched: list[User], permissions: Permissions
) -> None:
    """Raise ApiError for the entries that have the email of an account that the organiser may not read."""
    hidden = [user for user in unmatched if not permissions.can_read_details(user)]
    logins = {login for user in hidden for login in (user.key, user.email) if login and is_email(login)}
    lines = [
        str(entry.line) for entry, listed in details.items() if (listed.email or normalize_name(listed.name)) in logins
    ]
    if lines:
        raise ApiError(
            f"The email on line {', '.join(lines[:50])} of the roster belongs to an account outside your courses. To "
            "enrol it, also give its student ID or, if it has none, its full name. Or leave the line out until that "
            "person has signed in and entered your join code, or ask an admin to import the file."
        )


def _merge_details(entry: RosterEntry, user: User | None, locked: Set[int], plan: Plan) -> UserDetails:
    """Return the entry's details, with empty fields taken from `user`. A locked account only gains empty fields."""
    listed = entry.details
    if user is None:
        if not (new_name := listed.name or listed.email or entry.default_name):
            raise ApiError(f"Line {entry.line} of the roster is someone new, so it needs a user name or an email.")
        return listed._replace(name=new_name)
    stored = get_user_details(user)
    name = listed.name or (listed.email if user.key == stored.email else "")
    listed_keys, stored_keys = _get_match_keys(listed), _get_match_keys(stored)
    is_same_id = listed_keys.student_id in ("", stored_keys.student_id)
    merged = UserDetails(
        name if name and normalize_name(name) != user.key else stored.name,
        listed.email or stored.email,
        max(stored.student_id, listed.student_id, key=len) if is_same_id else listed.student_id,  # Keeps leading zeros.
        stored.full_name if listed_keys.full_name in ("", stored_keys.full_name) else listed.full_name,
    )
    if user.id not in locked:
        return merged
    filled = stored._replace(
        student_id=stored.student_id or merged.student_id, full_name=stored.full_name or merged.full_name
    )
    if filled != merged:
        plan.warnings.append(
            f"{user.name} keeps their details, since they are an organiser or on another organiser's roster. "
            "An admin can change them under People."
        )
    return filled


def _rename_displaced_user(user: User, login_owners: dict[str, str]) -> UserDetails:
    stem = user.name.partition("@")[0][:70]
    name = next(name for number in count(2) if normalize_name(name := f"{stem}-{number}") not in login_owners)
    login_owners[normalize_name(name)] = name
    return get_user_details(user)._replace(name=name)
