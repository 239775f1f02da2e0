"""Changes an account's details, and renames the solo teams that are named after it."""

from collections.abc import Mapping, Sequence
from functools import cache

from sqlalchemy import delete, func, select

from gridarena.server.accounts import auth
from gridarena.server.accounts.details import (
    DETAIL_LABELS,
    UserDetails,
    get_default_team_name,
    get_user_details,
    validate_details,
)
from gridarena.server.courses import teams
from gridarena.server.courses.permissions import Access, Permissions
from gridarena.server.courses.plan import Plan
from gridarena.server.errors import Conflict, Forbidden
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import FormerName, Member, Team, Token, User
from gridarena.server.text import normalize_name, validate_name


def edit_details(db: Db, user: User, fields: Sequence[str], organiser: User, plan: Plan) -> None:
    """Set the `UserDetails` fields of `user`, whose account `organiser` must manage."""
    details = validate_details(*fields)
    with db.begin_write():
        permissions = Permissions(db, organiser)
        if permissions.get_access(user) < Access.MANAGE:
            raise Forbidden(
                f"{permissions.get_details(user).name} is a guest, an organiser or on another organiser's roster. "
                "Ask an admin to edit them."
            )
        for key in (validate_name(details.name, "A user name"), details.email):
            if key and (owner := auth.find_user(db, key)) and owner is not user:
                if permissions.get_access(owner) < Access.DETAILS:
                    raise Conflict(f"{key} belongs to an account outside your courses. Ask an admin to edit it first.")
                raise Conflict(f"{key} belongs to the user {owner.name}. Edit that user first.")
        if details.student_id not in ("", user.student_id):
            for owner in db.scalars(select(User).where(User.student_id == details.student_id)).all():
                if permissions.get_access(owner) >= Access.DETAILS:
                    plan.warnings.append(f"{owner.name} has that student ID too.")
        user.self_registered = user.self_registered and details.name == user.name
        set_details(db, {user: details}, plan)


def set_details(db: Db, details_by_user: Mapping[User, UserDetails], plan: Plan) -> None:
    """Call it inside `begin_write()`, after checking that names and emails stay unique."""
    before = {user: old for user, new in details_by_user.items() if (old := get_user_details(user)) != new}
    # Temporary values keep the unique constraints satisfied while two users swap a name or an email.
    for user in before:
        user.key, user.email = f"\t{user.id}", None
    db.flush()
    for user, old in before.items():
        new = details_by_user[user]
        if new.name != old.name:
            db.add(FormerName(user_id=user.id, name=old.name))
        user.name, user.key, user.email = new.name, normalize_name(new.name), new.email or None
        user.student_id, user.full_name = new.student_id, new.full_name
        changes = zip(DETAIL_LABELS, old, new, strict=True)
        descriptions = [_describe_change(*change) for change in changes if change[1] != change[2]]
        plan.changed.append(f"{old.name}: {', '.join(descriptions)}")
    # Revoke the password links that were sent to a replaced email address.
    misdirected = [user.id for user, old in before.items() if old.email not in ("", user.email)]
    db.execute(delete(Token).where(Token.user_id.in_(misdirected), Token.kind == "password"))
    _rename_solo_teams(db, {user.id: (old.name, user.name) for user, old in before.items() if old.name != user.name})
    for user, old in before.items():
        db.log(None, f"Changed the details of {old.name}", [user.id])


def _describe_change(label: str, old_value: str, new_value: str) -> str:
    return f"{label} from {old_value or 'none'} to {new_value or 'none'}"


def _rename_solo_teams(db: Db, renamed: Mapping[int, tuple[str, str]]) -> None:
    """Rename the solo teams that are named after their member. `renamed` is (old, new) names by user id."""
    solo_team_ids = select(Member.team_id).group_by(Member.team_id).having(func.count() == 1)
    query = select(Team, Member.user_id).join(Member).where(Member.user_id.in_(renamed), Team.id.in_(solo_team_ids))
    get_used_keys = cache(lambda challenge: teams.collect_name_keys(teams.list_teams(db, challenge)))
    for team, user_id in db.execute(query.order_by(Team.id)).all():
        old, new = map(get_default_team_name, renamed[user_id])
        if normalize_name(old) == team.key != normalize_name(new):
            teams.set_unique_name(team, new, get_used_keys(team.challenge))
