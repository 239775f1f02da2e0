"""Requests every route of the URL map as every role, and searches the responses for another course's data.

Every private value of the course `other` contains a marker, and a hidden task's id is one. A route needs no entry
here: its arguments get values by their name or their converter, and its form is read from the page that renders it.
"""

import html
import io
import re
import zipfile
from unittest import mock
from urllib.parse import unquote

import pytest
import route_crawler
from lti_platform import CLAIM, GRADE_CLAIM, ROSTER_CLAIM, FakeLtiPlatform, make_member
from server_agents import make_spinning_agent, make_wall_follower
from server_organiser import AdminCli, get_team_id, get_user_id, make_members_challenge_toml, make_user_client
from server_site import Site, format_time_in_hours
from werkzeug.routing import Rule

from gridarena.server.accounts import auth
from gridarena.server.courses import permissions
from gridarena.server.settings import Settings
from gridarena.server.storage.models import Team, User
from gridarena.server.web import context, transfers

MARKERS = re.compile(r"zq(?:login|domain|mail|id|name|team|file|content)\d|Empty-8x8", re.IGNORECASE)
OTHER_ROSTER = """username,email,student id,name,team
zqlogin1,zqmail1@example.org,zqid1,Zqname1,Zqteam1
,guest@zqdomain2.example,zqid2,Zqname2,Zqteam1
zqlogin3,zqmail3@example.org,zqid3,Zqname3,Zqteam3
"""
"""The second student is also a guest in two public challenges, and the third is removed."""
PROBE_VALUES = ["zqlogin1", "zqmail3@example.org", "zqid1", "guest@zqdomain2.example", "other"]
PROBE_FILES = [
    b"",
    b"username,sid\nzqlogin1,7\nzqlogin3,8\n",
    b"email,sid\nx@example.org,zqid1\ny@example.org,zqid2\nz@example.org,zqid3\n",
    b"username,sid\nzqlogin1,zqid1\nzqlogin3,zqid3\n",
    b"email\nzqmail3@example.org\n",
    b"sid\nzqid2\n",
]
OUTSIDE_ROLES = ("anonymous", "unenrolled", "student", "LMS student", "organiser", "organiser without a course")
INSIDE_ROLES = ("other student", "other organiser", "admin")
_REJECTED_STATUSES = (401, 403, 404)


