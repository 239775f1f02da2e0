"""A log entry references its actor and the users whom it is about.

Existing entries get these references from the position of a name in the sentences that earlier releases wrote. An
organiser's free text is not searched. An entry that resolves to nobody keeps NULL.
"""

import re
from collections import defaultdict
from datetime import datetime

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_ROLE = "(?:participant|organiser|admin)"
_SENTENCES = [
    re.compile(pattern)
    for pattern in (
        rf"(?:Added {_ROLE}|Reset the password of|Removed|Took away the extension of) (?P<user>.+)",
        rf"Made (?P<user>.+) {_ROLE}",
        r"(?:Added|Took) (?P<user>.+) (?:to|off) the staff",
        r"Changed the details of (?P<users>.+)",
        r"Removed (?P<user>.+) from the team (?P<team>.+)",
        r"Put (?P<user>.+) in the team (?P<team>.+)",
        r"Moved (?P<user>.+?): from .+ to (?P<team>.+)",
        r"Set the deadline of (?:the team (?P<team>.+)|(?P<user>.+)) to .+",
        r"Set the deadline of (?P<team>.+) to .+",
        r"Submitted \d+ checkpoints from the folder (?P<user>.+)",
        r"(?:Reinstated|Left the team|Took away the extension of the team|The team .+ is renamed) (?P<team>.+)",
        r"(?:Chose submission \d+|Went back to the best public submission) for (?P<team>.+)",
        r"Disqualified (?P<team>.+?): .+",
        r"Took (?P<team>.+) off the boards.*",
        r"(?:Hid submission|Restored submission|Submission|Queued \d+ failed runs of submission) (?P<id>\d+).*",
    )
]
_TEAM_MEMBERS = """
    SELECT challenges.slug, teams.name, members.user_id, members.created_at FROM members
    JOIN teams ON teams.id = members.team_id JOIN challenges ON challenges.id = teams.challenge_id
"""
# A team of one had its member's name, and may since have been renamed or merged.
_SOLO_TEAMS = """
    SELECT challenges.slug, users.name, members.user_id, members.created_at FROM members
    JOIN users ON users.id = members.user_id JOIN challenges ON challenges.id = members.challenge_id
"""
_UPLOADERS = "SELECT 'id', CAST(id AS TEXT), user_id, created_at FROM submissions WHERE user_id IS NOT NULL"

type Candidates = dict[tuple[str, str], list[tuple[int, datetime]]]


def upgrade() -> None:
    op.add_column("actions", sa.Column("actor_id", sa.Integer(), nullable=True))
    op.add_column("actions", sa.Column("subject_ids", sa.JSON(), nullable=True))
    op.execute(
        "UPDATE actions SET actor_id = (SELECT MAX(users.id) FROM users WHERE users.name = actions.actor "
        "AND users.created_at <= actions.created_at)"
    )
    users = _read_candidates("SELECT 'user', name, id, created_at FROM users") | _read_candidates(_UPLOADERS)
    teams = _read_candidates(_SOLO_TEAMS) | _read_candidates(_TEAM_MEMBERS)
    actions = sa.table("actions", sa.column("id"), sa.column("subject_ids", sa.JSON))
    entries = op.get_bind().execute(sa.text("SELECT id, challenge, text, created_at FROM actions")).all()
    for action_id, slug, text, created_at in entries:
        candidates = []
        for match in filter(None, (sentence.fullmatch(text) for sentence in _SENTENCES)):
            groups = defaultdict(str, match.groupdict(""))
            for name in (groups["user"], *groups["users"].split(", ")):
                candidates += users.get(("user", name), [])
            candidates += users.get(("id", groups["id"]), []) + teams.get((slug, groups["team"]), [])
        # A later holder of a name is not the user whom the entry meant.
        if subject_ids := sorted({user_id for user_id, since in candidates if since <= created_at}):
            op.execute(actions.update().where(actions.c.id == action_id).values(subject_ids=subject_ids))


def _read_candidates(query: str) -> Candidates:
    """The query's rows, as (user id, creation time) by their first two columns."""
    candidates: Candidates = defaultdict(list)
    for namespace, name, user_id, created_at in op.get_bind().execute(sa.text(query)):
        candidates[namespace, name].append((user_id, created_at))
    return candidates
