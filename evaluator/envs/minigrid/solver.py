"""Searches a task's state graph: for optimal returns, for an episode's optimal solution, and for all observations."""

from bisect import bisect_left
from contextlib import suppress

import numpy as np

from gridarena.evaluator.cache import read_cached, write_cached
from gridarena.evaluator.envs.base import RecordedEpisode, Solution
from gridarena.evaluator.envs.minigrid.env import MinigridKernelEnv, MinigridStates, get_initial_states
from gridarena.evaluator.envs.minigrid.rules import compute_reward, get_episode_params
from gridarena.evaluator.envs.minigrid.search import MAX_TABLE_BYTES, BreadthFirstSearch, SearchLimitError
from gridarena.evaluator.envs.outcomes import SUCCESS
from gridarena.evaluator.envs.suite import MAX_SOLVER_STATES, EnumerationError, Suite
from gridarena.plugins.api import Batch

MAX_STATES_PER_SEARCH = 1 << 18
MAX_OBSERVATIONS = 200_000

_MIN_SEARCHES_FOR_ESTIMATE = 10
_TYPICAL_STATE_BYTES = 1024
_SOLVED_SEED_COUNT = 12
_INTERACTIVE_SEARCH_BYTES = 32 << 20
"""The limit of a search for which a user waits. Its time is proportional to the bytes of its states."""
_MAX_EXHAUSTED_SEARCHES = 3
_BATCH_SIZE = 4096
_NO_STEP_LIMIT = 2**31 - 1

type _ImageTable = dict[tuple[bytes, int, int], np.ndarray]
"""Images by their bytes, the direction and the mission's index."""


def compute_optimal_returns(suite: Suite, max_states: int = MAX_SOLVER_STATES) -> np.ndarray | None:
    """Return each seed's best return with full observability. None without a deterministic kernel, or if too large."""
    if (states := _get_searchable_states(suite)) is None:
        return None
    name = f"solutions/{suite.digest}.{max_states}"
    if (content := read_cached(name)) is None:
        try:
            content = _solve_all(states, max_states).tobytes()
        except SearchLimitError:
            content = b""
        write_cached(name, content)
    return np.frombuffer(content)[states.state_indices] if content else None


def _solve_all(states: MinigridStates, max_states: int) -> np.ndarray:
    search = BreadthFirstSearch(states.params, states.state_bytes, MAX_STATES_PER_SEARCH)
    returns = np.zeros(len(states))
    max_states //= max(1, states.state_bytes // _TYPICAL_STATE_BYTES)  # A state's cost is proportional to its size.
    for index, state in enumerate(states):
        if solution := search.find_shortest_solution(state):
            params = get_episode_params.py_func(states.params, state)  # type: ignore[attr-defined]
            returns[index] = compute_reward.py_func(params, SUCCESS, len(solution))  # type: ignore[attr-defined]
        if search.states_visited / max(index + 1, _MIN_SEARCHES_FOR_ESTIMATE) * len(returns) > max_states:
            raise SearchLimitError
    return returns


def solve_first_seeds(suite: Suite) -> list[RecordedEpisode]:
    """Return the optimal episodes of the suite's first seeds, as far as the interactive limits allow."""
    if (states := _get_searchable_states(suite)) is None:
        return []
    search, episodes = _make_interactive_search(states), []
    for seed_index, state in enumerate(states.take(states.state_indices[:_SOLVED_SEED_COUNT])):
        with suppress(SearchLimitError):
            if solution := search.find_shortest_solution(state):
                episodes.append(RecordedEpisode(seed_index, SUCCESS, len(solution), np.array(solution, np.uint8)))
        if search.states_visited * states.state_bytes > _MAX_EXHAUSTED_SEARCHES * _INTERACTIVE_SEARCH_BYTES:
            break
    return episodes


def solve_episode(suite: Suite, episode: RecordedEpisode) -> Solution | None:
    with suppress(SearchLimitError):
        if (states := _get_searchable_states(suite)) is not None:
            return _find_closest_solution(states, episode)
    return None


