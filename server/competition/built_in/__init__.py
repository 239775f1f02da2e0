"""The challenges that every installation starts with."""

from importlib.resources import files

from sqlalchemy import select

from gridarena.server.competition.challenges import FIRST_CHALLENGE, add_baselines, find_challenge, save_challenge
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge, Submission

SLUGS = (FIRST_CHALLENGE, "empty-5x5", "doorkey-8x8", "memory-s7", "go-to-local")


def add_built_in_challenges(app_context: AppContext, db: Db) -> None:
    """Add the built-in challenges to a new installation, and any missing baselines to every challenge."""
    # An upgrade must not add a public challenge to an installation that has users' submissions.
    is_in_use = db.scalar(select(Submission.id).where(Submission.user_id.is_not(None)).limit(1)) is not None
    for slug in () if is_in_use else SLUGS:
        if not find_challenge(db, slug):
            save_challenge(app_context, db, (files(__package__) / f"{slug}.toml").read_text("utf-8"))
    for challenge in db.scalars(select(Challenge)).all():
        add_baselines(app_context, db, challenge)
