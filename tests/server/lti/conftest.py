from functools import cache
from itertools import count
from unittest import mock

import pytest
from lti_platform import FakeLtiPlatform
from server_agents import make_spinning_agent, make_wall_follower
from server_organiser import AdminCli, make_members_challenge_toml, make_user_client
from site_snapshots import populate_site

from gridarena.server.lti import keys

ROSTER = "username,email,name,sid\nann,ann@example.org,Ann Lee,1\nbob,bob@example.org,Bob Lee,2\ncat,,Cat Orr,3\n"


@cache
def generate_key(index, generate=keys._generate_key):
    return generate()


@pytest.fixture(autouse=True)
def cached_keys():
    """Generating an RSA key takes longer than most tests."""
    indices = count()
    with mock.patch.object(keys, "_generate_key", lambda: generate_key(next(indices))):
        yield


def add_courses(site):
    """In `term`, `course` is out of 10 points: `ann` has 9.55, `bob` has 0 and `cat` has no submission."""
    site.save_challenge(make_members_challenge_toml('course = "term"\npoints = 10'))
    site.save_challenge(make_members_challenge_toml('course = "other"', "other-task"))
    admin_cli = AdminCli(site)
    admin_cli.enrol(ROSTER, "--course term")
    admin_cli.enrol("username,email,name,sid\nzoe,zoe@example.org,Zoe Lee,9\n", "--course other")
    make_user_client(site, "ann").score(make_wall_follower())
    make_user_client(site, "bob").score(make_spinning_agent())


@pytest.fixture
def admin(site):
    populate_site(site, add_courses)
    return site.add_user("admin", "admin")


@pytest.fixture
def organiser(site, admin, admin_cli):
    client = site.add_user("organiser", "organiser")
    admin_cli.run("save-course term --staff organiser")
    return client


@pytest.fixture
def unlinked_platform(site, admin):
    platform = FakeLtiPlatform(site)
    assert "The platform is saved" in admin.post_form("/admin/lms", **platform.registration).text
    yield platform
    platform.close()


@pytest.fixture
def platform(unlinked_platform, organiser):
    assert "The course is linked" in unlinked_platform.link_course(organiser).text
    return unlinked_platform
