"""From a submission's diagnosis to the first wrong step of a replay."""

import re

import pytest
from browsers import BrowserUser, serve_site
from playwright.sync_api import expect
from server_agents import make_spinning_agent
from server_site import make_challenge_toml
from sqlalchemy import update

from gridarena.server.storage.models import BackgroundJob


@pytest.fixture
def submission_path(cohort):
    return f"/submissions/{cohort.users['last'].get('/challenges/course/submissions')['submissions'][0]['id']}"


def test_a_student_follows_a_group_of_failures_to_its_first_wrong_step(cohort, visit, device):
    student = cohort.site.add_user(f"spinning-{device}")
    path = f"/submissions/{student.score(make_spinning_agent())['id']}"
    seed = student.get(f"{path}/diagnosis")["groups"][0]["example_seed"]
    explanation = student.get(f"{path}/episodes/{seed}/explanation")
    wrong_step, shortest_length = explanation["first_wrong_step"], len(explanation["solver_frames"]) - 1
    user = visit(path, student)
    for text in ("40 of 40 episodes failed", "never reached the goal", "kept turning on the spot", "to failures"):
        user.expect_text(text, ".diagnosis")
    user.check_page()

    user.follow(f"Watch seed {seed}")
    user.expect_text("Its loop begins at step 1: it repeats the same 4 steps")
    user.press("Step forward")
    user.expect_text("in the loop", "#caption")
    user.expect_text(f"step 1 of {shortest_length}", "#solver")
    user.press("Go to the first wrong step")
    user.expect_text(f"Step {wrong_step - 1} of", "#caption")
    user.expect_text("the next step leaves every shortest win", "#caption")
    expect(user.page.locator("#scores [aria-current] span")).to_have_text(["left", "1"])
    user.page.get_by_label("The solver's step").press("End")
    user.expect_text(f"step {shortest_length} of {shortest_length}, won", "#solver")
    user.check_page()


@pytest.mark.parametrize("device", ["laptop"])
def test_action_scores_are_hidden_from_other_users(visit, submission_path):
    user = visit(f"{submission_path}/replay")
    user.expect_text("shown to its own team")
    expect(user.page.locator("#scores")).to_be_hidden()


@pytest.mark.parametrize("device", ["laptop"])
def test_a_failed_request_shows_a_message(visit, submission_path):
    user = visit(f"{submission_path}/replay")
    user.expect_text("shown to its own team")
    for route in (re.compile(r"/api/.*/explanation"), re.compile(r"/api/.*/diagnosis")):
        user.page.route(route, lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), times=1)
    user.page.reload()
    user.expect_text("explanation is missing")
    user.expect_text("Step 0 of", "#caption")
    user.page.goto(submission_path)
    user.expect_text("The diagnosis could not be loaded")
    user.press("Try again")
    user.expect_text("never reached the goal", ".diagnosis")


def test_a_replay_shows_its_progress_until_a_worker_has_rendered_it(site, browser):
    site.save_challenge(make_challenge_toml("allow_code = true", env="CartPole-v1", public_seeds=2))
    submission = site.add_user("student-1").score(b"def act(observation):\n    return 1\n", name="agent.py")
    with serve_site(site) as url, browser.new_page() as page:
        page.goto(f"{url}/submissions/{submission['id']}/replay")
        user = BrowserUser(page, "laptop")
        user.expect_text("Waiting for a worker")
        with site.app_context.open_session() as db, db.begin_write():
            db.execute(update(BackgroundJob).filter_by(kind="replay").values(state="running", progress=0.4))
        user.expect_text("Rendering the episode… 40%")
        user.check_page()
        site.run_jobs()
        user.expect_text("It ended when the pole fell")
        user.press("Step forward")
        user.expect_text("push right", "#caption")
        expect(page.locator("#rendering")).to_be_hidden()
