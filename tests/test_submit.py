"""`gridarena.submit`, from a notebook's cell to a live server."""

import pickle
import sys

import gymnasium
import pytest
from notebook_agents import CARTPOLE, CELLS, TASK_KWARGS, TAXI, run_cell, run_plain_loop
from server_site import create_small_server

import gridarena
from gridarena.client import Client

pytestmark = pytest.mark.filterwarnings("ignore")

SEED_COUNT = 4
_CHALLENGE = """
slug = "{slug}"
title = "{slug}"
visibility = "public"
baselines = false
public_seeds = {seed_count}
private_seeds = 2
tasks = [{{ env = "{env}", kwargs = {{ {kwargs} }} }}]
quota = {{ per_day = 100 }}
{extra}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("submit")
    challenges = [(env.lower(), env, "") for env in TASK_KWARGS] + [("data", CARTPOLE, "allow_code = false")]
    with create_small_server(directory, preload_torch=True) as server, pytest.MonkeyPatch.context() as patch:
        for slug, env, extra in challenges:
            kwargs = ", ".join(f"{name} = {value}" for name, value in TASK_KWARGS[env].items())
            path = directory / "challenge.toml"
            path.write_text(_CHALLENGE.format(slug=slug, env=env, kwargs=kwargs, seed_count=SEED_COUNT, extra=extra))
            server.invoke("admin", "save-challenge", path)
        server.token = server.add_user("student-1")
        patch.setenv("GRIDARENA_SERVER", server.address)
        patch.setenv("GRIDARENA_TOKEN", server.token)
        yield server


def get_json(server, path):
    return server.http.get(f"/api/v1/{path}", headers={"Authorization": f"Bearer {server.token}"}).json()


@pytest.mark.parametrize("style", CELLS)
def test_the_server_scores_the_episodes_of_the_authors_loop(server, style, capfd):
    env, loader, source = CELLS[style]
    names = run_cell(source, env)
    submission = gridarena.submit(names["agent"], env.lower(), **names.get("arguments", {}))
    assert (submission.agent, capfd.readouterr().out) == (loader, "")
    episodes = get_json(server, f"submissions/{submission.id}/episodes")["episodes"]
    expected = run_plain_loop(run_cell(source, env), [episode["seed"] for episode in episodes])
    assert len(expected) == SEED_COUNT
    assert [episode["steps"] for episode in episodes] == [steps for steps, _ in expected]
    assert [episode["total_reward"] for episode in episodes] == pytest.approx([total for _, total in expected], 1e-9)


def test_state_that_changes_on_an_unreachable_observation_is_not_sent_as_a_table(server):
    source = "seen = set()\ndef agent(state):\n    seen.update({state} & {0})\n    return 4 if seen else 0"
    submission = gridarena.submit(run_cell(source)["agent"], TAXI.lower())
    expected = run_plain_loop(run_cell(source, TAXI), range(SEED_COUNT))
    assert submission.mean_return == sum(total for _, total in expected) / SEED_COUNT


@pytest.mark.parametrize("has_same_limit", [True, False])
def test_an_env_that_differs_from_the_challenge_gets_a_note(server, has_same_limit):
    kwargs = TASK_KWARGS[CARTPOLE] if has_same_limit else {"max_episode_steps": 3}
    env = gymnasium.make(CARTPOLE, render_mode="rgb_array", **kwargs)
    submission = gridarena.submit(run_cell("agent = lambda _: 0")["agent"], CARTPOLE.lower(), env=env)
    assert ("your own loop may give another score" in repr(submission)) is not has_same_limit


def assert_rejected_before_upload(server, agent, slug, message):
    count = get_json(server, f"challenges/{slug}/submissions")["total"]
    with pytest.raises(gridarena.GridArenaError, match=message):
        gridarena.submit(agent, slug)
    assert get_json(server, f"challenges/{slug}/submissions")["total"] == count


def test_a_data_only_challenge_says_why_the_agent_needs_a_bundle(server):
    assert_rejected_before_upload(server, lambda _: 0, "data", "needs a bundle.*cannot be listed for a table")


@pytest.mark.parametrize(
    ("runtime", "message"),
    [({"python": "3.9"}, "the server has Python 3.9"), ({"packages": ["torch"]}, "refers to numpy, which the server")],
)
def test_a_difference_from_the_server_is_named_before_the_upload(server, monkeypatch, runtime, message):
    get_runtime = Client.runtime
    monkeypatch.setattr(Client, "runtime", lambda client: get_runtime(client) | runtime)
    agent = run_cell("agent = lambda o: int(np.sum(o) > 0)")["agent"]
    assert_rejected_before_upload(server, agent, CARTPOLE.lower(), message)


def test_a_continuous_network_is_sent_as_onnx_to_a_server_with_another_python(server, monkeypatch):
    monkeypatch.setattr(Client, "runtime", lambda client: {"python": "3.9", "packages": []})
    env, _, source = CELLS["TQC"]
    assert gridarena.submit(run_cell(source, env)["agent"], env.lower()).agent == "onnx"


def test_the_runtime_is_published_to_users_only(server):
    runtime = get_json(server, "runtime")
    assert runtime["python"] == "{}.{}".format(*sys.version_info)
    assert {"numpy", "torch", "cloudpickle"} <= set(runtime["packages"])
    assert server.http.get("/api/v1/runtime").status_code == 401


class UnpicklingMarker:
    """Unpickling it creates a directory outside the sandbox, or fails to where the process is confined."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        source = f"import contextlib, os\nwith contextlib.suppress(OSError): os.mkdir({self.path!r})"
        return exec, (source,)


def test_only_the_sandbox_unpickles_a_bundle(server, tmp_path):
    marker = UnpicklingMarker(tmp_path / "unpickled")
    agent = run_cell("agent = lambda o, marker=None: int(o[2] > 0)")["agent"]
    agent.__defaults__ = (marker,)
    path = gridarena.export(agent, tmp_path / "agent.bundle", env=CARTPOLE)
    local = gridarena.evaluate(path, challenge=CARTPOLE.lower())
    submissions = [gridarena.submit(each, CARTPOLE.lower()) for each in (agent, path)]
    assert [submission.score for submission in submissions] == [local.score] * 2
    with pytest.raises(gridarena.GridArenaError, match="bundle file is code"):
        gridarena.submit(path, "data")
    assert not (tmp_path / "unpickled").exists()
    pickle.loads(pickle.dumps(marker))
    assert (tmp_path / "unpickled").exists()