def _find_closest_solution(states: MinigridStates, episode: RecordedEpisode) -> Solution | None:
    env = MinigridKernelEnv(states.params, states.take(states.state_indices[[episode.seed_index]]))
    if not (shortest := _make_interactive_search(states).find_shortest_solution(env.initial_states[0])):
        return None
    if episode.outcome == SUCCESS and episode.steps == len(shortest):
        return Solution(episode.actions.tobytes(), None)
    env.reset()
    trajectory, suffixes = [env.initial_states[0]], {0: shortest}
    for action in episode.actions[: min(len(shortest), episode.steps) - 1].tolist():
        env.step(np.array([action]))
        trajectory.append(env.states[0].copy())

    def is_suboptimal(step: int) -> bool:
        if suffix := _make_interactive_search(states, len(shortest) - step).find_shortest_solution(trajectory[step]):
            suffixes[step] = suffix
        return not suffix

    # An episode that has left every shortest solution cannot return to one, so a binary search finds that step.
    wrong_step = bisect_left(range(len(trajectory)), True, lo=1, key=is_suboptimal)
    if wrong_step > len(episode.actions):
        return None  # The recording ends while the episode is still optimal.
    return Solution(episode.actions[: wrong_step - 1].tobytes() + bytes(suffixes[wrong_step - 1]), wrong_step)


def _get_searchable_states(suite: Suite) -> MinigridStates | None:
    states = get_initial_states(suite)
    return states if states is not None and states.params.is_deterministic else None


def _make_interactive_search(states: MinigridStates, max_steps: int | None = None) -> BreadthFirstSearch:
    params = states.params._replace(max_steps=max_steps) if max_steps else states.params
    max_states = min(MAX_STATES_PER_SEARCH, _INTERACTIVE_SEARCH_BYTES // states.state_bytes)
    return BreadthFirstSearch(params, states.state_bytes, max_states)


def enumerate_observations(suite: Suite, view: str | None) -> Batch:
    env_id = suite.task.env
    if (states := _get_searchable_states(suite)) is None:
        raise EnumerationError(f"The observations of {env_id} cannot be listed for a table.")
    images: _ImageTable = {}
    counts, max_states = [], MAX_TABLE_BYTES // states.state_bytes
    # If the second half of the seeds adds an observation, further seeds would too.
    for half in np.array_split(states.state_indices, 2):
        try:
            _add_reachable_images(states, np.unique(half), images, max_states, "full" if view == "full" else None)
        except SearchLimitError:
            size = f"over {max_states:,} states or {MAX_OBSERVATIONS:,} observations"
            raise EnumerationError(f"{env_id} is too large for a table: it has {size}.") from None
        counts.append(len(images))
    if counts[0] < counts[1]:
        raise EnumerationError(
            f"{len(suite.seeds):,} seeds do not show every observation of {env_id}, so a table would have gaps. "
            f"Give more, as in seeds=range({len(suite.seeds) * 10})."
        )
    _, directions, missions = zip(*images, strict=True)
    parts = (np.stack(list(images.values())), np.array(directions, np.uint8), np.array(missions, np.int32))
    count = len(images)
    return Batch(suite.spaces.select_view(view), parts, states.missions, np.arange(count), np.ones(count, bool))


def _add_reachable_images(
    states: MinigridStates, indices: np.ndarray, table: _ImageTable, max_states: int, view: str | None
) -> None:
    """Add the observation of every state that is reachable from the initial states at `indices`."""
    search = BreadthFirstSearch(states.params._replace(max_steps=_NO_STEP_LIMIT), states.state_bytes, max_states)
    missions, state_count = states.mission_indices[indices], 0
    for mission in np.unique(missions).tolist():
        reachable = search.find_reachable_states(states.take(indices[missions == mission]))
        state_count += len(reachable)
        for offset in range(0, len(reachable), _BATCH_SIZE):
            env = MinigridKernelEnv(states.params, reachable[offset : offset + _BATCH_SIZE], view=view)
            images, directions, _ = env.reset()
            for image, direction in zip(images, directions.tolist(), strict=True):
                if (key := (image.tobytes(), direction, mission)) not in table:
                    table[key] = image.copy()
            if state_count > max_states or len(table) > MAX_OBSERVATIONS:
                raise SearchLimitError