class TwoCourses:
    """`organiser` manages the course `own`, and `other organiser` the course `other`."""

    def __init__(self, directory):
        self.site = site = Site(Settings(data=directory / "data", database_url=None))
        admin_cli = AdminCli(site)
        self.users = {role: site.add_user(role, "organiser") for role in (*OUTSIDE_ROLES[4:], "other organiser")}
        self.users |= {"anonymous": site.anonymous, "admin": site.add_user("admin", "admin")}
        self.users |= {"unenrolled": site.add_user("unenrolled"), "student": site.add_user("student")}
        rules = f"team_size = 2\ndeadline = {format_time_in_hours(1)}\n"
        built_in = make_members_challenge_toml('attachments = "optional"', "built-in").replace("members", "public")
        site.save_challenge(built_in.replace("}]", '}, { env = "MiniGrid-Empty-8x8-v0", visibility = "hidden" }]'))
        site.save_challenge(
            make_members_challenge_toml(f'{rules}course = "own"', "own-task").replace("members", "public")
        )
        site.save_challenge(make_members_challenge_toml(f'{rules}course = "other"', "other-task"))
        admin_cli.run("save-course own --staff organiser")
        admin_cli.run("save-course other --staff 'other organiser'")
        admin_cli.enrol("username\nstudent\n", "--course own")
        admin_cli.enrol(OTHER_ROSTER, "--course other")
        admin_cli.run("remove zqlogin3 --course other --yes")
        self.users["other student"] = sign_in(site, "zqlogin1")
        for course in ("own", "other"):
            admin_cli.enrol("username\nshared\n", f"--course {course} --yes")
        self.users["LMS student"] = self._link_courses()

        guest = sign_in(site, "guest@zqdomain2.example")
        self._join_and_leave_team(guest, "own-task", "student")
        submission_ids = [
            self._upload(self.users["other student"], "other-task", make_wall_follower("zqcontent1"), "zqfile1.onnx"),
            self._upload(guest, "built-in", make_wall_follower("zqcontent2"), "zqfile2.onnx"),
            self._upload(guest, "own-task", make_wall_follower(), "model.onnx"),
            self._upload(self.users["student"], "own-task", make_spinning_agent(), "model.onnx"),
        ]
        site.run_worker()
        user_ids = [get_user_id(site, name) for name in ("zqlogin1", guest.name, "zqlogin3", "student")]
        self._marked_ids = tuple(user_ids[:3])
        values = {
            "slug": ["built-in", "own-task", "other-task"],
            "course": ["own", "other"],
            "user_id": user_ids,
            "team_id": [get_team_id(site, "Zqteam1", "other-task"), get_team_id(site, "guest", "own-task")],
            "submission_id": submission_ids,
            "name": ["zqfile1.onnx", "zqfile2.onnx", "zqfile3.pdf", "model.onnx"],
            "seed": [0],
            "filename": ["site.css"],
        }
        self._values = (values, sorted({*submission_ids, *user_ids}), ["other", "other-task", "zqlogin1"])
        self._query = f"?board=final&with={submission_ids[0]}&team={values['team_id'][0]}&course=other&find=zq&task=1"
        self._sessions = {role: self._start_session(client) for role, client in self.users.items()}
        self.snapshot = route_crawler.DataSnapshot(directory / "data", directory / "backup")
        self._credentials = self._get_marked_credentials()
        # An admin is shown every form. Markers are removed from its values, since an outsider does not have them.
        self._forms = route_crawler.collect_forms(site.app, self._get_pages("admin"))
        for form in (form for forms in self._forms.values() for form in forms.values()):
            form.fields = {name: MARKERS.sub("x", value) for name, value in form.fields.items()}

    def _link_courses(self):
        """Return a student of both courses who came from the LMS course of `own`. No LMS service is offered."""
        platform = FakeLtiPlatform(self.site)
        self.users["admin"].post_form("/admin/lms", **platform.registration)
        for course, name, title in (("other", "zqlogin1", "Zqname1"), ("own", "shared", "Own")):
            claims = {f"{CLAIM}context": {"id": course, "title": title}, ROSTER_CLAIM: None, GRADE_CLAIM: None}
            platform.link_course(self.users["admin"], course, claims=claims)
            email = "zqmail1@example.org" if course == "other" else None
            client, _ = platform.launch(make_member(name, email=email, ext_user_username=name), claims=claims)
        platform.close()
        client.token = re.search(r"ga_\w+", client.post_form("/account/tokens", label="").text)[0]
        assert client.get("/me")["name"] == "shared"
        return client

    def _join_and_leave_team(self, client, slug, team_name):
        """This writes the person's user name to the challenge's log."""
        with self.site.app_context.open_session() as db:
            team = db.get(Team, get_team_id(self.site, team_name, slug))
        assert "have joined" in client.post_form(f"/challenges/{slug}/team/join", code=team.invite_code).text
        assert "have left" in client.post_form(f"/challenges/{slug}/team/leave", team=team.id).text

    @staticmethod
    def _upload(client, slug, content, name):
        data = {"checkpoint": (io.BytesIO(content), name)}
        if slug == "built-in":
            data["attachment"] = (io.BytesIO(b"zqcontent3"), "zqfile3.pdf")
        return client.request_api("POST", f"/challenges/{slug}/submissions", data=data).json["id"]

    @staticmethod
    def _start_session(client):
        csrf_token = re.search(r'name="csrf_token" value="([^"]+)"', client.browser.get("/sign-in").text)[1]
        return client.browser.get_cookie("gridarena").value, csrf_token

    def _get_marked_credentials(self):
        return self.snapshot.fetch_rows(
            "SELECT users.id, email, password_hash, digest FROM users LEFT JOIN tokens ON user_id = users.id "
            f"WHERE users.id IN {self._marked_ids} ORDER BY users.id, digest"
        )

    def _get_paths(self):
        return route_crawler.generate_paths(self.site.app, *self._values)

    def _get_pages(self, role):
        return [self._send(role, "GET", path)[0] for method, _, path in self._get_paths() if method == "GET"]

    def _send(self, role, method, path, data=None, queries=()):
        """Return the response, followed by the pages that it redirects to and, for a preview, that Apply gives."""
        client, (cookie, csrf_token), token = self.site.app.test_client(), self._sessions[role], self.users[role].token
        client.set_cookie("gridarena", cookie)
        headers = {"Authorization": f"Bearer {token}"} if token else {}

        def send_form(path, data):
            data = route_crawler.encode_files(data) | {"csrf_token": csrf_token}
            return client.open(path, method=method, data=data, headers=headers, follow_redirects=True)

        if method == "GET":
            return route_crawler.get_with_queries(client, path, queries, headers=headers)
        if path.startswith("/api/"):
            return [client.open(path, method=method, json=data, headers=headers)]
        responses = [send_form(path, data)]
        for form in route_crawler.parse_forms(responses[0]):
            if form.confirmation:
                responses.append(send_form(form.action or path, form.fields | {"confirm": form.confirmation}))
        return responses

    def _generate_bodies(self, role, endpoint, path):
        if path.startswith("/api/"):
            yield from ({"name": value, "password": value, "options": {}} for value in PROBE_VALUES[:2])
        elif forms := self._forms.get(endpoint):
            probes = (PROBE_VALUES, PROBE_FILES) if role in OUTSIDE_ROLES else ([], PROBE_FILES[:2])
            yield from route_crawler.generate_form_data(forms.get(path) or next(iter(forms.values())), *probes)
        else:  # No page renders this form in the fixture's state, so it gets the fields of all others.
            all_forms = [form for forms in self._forms.values() for form in forms.values()]
            yield {name: value for form in all_forms for name, value in form.fields.items()}

    def _check(self, role, method, path, data=None):
        """Return the first response, and the markers that the request obtained without sending them."""
        responses = self._send(role, method, path, data, [self._query])
        if role in OUTSIDE_ROLES and self.snapshot.has_changed():
            assert self._get_marked_credentials() == self._credentials, (role, method, path, data)
            responses += self._send(role, "GET", "/admin/people") + self._send(role, "GET", "/admin/log")
        self.snapshot.restore()
        markers = set()
        for response in responses:
            assert response.status_code < 500, (role, method, path, data)
            assert response.headers["Cache-Control"] == "no-store" or path.startswith("/static/"), path
            markers |= find_markers(read_text(response))
        return responses[0], markers - find_markers(f"{path} {data}")

    def crawl_routes(self, role, endpoint_pattern=""):
        """Return, for each marker that `role` can obtain, one request that gives it."""
        requests = {}
        for method, endpoint, path in self._get_paths():
            if not re.match(endpoint_pattern, endpoint):
                continue
            response, markers = self._check(role, method, path, {})
            requests |= dict.fromkeys(markers, (method, path))
            is_rejected = response.status_code in _REJECTED_STATUSES or (response.request.path == "/sign-in" != path)
            if is_rejected or method == "GET":
                continue
            for data in filter(None, self._generate_bodies(role, endpoint, path)):  # The empty body was just sent.
                requests |= dict.fromkeys(self._check(role, method, path, data)[1], (method, path, data))
        return requests


