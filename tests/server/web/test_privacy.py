"""Requests every route as each role."""

import csv
import io
import re

import pytest
from route_crawler import get_with_queries
from server_agents import make_spinning_agent, make_wall_follower
from server_site import API, format_time_in_hours, make_challenge_toml
from sqlalchemy import select

from gridarena.plugins.errors import CheckpointError
from gridarena.server.jobs import leases
from gridarena.server.storage import suites
from gridarena.server.storage.models import Challenge, StoredSuite, utc_now

VALUES = {
    "slug": "course",
    "course": "term",
    "user_id": 1,
    "team_id": 1,
    "action": "name",
    "submission_id": 1,
    "seed": 0,
    "token_id": 999,
    "platform_id": 1,
    "secret": "unknown",
    "filename": "site.css",
    "file_format": "csv",
}
QUERIES = ("?board=final", "?board=public&with=2")


def generate_paths(site, method):
    urls = site.app.url_map.bind("localhost")
    for rule in site.app.url_map.iter_rules():
        if method in rule.methods:
            for submission_id in (1, 2) if "submission_id" in rule.arguments else (1,):
                values = VALUES | {
                    "submission_id": submission_id,
                    "name": "gradebook" if "file_format" in rule.arguments else "model.onnx",
                }
                yield urls.build(rule.endpoint, {name: values[name] for name in rule.arguments}, method)


def fetch_all_pages(client):
    responses = {}
    for path in generate_paths(client.site, "GET"):
        for query, response in zip(("", *QUERIES), get_with_queries(client.browser, path, QUERIES), strict=False):
            assert response.status_code < 500, path
            body = response.data.decode(errors="replace")
            responses[path + query] = (response.status_code, re.sub(r'name="csrf_token" value="[^"]+"', "", body))
    return responses


@pytest.fixture
def users(site):
    """The participant has two submissions, whose private runs have not begun."""
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(1)}"))
    users = {name: site.add_user(name) for name in ("participant", "rival")}
    users |= {"anonymous": site.anonymous, "admin": site.add_user("admin", "admin")}
    for agent in (make_wall_follower(), make_spinning_agent()):
        users["participant"].upload(agent)
    site.run_worker(private=False)
    return users


def test_private_runs_change_nothing_that_a_non_organiser_sees_before_the_close(site, users, monkeypatch):
    now = utc_now()
    monkeypatch.setattr("gridarena.server.web.pages.challenge_pages.utc_now", lambda: now)  # The chart's right edge.
    with site.app_context.open_session() as db:
        suites.record_solver_metrics(db, db.scalar(select(StoredSuite).where(~StoredSuite.private)))
    before = {name: fetch_all_pages(users[name]) for name in ("anonymous", "participant", "rival")}

    with site.app_context.open_session() as db:
        run = site.claim_run(db)
        second = site.claim_run(db)
        error = CheckpointError("private error")
        error.output = "private output"
        leases.fail_run(db, leases.Lease(second.id, second.lease), error)
        leases.release_run(db, leases.Lease(run.id, run.lease))
    site.run_worker()
    after = {name: fetch_all_pages(client) for name, client in users.items()}

    for name in before:
        assert after[name] == before[name], name
    private_mean = str(users["admin"].get("/submissions/1")["private_result"]["mean_return"])
    assert private_mean in str(after["admin"])
    assert "private error" in str(after["admin"])

    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(0)}"))
    closed = {name: str(fetch_all_pages(client)) for name, client in users.items()}
    assert private_mean in closed["participant"]
    assert ["private error" in closed[name] for name in ("participant", "rival")] == [True, False]
    with site.app_context.open_session() as db:
        secret = db.scalar(select(Challenge.secret))
        seeds = suites.open_suite(db, db.scalar(select(StoredSuite).where(StoredSuite.private))).seeds.tolist()
    assert len(set(seeds)) == 60
    assert min(seeds) > 2**32
    text = str(after) + str(closed)
    assert not [hidden for hidden in (secret, *map(str, seeds)) if hidden in text]


def test_each_route_rejects_unauthorised_users(site, users):
    for name in ("anonymous", "rival"):
        client = users[name]
        for path in generate_paths(site, "POST"):
            if path.startswith(API + "/submissions"):
                response = client.request_api("POST", path.removeprefix(API), json={"options": {}})
                assert response.status_code in (401, 403), path
            elif path.startswith(("/admin", "/submissions")):
                response = client.post_form(path)
                assert response.status_code == 403 or response.request.path == "/sign-in", path
        for path in generate_paths(site, "GET"):
            if path.startswith(("/admin", "/metrics")) or "/files/" in path:
                assert client.browser.get(path).status_code in (302, 401, 403), path
    for name in ("participant", "admin"):
        assert users[name].request_api("GET", "/submissions/1/files/model.onnx").data == make_wall_follower()
    submission = users["rival"].get("/submissions/1")
    assert (submission["files"], submission["result"]["tasks"][0]["output"]) == (None, None)


def test_a_members_challenge_is_invisible_to_others(site, users):
    site.save_challenge(make_challenge_toml(visibility="members"))
    for name in ("anonymous", "rival"):
        for path, (status, body) in fetch_all_pages(users[name]).items():
            assert "Course" not in body, path
            assert status != 200 or not re.search("course|submissions/", path), path
    assert users["rival"].upload(make_wall_follower()).status_code == 404
    assert users["participant"].get_leaderboard()


def test_every_form_needs_its_csrf_token(site, users):
    lms_paths = {"/lti/login", "/lti/launch", "/lti/select"}  # Posted from another site, and without the session.
    for path in generate_paths(site, "POST"):
        if path in lms_paths:
            assert users["admin"].browser.post(path).status_code in (400, 403), path
        elif not path.startswith(API):
            assert "form is out of date" in users["admin"].browser.post(path).text, path


def test_user_text_is_escaped(site):
    site.save_challenge(make_challenge_toml('description = "<script>alert(1)</script> [x](javascript:alert(1))"'))
    admin, script, formula = site.add_user("admin", "admin"), site.add_user("<script>alert(2)"), site.add_user("=1+1")
    script.score(make_wall_follower(), name="<script>alert(3).onnx")
    formula.score(make_wall_follower())
    pages = {path: body for path, (_, body) in fetch_all_pages(admin).items() if body.lstrip().startswith("<!doctype")}
    assert "&lt;script&gt;alert(2)" in pages["/challenges/course"]
    assert [path for path, body in pages.items() if re.search('<script>|href="javascript', body)] == []
    for path in (
        f"{API}/challenges/course/leaderboard",
        "/admin/challenges/course/gradebook",
        "/admin/challenges/course/submissions",
    ):
        cells = [cell for row in csv.reader(io.StringIO(admin.browser.get(f"{path}.csv").text)) for cell in row]
        assert "'=1+1" in cells
        assert "=1+1" not in cells
    policy = admin.browser.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
