"""Editing an active challenge: in the form, as TOML and from a file."""

from datetime import UTC, datetime

import pytest
from server_agents import make_left_wall_follower, make_wall_follower
from server_organiser import apply_preview, parse_form_fields
from server_site import make_challenge_toml
from sqlalchemy import update

from gridarena.server.competition import challenges
from gridarena.server.spec import TaskSpec
from gridarena.server.storage.models import Run

EDIT = "/admin/challenges/course/edit"
SOURCE = """# Ask the staff before changing this.
slug = "course"
title = "Course"  # shown on the board
baselines = false
public_seeds = 2
private_seeds = 2
description = '''
Two
lines.
'''
deadline = 2030-05-31 17:00

[[tasks]]
env = "MiniGrid-Empty-5x5-v0"
kwargs = { max_steps = 50 }

[thresholds]
pass = 0.5
"A.1" = 0.9

[limits]
threads = 2

[assume]
scale = 10
"""


@pytest.fixture
def admin(site):
    return site.add_user("admin", "admin")


def get_challenge(site):
    with site.app_context.open_session() as db:
        return challenges.get_challenge(db, "course")


def test_the_form_writes_only_the_changed_keys(site, admin):
    site.save_challenge(SOURCE)
    before, form = get_challenge(site).spec, parse_form_fields(admin.browser.get(EDIT))
    assert "Saved" in admin.post_form(EDIT, **form).text
    assert get_challenge(site).source == SOURCE

    changed = {
        "late_days": "2",
        "deadline": "2030-06-01",
        "quota.total": "7",
        "description": 'A "new"\r\ntext \\ here.',
        "grade.0.value": "0.6",
        "grade.2.name": "top",
        "grade.2.value": "0.95",
        "task.1.name": "MiniGrid-Empty-6x6-v0",
        "task.1.value": "max_steps = 60",
    }
    del form["allow_code"]
    preview = admin.post_form(EDIT, **form | changed)
    assert ("quota.total: from none to 7" in preview.text, get_challenge(site).source) == (True, SOURCE)
    assert ["Saved" in apply_preview(admin, preview).text for _ in range(2)] == [True, True]
    after, added = get_challenge(site), TaskSpec(env="MiniGrid-Empty-6x6-v0", kwargs={"max_steps": 60})
    assert after.spec.model_dump() == before.model_dump() | {
        "late_days": 2,
        "deadline": datetime(2030, 6, 1, 23, 59, 59, 999999, UTC),
        "quota": before.quota.model_dump() | {"total": 7},
        "description": 'A "new"\ntext \\ here.',
        "thresholds": {"pass": 0.6, "A.1": 0.9, "top": 0.95},
        "tasks": [task.model_dump() for task in (*before.tasks, added)],
        "allow_code": False,
    }
    assert ["# Ask the staff" in after.source, "# shown on the board" in after.source] == [True, True]


def test_an_invalid_form_keeps_its_input(admin):
    form = parse_form_fields(admin.browser.get(EDIT)) | {"title": "Renamed", "task.0.value": "max_steps = 30"}
    rejected = admin.post_form(EDIT, **form | {"deadline": "31/05/2030"})
    assert ("deadline: cannot read" in rejected.text, parse_form_fields(rejected)["title"]) == (True, "Renamed")


def test_switching_views_keeps_unsaved_changes(admin):
    form = parse_form_fields(admin.browser.get(EDIT)) | {"title": "Renamed", "task.0.value": "max_steps = 30"}
    as_toml = parse_form_fields(admin.post_form(EDIT, **form, show="toml"))
    assert 'title = "Renamed"' in as_toml["source"]
    broken = admin.post_form(EDIT, **as_toml | {"source": "slug ="}, show="form")
    assert ("not valid TOML" in broken.text, parse_form_fields(broken)["source"]) == (True, "slug =")
    form_again = parse_form_fields(
        admin.post_form(EDIT, **as_toml | {"source": as_toml["source"] + "team_size = 4"}, show="form")
    )
    assert (form_again["title"], form_again["team_size"], form_again["task.0.value"]) == (
        "Renamed",
        "4",
        "max_steps = 30",
    )


@pytest.mark.parametrize("view", ["form", "toml"])
def test_a_later_save_does_not_revert_another_organisers_deadline(site, admin, view):
    site.save_challenge(make_challenge_toml("deadline = 2030-05-01"))
    stale_form = parse_form_fields(admin.browser.get(f"{EDIT}?view={view}"))
    site.save_challenge(make_challenge_toml("deadline = 2030-06-01"))
    own_edit = (
        {"title": "Renamed"} if view == "form" else {"source": stale_form["source"].replace('"Course"', '"Renamed"')}
    )
    preview = admin.post_form(EDIT, **stale_form | own_edit)
    assert "someone else has changed deadline" in preview.text
    apply_preview(admin, preview)
    assert (get_challenge(site).spec.title, get_challenge(site).spec.deadline.month) == ("Renamed", 6)


def test_only_new_tasks_or_seed_counts_resample_the_private_seeds(site, admin_cli):
    def save_and_get_scores(source):
        command = f"save-challenge {admin_cli.write_file('challenge.toml', source)}"
        version = get_challenge(site).version
        plan = admin_cli.run_rejected(command)
        assert ("final rank from 1 to not yet known" in plan, get_challenge(site).version) == (True, version)
        admin_cli.run(f"{command} --yes")
        site.run_worker()
        return admin_cli.get_grades("final_score", "final_rank"), "with the same private seeds" in plan

    for name, agent in (("right", make_wall_follower()), ("left", make_left_wall_follower())):
        site.add_user(name).score(agent)
    closed = make_challenge_toml(f"deadline = {datetime.now(UTC).isoformat()}")
    site.save_challenge(closed)
    published = admin_cli.get_grades("final_score", "final_rank")
    assert save_and_get_scores(f"{closed}limits = {{ wall_seconds = 99 }}") == (published, True)
    resampled, is_same = save_and_get_scores(closed.replace("public_seeds = 40", "public_seeds = 41"))
    assert (resampled != published, is_same) == (True, False)
    assert save_and_get_scores(closed) == (published, True)


def test_the_queue_page_omits_failures_of_an_old_version(site, admin):
    site.add_user("student-1").upload(make_wall_follower())
    site.run_worker(private=False)
    with site.app_context.open_session() as db, db.begin_write():
        db.execute(update(Run).where(Run.state == "queued").values(state="failed", error="It ran out of time"))
    assert "It ran out of time" in admin.browser.get("/admin").text
    site.save_challenge(make_challenge_toml("limits = { wall_seconds = 999 }"))
    assert "It ran out of time" not in admin.browser.get("/admin").text
