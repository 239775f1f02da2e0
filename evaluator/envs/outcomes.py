"""The outcomes of an episode. These numbers are stored, so new ones must be appended."""

RUNNING, SUCCESS, FAILURE, LAVA, TIMEOUT, LOOP, FINISHED = range(7)
OUTCOMES = ("running", "success", "failure", "lava", "timeout", "loop", "finished")
"""An episode is "finished" if the task does not define success."""

IGNORE_CYCLES, DETECT_CYCLES, TRUNCATE_CYCLES = range(3)
"""What a kernel does when a state recurs: nothing, report the timeout as LOOP, or also end the episode immediately."""


def get_outcome(is_success: bool | None, terminated: bool) -> int:
    """For an episode that has ended. `is_success` is None if the task does not define success."""
    if is_success is None:
        return FINISHED
    return SUCCESS if is_success else FAILURE if terminated else TIMEOUT
