"""`gridarena.evaluate`. It lies above the evaluator because it fetches a challenge with the HTTP client."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gridarena.client.session import open_client
from gridarena.evaluator.arguments import read_arguments
from gridarena.evaluator.challenge import compute_leaderboard_score, load_challenge
from gridarena.evaluator.envs.sources import is_factory
from gridarena.evaluator.evaluate import DEFAULT_SEEDS, evaluate_named, evaluate_object, load_local_suites
from gridarena.evaluator.results.result import Results
from gridarena.evaluator.rollout.collector import ProgressCallback
from gridarena.plugins.errors import OptionError
from gridarena.plugins.options import Options


def evaluate(
    agent_or_path: Any,
    env: Any = None,
    seeds: Iterable[int] | str | None = None,
    *,
    challenge: str | None = None,
    server: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    stack: int | None = None,
    action_map: Sequence[int] | None = None,
    state: Any = None,
    options: Mapping[str, Any] | Options | None = None,
    agent: str | None = None,
    device: str = "auto",
    trust_code: bool = False,
    progress: ProgressCallback | None = None,
) -> Any:
    """Run one episode for each seed, and score the agent.

    Args:
        agent_or_path: A checkpoint's path or a plugin's name, which runs in the sandbox. Or an object, which runs in
            this process: a torch module, a CleanRL agent, a Stable-Baselines3 model, a function of the observation,
            an object with `act(observation)` or its class, or a `Policy`.
        env: The task's id, a list of ids, or the wrapped environment that the model was trained on. An environment
            that is not registered may also be given as its class, a function that makes it, or "module:Class".
        seeds: By default 0 to 199. "all" weights every initial state by its probability, for an exact score.
        challenge: The slug of a challenge, which supplies the tasks, public seeds and rules. The result then has the
            `score` that its leaderboard would show. `env` may still supply wrappers.
        server: The challenge's server. By default GRIDARENA_SERVER, or that of the last `gridarena login`.
        env_kwargs: The keyword arguments of the tasks.
        preprocess: For an object: a function from one observation to its input.
        stack: For an object: the number of most recent inputs to stack on a new first axis.
        action_map: The task's action for each of the network's outputs.
        state: For a recurrent module: its initial state, if that is not zeros.
        options: How the agent is run, such as `{"axes": "cxy", "scale": 255}`.
        agent: The name of the loader to use, if the file's content does not determine it.
        device: "auto", "cpu" or "cuda".
        trust_code: Whether a file that is code may run on a machine that cannot confine it.
        progress: A function that is called after every step with the number of finished episodes.

    Returns:
        A `Result`. For a list in `env`, or a challenge with several tasks, `Results` with one `Result` for each task.

    Raises:
        TaskError: `env`, `env_kwargs` or `seeds` is invalid, or the environment differs from its registered task.
        OptionError: An option or another argument is invalid, or two arguments conflict.
        OptionsNeeded: Trials could not determine an undeclared option. The message lists the candidates.
        CheckpointError: The agent cannot be loaded, or does not fit the task.
        AgentError: The agent raised an exception, returned an invalid action or exceeded a limit.
        GridArenaError: The base class of all these, which also covers a failure of the sandbox or the server.
    """
    tasks, config = read_arguments(
        env, env_kwargs, options, preprocess=preprocess, stack=stack, action_map=action_map, state=state
    )
    if challenge:
        if seeds is not None or env_kwargs or (tasks and isinstance(env, str | list | tuple)) or is_factory(env):
            raise OptionError("A challenge sets the tasks and the seeds, so leave out the id, seeds and env_kwargs.")
        with open_client(server) as client:
            description = client.challenge(challenge)
        suites, rules = load_challenge(description)
    else:
        suites, rules = load_local_suites(tasks, DEFAULT_SEEDS if seeds is None else seeds)
    results = []
    for suite in suites:
        if isinstance(agent_or_path, str | os.PathLike):
            config.validate_for_file()
            settings = {"device": device, "trust_code": trust_code, "progress": progress}
            results.append(evaluate_named(agent_or_path, agent, config.options, suite, rules, **settings))
        else:
            results.append(evaluate_object(agent_or_path, config, suite, rules, device, progress=progress))
    score_fields = compute_leaderboard_score(results, suites, rules)
    if len(results) == 1 and not isinstance(env, list | tuple):
        return replace(results[0], **score_fields)
    return replace(Results.from_results(results, [suite.return_bounds for suite in suites]), **score_fields)
