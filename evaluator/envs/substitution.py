"""Replaces a hidden task with an open one in the `Setup` that crosses the sandbox.

A placeholder id would not do: loaders compare a file with `Setup.env`, and a file is trained on an open task.
"""

from collections.abc import Sequence
from dataclasses import replace

from gridarena.evaluator.envs.suite import Suite
from gridarena.plugins.api import Setup
from gridarena.plugins.spaces import Box, Spaces


def find_substitute_index(hidden: Suite, open_suites: Sequence[Suite]) -> int:
    """Return the index of the first open suite whose spaces have the layout of `hidden`'s, or else 0."""
    layouts = [_get_layout(suite.spaces) for suite in open_suites]
    return layouts.index(layout) if (layout := _get_layout(hidden.spaces)) in layouts else 0


def substitute_task(setup: Setup, substitute: Suite, *, runs_code: bool) -> Setup:
    """Return `setup` with the task of `substitute`.

    Code keeps the bounds of the spaces that it acts in, since its actions may depend on them. A data file gets the
    bounds that it was trained with, so that its loader does not take other bounds for evidence of a wrapper.
    """
    spaces, view = setup.spaces, setup.options.view
    if not runs_code and _get_layout(spaces.select_view(view)) == _get_layout(substitute.spaces.select_view(view)):
        spaces = substitute.spaces
    elif spaces.full_observation and view != "full":  # The full view has the size of the grid.
        spaces = replace(spaces, full_observation=substitute.spaces.full_observation or spaces.observation)
    return replace(setup, env=substitute.task.env, env_kwargs=substitute.task.kwargs, spaces=spaces)


def _get_layout(spaces: Spaces) -> list[object]:
    """Return the parts of the observation and the action, without the bounds of a `Box`."""
    return [(part.shape, part.dtype) if isinstance(part, Box) else part for part in (*spaces.parts, spaces.action)]
