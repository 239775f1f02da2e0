"""Selects the task plugins that uploaded code may import."""

from sqlalchemy import select

from gridarena.evaluator.envs.task import Task
from gridarena.plugins.registry import get_registry
from gridarena.server.scoring import deadlines
from gridarena.server.spec import ChallengeSpec
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import Challenge


def list_importable_tasks(db: Db, spec: ChallengeSpec) -> list[Task]:
    """Return the open tasks whose plugins uploaded code may import.

    One plugin may define the tasks of several challenges, so the unpublished tasks of all of them are excluded.
    """
    registry = get_registry()
    if not registry.private_packages:
        return []
    hidden_ids: set[str] = set()
    for challenge in db.scalars(select(Challenge)).all():
        if not deadlines.are_variants_published(challenge):
            hidden_ids |= challenge.spec.hidden_env_ids
    hidden_packages = set(map(registry.find_environment_package, hidden_ids))
    return [
        Task(task.env, task.arguments, is_stored=True)
        for task in spec.open_tasks
        if registry.find_environment_package(task.env) not in hidden_packages
    ]
