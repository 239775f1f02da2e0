"""The actions that a checkpoint takes when it is evaluated without options."""

from gridarena import Options
from gridarena.evaluator.envs.task import Task
from gridarena.evaluator.evaluate import evaluate_locally, resolve_entry
from gridarena.evaluator.suites import load_suite


def get_default_actions(path, env, seeds, **env_kwargs):
    suite = load_suite(Task(env, env_kwargs), seeds)
    result = evaluate_locally(resolve_entry(path, env, None, Options()), suite, record_actions=True)
    assert not result.calibrated
    return [list(actions) for actions in result.episodes.actions]