def sign_in(site, name):
    client = make_user_client(site, name)
    with site.app_context.open_session() as db:
        client.browser.get(f"/link/{auth.issue_token(db, auth.get_user(db, name), 'sign-in')}")
    return client


def read_text(response):
    content = response.data
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    return unquote(html.unescape(f"{response.headers}{content.decode(errors='replace')}"))


def find_markers(text):
    return {marker.lower() for marker in MARKERS.findall(text)}


@pytest.fixture(scope="module")
def two_courses(tmp_path_factory):
    with mock.patch.object(transfers, "wait_until_finished"):  # No worker runs during the crawl.
        courses = TwoCourses(tmp_path_factory.mktemp("isolation"))
        yield courses
    courses.snapshot.close()
    courses.site.app_context.engine.dispose()


pytestmark = pytest.mark.xdist_group("isolation")


@pytest.mark.parametrize("role", OUTSIDE_ROLES)
def test_no_route_reveals_another_courses_data_or_fails(two_courses, role):
    assert two_courses.crawl_routes(role) == {}


@pytest.mark.parametrize("role", INSIDE_ROLES)
def test_no_route_fails_for_the_roles_that_may_read_the_markers(two_courses, role):
    expected = {"zqlogin1", "zqmail1", "zqdomain2", "zqteam1", "zqfile1", "zqcontent1"}
    if role != "other student":
        expected |= find_markers(OTHER_ROSTER) - {"zqteam3"}
    if role == "admin":
        expected |= {"zqfile2", "zqcontent2", "zqfile3", "zqcontent3", "empty-8x8"}
    assert two_courses.crawl_routes(role).keys() >= expected


def get_unmasked_details(self, user):
    return permissions.get_user_details(user)


@pytest.mark.parametrize(
    ("target", "replacement", "endpoint_pattern", "expected_marker"),
    [
        ("permissions.Permissions.get_details", get_unmasked_details, r"admin\.show_challenge", "zqid2"),
        ("courses.can_manage", lambda user, scope: user.is_organiser, r"api\.download", "zqcontent2"),
        ("rosters.matching._is_identity_proven", lambda *_: True, r"admin\.enrol_user", "zqname1"),
        ("rosters.matching.Access", mock.Mock(DETAILS=0), r"admin\.import_roster", "zqmail1"),
    ],
    ids=["a guest's details", "a challenge without a course", "adding one person", "a roster's preview"],
)
def test_the_crawl_detects_a_reintroduced_leak(two_courses, target, replacement, endpoint_pattern, expected_marker):
    with mock.patch(f"gridarena.server.courses.{target}", replacement):
        assert expected_marker in two_courses.crawl_routes("organiser", endpoint_pattern)


@pytest.mark.parametrize(("path", "expected_count"), [("/challenges/own-task", 2), ("/healthz", 1)])
def test_a_query_string_is_sent_to_the_routes_that_read_it(two_courses, path, expected_count):
    assert len(route_crawler.get_with_queries(two_courses.site.app.test_client(), path, ["?q=a"])) == expected_count


def test_a_new_route_is_crawled_without_being_listed(two_courses):
    def get_email(account_number):
        user = context.get_db().get(User, account_number)
        return (user and user.email) or ""

    app = two_courses.site.app
    url_map = type(app.url_map)([Rule("/new/<int:account_number>", endpoint="new", methods=["PUT"])])
    with mock.patch.object(app, "url_map", url_map), mock.patch.dict(app.view_functions, new=get_email):
        assert "zqmail1" in two_courses.crawl_routes("anonymous")
