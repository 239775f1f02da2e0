"""An edit that needs re-scoring, after files have been pruned."""

import pytest
from server_agents import make_slow_agent, make_spinning_agent, make_wall_follower
from server_organiser import make_members_challenge_toml, make_user_client
from server_terms import cache_site_state

RULES = "deadline = 2999-01-01"
LESS_MEMORY = f"{RULES}\nlimits = {{ memory_mb = 1500 }}"
LARGE_AGENT = b"import mmap\nreserved = mmap.mmap(-1, 1600 << 20)\n" + make_slow_agent(0)


def save_challenge(admin_cli, rules, flag="--yes"):
    return admin_cli.run(
        f"save-challenge {admin_cli.write_file('course.toml', make_members_challenge_toml(rules))} {flag}"
    ).stdout


def get_marks(admin_cli):
    admin_cli.site.run_worker()
    return admin_cli.get_canvas_marks()


@cache_site_state
def populate_pruned_challenge(site, admin_cli):
    site.save_challenge(make_members_challenge_toml(RULES))
    admin_cli.enrol("username\nlarge\nsmall\nunpruned\n")
    assert make_user_client(site, "large").score(LARGE_AGENT, name="agent.py")["status"] == "scored"
    for name, agent in (
        ("large", make_wall_follower()),
        ("small", make_wall_follower()),
        ("small", make_spinning_agent()),
        ("unpruned", make_wall_follower()),
    ):
        make_user_client(site, name).score(agent)
    assert "the files of 2 submissions" in admin_cli.run("prune --include-open --keep 0").stdout


@pytest.fixture
def clients(site):
    """All have 95.5 marks. `large` keeps only the files of an agent that needs much memory. `small` loses a spinner."""
    populate_pruned_challenge(site)
    return {name: make_user_client(site, name) for name in ("large", "small", "unpruned")}


def test_the_preview_names_the_teams_at_risk(admin_cli, clients):
    assert "fail under the new rules: large, small." in save_challenge(admin_cli, LESS_MEMORY, "--dry-run")


def test_the_gradebook_is_incomplete_until_the_edit_is_undone(admin_cli, clients):
    save_challenge(admin_cli, LESS_MEMORY)
    assert get_marks(admin_cli) == {"small": "95.5%", "unpruned": "95.5%"}
    note = admin_cli.get_grades("note")["large"]
    assert note.startswith("Incomplete: the files of submission 2 were deleted before the challenge changed")
    save_challenge(admin_cli, RULES)
    assert get_marks(admin_cli) == dict.fromkeys(clients, "95.5%")
    assert set(admin_cli.get_grades("note").values()) == {None}
    assert clients["large"].get("/submissions/2")["result"]["score"] == 0.955
    assert clients["large"].get("/submissions/2/episodes/0")["steps"] == 5


@pytest.mark.parametrize(("remedy", "expected"), [("upload", "95.5%"), ("accept-loss", "0%"), ("hide", "0%")])
def test_each_remedy_completes_the_gradebook(site, admin_cli, clients, remedy, expected):
    save_challenge(admin_cli, LESS_MEMORY)
    if remedy == "upload":
        clients["large"].upload(make_wall_follower())
    else:
        site.add_user("admin", "admin").post_form(f"/submissions/2/{remedy}", reason="Deleted")
    save_challenge(admin_cli, LESS_MEMORY.removeprefix(RULES))
    assert get_marks(admin_cli)["large"] == expected
    assert "Incomplete" not in str(admin_cli.get_grades("note"))


def test_a_team_whose_counting_submission_has_no_files_is_named_as_losing_its_result(site, admin_cli, clients):
    admin = site.add_user("admin", "admin")
    admin.post_form("/submissions/1/hide", reason="Copied")
    preview = save_challenge(admin_cli, f"{RULES}\nallow_code = false")
    assert "large loses its result: the files of submission 2 have been deleted" in preview
    assert "large" not in get_marks(admin_cli)
    assert "get their earlier results back: 2" in save_challenge(admin_cli, RULES)
    assert (get_marks(admin_cli)["large"], admin_cli.get_grades("submission")["large"]) == ("95.5%", 2)


def test_a_failure_is_restored_like_a_score(site, admin_cli):
    site.save_challenge(make_members_challenge_toml(RULES))
    admin_cli.enrol("username\nann\n")
    make_user_client(site, "ann").score(make_slow_agent(0), name="agent.py")
    make_user_client(site, "ann").score(make_spinning_agent())
    save_challenge(admin_cli, f"{RULES}\nallow_code = false")
    assert get_marks(admin_cli) == {"ann": "0%"}
    admin_cli.run("prune --include-open --keep 0")
    save_challenge(admin_cli, f"{RULES}\nallow_code = false\nlimits = {{ threads = 64 }}")
    assert get_marks(admin_cli) == {}
    save_challenge(admin_cli, f"{RULES}\nallow_code = false")
    assert get_marks(admin_cli) == {"ann": "0%"}
