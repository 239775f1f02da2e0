"""Routes a run to a worker that has the plugins it needs. A missing plugin is never the participant's fault."""

import json

from gridarena.plugins.registry import get_registry
from gridarena.server.jobs import run_queue
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import SiteValue

_SITE_VALUE_NAME = "plugins"


class MissingPluginError(Exception):
    """Its argument is the name of the agent, loader or task that the plugin would provide."""


def list_local_plugins() -> list[str]:
    """Return the names of this process's agents, and of its plugins' tasks."""
    return [*get_registry().agents, *get_registry().environments]


def get_remote_only_plugins(db: Db) -> frozenset[str]:
    """Return the names that an active worker provides and this process does not."""
    names = frozenset(name for worker in run_queue.get_active_workers(db) for name in worker.provides)
    return names.difference(list_local_plugins())


def record_site_plugins(db: Db) -> None:
    """Store the web machine's loaders and tasks, which are the ones that participants may rely on."""
    loaders = [name for name, agent in get_registry().agents.items() if agent.recognise]
    value = json.dumps({"readers": loaders, "tasks": [*get_registry().environments]})
    with db.begin_write():
        db.merge(SiteValue(name=_SITE_VALUE_NAME, value=value))


def check_plugins(db: Db, agent: str | None, env: str) -> str | None:
    """Raise `MissingPluginError` if this worker must not execute a run of `agent` on `env`.

    Otherwise return the name of a site loader that no worker has and that the file may need, if there is one.
    """
    stored = db.get(SiteValue, _SITE_VALUE_NAME)
    site_plugins, local = json.loads(stored.value) if stored else {"readers": [], "tasks": []}, list_local_plugins()
    if agent and agent not in local:
        raise MissingPluginError(agent)
    if env in site_plugins["tasks"] and env not in local:
        raise MissingPluginError(env)
    missing = set() if agent else set(site_plugins["readers"]) - set(local)
    # A generic loader could accept a file that is meant for the missing one, and score it incorrectly.
    if missing and (remote := missing & get_remote_only_plugins(db)):
        raise MissingPluginError(min(remote))
    return min(missing, default=None)
