"""A course with two challenges, a roster and scored uploads, for the tests of copying, deleting and erasing."""

import io
import re
from functools import cache

from server_agents import make_left_wall_follower, make_wall_follower
from server_organiser import AdminCli, make_members_challenge_toml, make_user_client
from server_site import format_time_in_hours
from site_snapshots import populate_site, sign_in

from gridarena.server.accounts import auth

ROSTER = """username,email,student id,name,team
s1,s1@example.org,1001,Student One,Red
s2,s2@example.org,1002,Student Two,Red
s3,s3@example.org,1003,Student Three,Blue
"""


def cache_site_state(populate):
    """Turn `populate(site, admin_cli, *args)` into a function of `(site, *args)` that uses `populate_site`."""
    bind_args = cache(lambda *args: lambda site: populate(site, AdminCli(site), *args))
    return lambda site, *args: populate_site(site, bind_args(*args))


@cache_site_state
def _populate_course(site, admin_cli, roster):
    with site.app_context.open_session() as db:
        auth.add_user(db, "lecturer", role="organiser")
    admin_cli.run("save-course autumn --title Autumn --staff lecturer")
    rules = f'course = "autumn"\ndeadline = {format_time_in_hours(24)}'
    site.save_challenge(make_members_challenge_toml(rules, "lab"))
    site.save_challenge(make_members_challenge_toml(f"{rules}\nteam_size = 3\nweight = 3", "project"))
    admin_cli.enrol(roster, "--course autumn")


@cache_site_state
def _populate_scored_course(site, admin_cli):
    _populate_course(site, ROSTER)
    upload_and_score(site, "s1", "lab", make_wall_follower("lab"))
    upload_and_score(site, "s2", "project", make_wall_follower("project"))
    upload_and_score(site, "s3", "project", make_left_wall_follower())


def create_course(site, roster=ROSTER):
    """Create `autumn` with `lab`, for individuals, and `project`, for teams. Return its organiser's client."""
    _populate_course(site, roster)
    return sign_in(site, "lecturer")


def create_scored_course(site):
    """As `create_course`. s1 has 95.5 in `lab`, Red has 95.5 in `project`, and s3 has 89.2 there."""
    _populate_scored_course(site)
    return sign_in(site, "lecturer")


def send_upload(client, slug, content, file_name="model.onnx"):
    data = {"checkpoint": (io.BytesIO(content), file_name)}
    return client.request_api("POST", f"/challenges/{slug}/submissions", data=data)


def upload_and_score(site, user_name, slug, content, file_name="model.onnx"):
    """Return the id of the submission, after its runs have ended."""
    response = send_upload(make_user_client(site, user_name), slug, content, file_name)
    assert response.status_code == 201, response.text
    site.run_worker()
    return response.json["id"]


def get_marks(admin_cli, course="autumn", slugs=("lab", "project")):
    return admin_cli.get_grades(*(f"{slug}_marks" for slug in slugs), "total", of=f"--course {course}")


def get_notices(page):
    return " ".join(re.findall(r'<p class="notice[^>]*>(.*?)</p>', page.text, re.DOTALL))
