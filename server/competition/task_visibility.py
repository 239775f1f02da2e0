"""Decides who may see a task. Pages and the API get a task's definition and its runs only through this module.

An agent controls its errors, output, notes, episode lengths and timing, so it could encode a hidden task in any of
them. A view therefore gets no run of such a task, and only the label and the score in `HiddenTaskScore`.
"""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from gridarena.server.competition.access import Viewer
from gridarena.server.scoring import deadlines, results
from gridarena.server.spec import TaskVisibility
from gridarena.server.storage.models import Run, Submission


class HiddenTaskScore(BaseModel):
    label: str
    score: float = Field(description="What the challenge ranks by, on this task and before any late penalty.")


def can_view_task(viewer: Viewer, visibility: TaskVisibility) -> bool:
    return visibility == "open" or viewer.is_organiser or deadlines.are_variants_published(viewer.challenge)


def list_task_names(viewer: Viewer) -> list[str]:
    """Return each task's id, or its label if `viewer` may not see it."""
    return [task.env if can_view_task(viewer, task.visibility) else task.label for task in viewer.challenge.spec.tasks]


def get_public_run(viewer: Viewer, submission: Submission, task_index: int) -> Run:
    """Raises `NotFound` for a task that `viewer` may not see."""
    return results.get_public_run(viewer.db, submission, task_index, include_hidden=can_view_task(viewer, "hidden"))


def filter_visible_runs(viewer: Viewer, runs: Sequence[Run]) -> list[Run]:
    """Open tasks come first, so a visible run keeps its index."""
    return [run for run in runs if can_view_task(viewer, run.suite.visibility)]


def list_hidden_scores(viewer: Viewer, runs: Sequence[Run]) -> list[HiddenTaskScore]:
    """Return the score of each of the scored `runs` of the current version that is not on an open task."""
    tasks = viewer.challenge.spec.tasks
    return [
        HiddenTaskScore(label=tasks[run.suite.task].label, score=results.compute_task_score(run))
        for run in runs
        if run.suite.visibility != "open"
    ]


def get_visible_error(viewer: Viewer, runs: Sequence[Run]) -> str | None:
    """Return the error of the first failed run, if any."""
    if not (failed := next((run for run in runs if run.state == "failed"), None)):
        return None
    if failed.suite.visibility == "open" or not can_view_task(viewer, failed.suite.visibility):
        return results.get_team_error(failed)
    return f"On {viewer.challenge.spec.tasks[failed.suite.task].label}: {failed.error}"
