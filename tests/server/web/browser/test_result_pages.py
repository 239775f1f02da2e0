"""The pages for a fallback, a staff upload, a lost result and a question, after the close."""

import io

import pytest
import torch
from browsers import serve_site
from server_agents import make_spinning_agent, make_wall_follower
from server_class import build_overfitted_agent
from server_organiser import AdminCli
from server_site import Site, format_time_in_hours, make_challenge_toml

from gridarena.server.settings import Settings

RULES = 'course = "term"\npoints = 20\nthresholds = { pass = 0.5 }\n'


def save_weights_without_options():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(147, 8), torch.nn.ReLU(), torch.nn.Linear(8, 7))
    torch.save(network.state_dict(), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    site = Site(Settings(data=tmp_path_factory.mktemp("data")))
    site.save_challenge(make_challenge_toml(RULES))
    users = {"admin": site.add_user("admin", "admin")} | {name: site.add_user(name) for name in ("ann", "bob")}
    admin_cli = AdminCli(site)
    admin_cli.enrol("username\nann\nbob\n", "--course term --yes")
    for agent in (make_wall_follower(), make_spinning_agent(), make_wall_follower("second")):
        users["bob"].score(agent)
    users["bob"].request_api("POST", "/submissions/2/choose")
    admin_cli.run("prune --include-open --keep 0")
    users["ann"].upload(build_overfitted_agent(), name="agent.py")
    users["ann"].upload(make_wall_follower("ann"))
    users["ann"].upload(save_weights_without_options(), name="weights.pt")
    users["admin"].upload(make_wall_follower("admin"))
    users["bob"].request_api("DELETE", "/submissions/2/choose")
    site.save_challenge(
        make_challenge_toml(f"{RULES}deadline = {format_time_in_hours(0)}\nlimits = {{ threads = 64 }}")
    )
    site.run_worker()
    users["admin"].post_form("/submissions/1/hide", reason="Copied")
    return users


@pytest.fixture(scope="module")
def base_url(users):
    with serve_site(users["admin"].site) as url:
        yield url


def test_each_page_explains_which_submission_counts(users, visit):
    browser_users = {}
    for name, path, expected in (
        ("ann", "/challenges/course/team", "because your submission 4 failed on the private seeds"),
        ("ann", "/submissions/6", "The options were never given"),
        ("admin", "/challenges/course", "admin you staff"),
        ("admin", "/challenges/course/team", "Staff uploads take no rank"),
        ("admin", "/admin/challenges/course", "the files of submission 3 were deleted"),
        ("admin", "/admin/courses/term/gradebook", "Submission 5 counts, since 4 failed in its private run"),
        ("admin", "/submissions/3", "Accept the loss"),
    ):
        if name in browser_users:
            browser_users[name].page.goto(path)
        else:
            browser_users[name] = visit(path, users[name])
        browser_users[name].expect_text(expected)
        browser_users[name].check_page()
