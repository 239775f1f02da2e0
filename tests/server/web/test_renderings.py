"""Replays that a worker renders. The conformance test compares their content with a plain loop."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from server_process import wait_until
from server_site import make_challenge_toml
from sqlalchemy import func, select, update

from gridarena.evaluator.envs.gymnasium import replay
from gridarena.server.competition import erasure
from gridarena.server.courses.plan import Plan
from gridarena.server.jobs.background import JobContext
from gridarena.server.reports import renderings
from gridarena.server.storage.models import BackgroundJob, Rendering, Run, User, utc_now
from gridarena.server.web.api import episodes


def make_agent_source(action):
    return f"class Agent:\n    def act(self, observation):\n        return {action}\n".encode()


@pytest.fixture
def student(site):
    site.save_challenge(make_challenge_toml("allow_code = true", env="CartPole-v1"))
    return site.add_user("student-1")


@pytest.fixture
def path(student):
    return f"/submissions/{student.score(make_agent_source(0), name='agent.py')['id']}/episodes"


@pytest.fixture
def patch_renderer(tmp_path, monkeypatch):
    """Return a function that replaces CartPole's `render` in the rendering process."""

    def patch_renderer(expression):
        source = "import os, time, numpy\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
        (tmp_path / "sitecustomize.py").write_text(f"{source}CartPoleEnv.render = lambda self: {expression}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return patch_renderer


def request_replay(user, path, seed=0):
    return user.request_api("GET", f"{path}/{seed}?wait=0")


def render_replay(site, path, seed=0):
    assert request_replay(site.anonymous, path, seed).status_code == 202
    site.run_jobs()
    return site.anonymous.get(f"{path}/{seed}?wait=0")


def count_rows(site, model):
    """Of background jobs, only renderings are counted."""
    conditions = [BackgroundJob.kind == renderings.RENDER_REPLAY.name] if model is BackgroundJob else []
    with site.app_context.open_session() as db:
        return db.scalar(select(func.count()).select_from(model).where(*conditions))


def update_rows(site, model, **values):
    with site.app_context.open_session() as db, db.begin_write():
        db.execute(update(model).values(**values))


def test_simultaneous_requests_wait_for_one_job(site, path):
    with ThreadPoolExecutor(6) as executor:
        futures = [executor.submit(site.anonymous.get, f"{path}/0") for _ in range(6)]
        wait_until(lambda: count_rows(site, BackgroundJob))
        pending = request_replay(site.anonymous, path)
        assert (pending.status_code, pending.json["rendering"]) == (202, {"state": "queued", "progress": 0})
        assert count_rows(site, BackgroundJob) == 1
        site.run_jobs()
        first, *others = (future.result() for future in futures)
    assert others == [first] * 5
    assert [frame["action_name"] for frame in first["pictures"]] == [None] + ["push left"] * first["steps"]
    assert count_rows(site, Rendering) == 1


def test_a_job_can_be_paused_after_every_frame(site, path, monkeypatch):
    fractions = []
    monkeypatch.setattr(JobContext, "report_progress", lambda job, fraction: fractions.append(fraction))
    step_count = render_replay(site, path)["steps"]
    assert fractions[-step_count:] == [step / step_count for step in range(1, step_count + 1)]


def test_a_client_that_does_not_ask_for_progress_never_gets_202(site, path, monkeypatch):
    monkeypatch.setattr(episodes, "DEFAULT_WAIT_SECONDS", 0.01)
    response = site.anonymous.request_api("GET", f"{path}/0")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")


def test_anonymous_requests_cannot_fill_the_queue(site, student, path, monkeypatch):
    statuses = [request_replay(site.anonymous, path, seed).status_code for seed in range(10)]
    assert statuses == [202] * 8 + [503] * 2
    assert request_replay(site.anonymous, path, 7).status_code == 202
    assert request_replay(student, path, 9).status_code == 202
    assert request_replay(student, path, 40).status_code == 404
    monkeypatch.setattr(renderings, "MAX_JOBS", 9)
    assert "9 replays" in request_replay(student, path, 10).json["error"]
    assert count_rows(site, BackgroundJob) == 9


def test_a_timeout_is_retried_and_never_stored(site, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(replay, "FRAME_TIMEOUT_SECONDS", 0.001)
        request_replay(site.anonymous, path)
        site.run_jobs()
        assert request_replay(site.anonymous, path).status_code == 202
        for _ in range(2):
            site.run_jobs(hours_ahead=1)
    assert "did not respond in time" in request_replay(site.anonymous, path).json["error"]
    update_rows(site, BackgroundJob, run_at=utc_now() - timedelta(seconds=31))
    assert all(frame["picture"] for frame in render_replay(site, path)["pictures"])


@pytest.mark.parametrize("expression", ["1 / 0", "os._exit(1)"])
def test_a_replay_without_pictures_expires(site, path, patch_renderer, expression):
    patch_renderer(expression)
    episode = render_replay(site, path)
    assert [(frame["action"], frame["picture"]) for frame in episode["pictures"][1:]] == [(0, None)] * episode["steps"]
    with site.app_context.open_session() as db:
        expires_at = db.scalars(select(Rendering.expires_at)).one()
    update_rows(site, Rendering, expires_at=expires_at - timedelta(minutes=5))
    assert request_replay(site.anonymous, path).status_code == 202


def test_storage_is_bounded(site, path, patch_renderer, monkeypatch):
    patch_renderer("numpy.random.randint(256, size=(480, 480, 3))")
    monkeypatch.setattr(replay, "MAX_FRAMES", 3)
    episode = render_replay(site, path)
    assert [frame["step"] for frame in episode["pictures"]] == [0, 4, 8, 11]
    assert [frame["reward"] for frame in episode["pictures"]] == [0, 4, 4, 3]
    assert all(len(frame["picture"]) < 40_100 * 4 / 3 for frame in episode["pictures"])

    with site.app_context.open_session() as db:
        monkeypatch.setattr(renderings, "MAX_STORED_BYTES", int(1.5 * db.scalars(select(Rendering.size)).one()))
    render_replay(site, path, 1)
    assert [request_replay(site.anonymous, path, seed).status_code for seed in (0, 1)] == [202, 200]


def test_a_rendering_goes_with_its_run(site, student, path):
    render_replay(site, path)
    update_rows(site, Run, ended_at=utc_now())
    render_replay(site, path)
    assert count_rows(site, Rendering) == 1

    student.score(make_agent_source("int(observation[2] > 0)"), name="agent.py")
    student.post_form(path.replace("episodes", "delete-files"))
    assert count_rows(site, Rendering) == 0

    render_replay(site, path)
    request_replay(site.anonymous, path, 1)
    with site.app_context.open_session() as db:
        erasure.erase_user(site.app_context, db, db.scalars(select(User).filter_by(name=student.name)).one(), Plan())
    site.run_jobs()
    assert (count_rows(site, Rendering), count_rows(site, BackgroundJob)) == (0, 0)


def test_a_hidden_tasks_rendering_is_served_to_organisers_only(site):
    tasks = '{ env = "CartPole-v1", kwargs.info_keys = [] }, '
    tasks += '{ env = "CartPole-v1", visibility = "hidden", label = "Variant" }'
    source = make_challenge_toml("allow_code = true", env="CartPole-v1", public_seeds=2)
    site.save_challenge(source.replace('{ env = "CartPole-v1" }', tasks))
    student, organiser = site.add_user("student-1"), site.add_user("organiser", "admin")
    path = f"/submissions/{student.score(make_agent_source(0), name='agent.py')['id']}/episodes/0?task=1&wait=0"
    assert (student.request_api("GET", path).status_code, count_rows(site, BackgroundJob)) == (404, 0)
    for status_code in (202, 200):
        statuses = [user.request_api("GET", path).status_code for user in (organiser, student, site.anonymous)]
        assert statuses == [status_code, 404, 404]
        site.run_jobs()
