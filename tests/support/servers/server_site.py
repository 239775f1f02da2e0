"""An installation in the test process, with a worker that runs only when the test calls `Site.run_worker`."""

import copy
import io
import random
import re
from datetime import timedelta
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

from jinja2 import StrictUndefined
from server_agents import ROOM_ENV
from server_process import Server
from sqlalchemy import update

from gridarena.evaluator.sandbox import get_shared_sandbox
from gridarena.server.accounts import auth
from gridarena.server.competition import built_in, challenges, toml_edits
from gridarena.server.courses import enrolment, moves, teams
from gridarena.server.courses.plan import Plan
from gridarena.server.jobs import leases, run_queue
from gridarena.server.jobs.background import BackgroundExecutor, Workload
from gridarena.server.jobs.scheduling import Scheduler
from gridarena.server.jobs.worker import Worker
from gridarena.server.ops.job_kinds import JOB_KINDS
from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext
from gridarena.server.storage.database import SQLITE_FILE
from gridarena.server.storage.models import BackgroundJob, SiteValue, utc_now
from gridarena.server.web.app import create_app

API = "/api/v1"
PASSWORD = "correct horse battery"
_prototype_app = None


def make_challenge_toml(extra="", *, env=ROOM_ENV, public_seeds=40, visibility="public", baselines=False):
    return f"""
slug = "course"
title = "Course"
visibility = "{visibility}"
baselines = {str(baselines).lower()}
public_seeds = {public_seeds}
private_seeds = 60
tasks = [{{ env = "{env}" }}]
{extra}
"""


def format_time_in_hours(hours):
    return (utc_now() + timedelta(hours=hours)).isoformat()


@cache
def _get_migrated_database():
    """Return the bytes of a migrated SQLite file. The migrations take longer than most tests, so they run once."""
    with TemporaryDirectory() as directory:
        app_context = AppContext(Settings(data=directory, database_url=None))
        app_context.upgrade_database()
        app_context.close()
        return Path(directory, SQLITE_FILE).read_bytes()


def create_small_server(directory, **settings):
    """Return a server process that starts quickly, for a test that is not about a new installation."""
    site = Site(Settings(data=directory / "data"))
    site.add_light_built_in_challenges()
    site.app_context.close()
    return Server(directory, **{"workers": 1, "web_workers": 1, "preload_torch": False} | settings)


def _create_strict_app(app_context):
    """The type checker does not see templates, so an undefined name or attribute in one must fail the test."""
    app = create_app(app_context)
    app.jinja_env.undefined = StrictUndefined
    return app


def _create_test_app(app_context):
    """Return a shallow copy of one shared app, because compiling URL rules and templates dominates a short test."""
    global _prototype_app
    if app_context.settings.proxies:  # ProxyFix is bound to the app that it wraps.
        return _create_strict_app(app_context)
    if _prototype_app is None:
        _prototype_app = _create_strict_app(app_context)
    app = copy.copy(_prototype_app)
    app.extensions, app.config = app.extensions | {"app_context": app_context}, copy.copy(app.config)
    with app_context.open_session() as db:
        app.secret_key = db.get_one(SiteValue, "cookie_key").value
    return app


class Site:
    def __init__(self, settings):
        self.app_context = AppContext(settings, durable=False)
        database = settings.data / SQLITE_FILE
        if settings.database_url is None and not database.stat().st_size:
            database.write_bytes(_get_migrated_database())
        else:
            self.app_context.upgrade_database()
        self.app = _create_test_app(self.app_context)
        self.anonymous = UserClient(self, None, None)
        self.random = random.Random(0)

    def save_challenge(self, source):
        """A new challenge's secret is seeded, so that a test has the same private seeds in every run."""
        seeded_secrets = SimpleNamespace(token_hex=lambda: self.random.randbytes(32).hex())
        with self.app_context.open_session() as db, mock.patch.object(challenges, "secrets", seeded_secrets):
            challenges.save_challenge(self.app_context, db, source)

    def add_light_built_in_challenges(self):
        """Add them without baselines and with 2 private seeds, so that a server on this data starts idle."""
        for slug in built_in.SLUGS:
            source = (files(built_in) / f"{slug}.toml").read_text()
            self.save_challenge(toml_edits.apply_toml_edits(source, {"baselines": False, "private_seeds": 2}))

    def add_user(self, name, role="participant", *, team=None):
        with self.app_context.open_session() as db:
            user = auth.add_user(db, name, role=role)
            if team:
                with db.begin_write():
                    challenge = challenges.get_challenge(db, "course")
                    moves.move_user(
                        db, user, teams.find_team(db, challenge, team) or teams.add_team(db, challenge, team)
                    )
            client = UserClient(self, name, auth.issue_token(db, user))
            client.browser.get(f"/link/{auth.issue_token(db, user, 'sign-in')}", follow_redirects=True)
        return client

    def extend_deadline(self, name, until, slug="course"):
        with self.app_context.open_session() as db:
            holder = enrolment.resolve_member_or_team(db, challenges.get_challenge(db, slug), name)
            teams.set_extension(db, holder, until, Plan())

    def disqualify_team(self, team, reason, slug="course"):
        with self.app_context.open_session() as db:
            teams.set_disqualification(
                db, teams.find_team(db, challenges.get_challenge(db, slug), team), reason, Plan()
            )

    def run_worker(self, *, private=True, idle_jobs=False):
        worker = Worker(self.app_context, get_shared_sandbox())
        while worker.run_time_slice(is_burst=not private):
            pass
        self.run_jobs(idle_jobs=idle_jobs)

    def run_jobs(self, *, hours_ahead=0, idle_jobs=False):
        """Execute the due background jobs one by one. Those that are queued for the next `hours_ahead` become due."""
        with self.app_context.open_session() as db, db.begin_write():
            is_near = BackgroundJob.run_at.between(utc_now(), utc_now() + timedelta(hours=hours_ahead))
            db.execute(update(BackgroundJob).filter_by(state="queued").where(is_near).values(run_at=utc_now()))
        kinds = [kind for kind in JOB_KINDS if idle_jobs or kind.workload is not Workload.IDLE]
        executor = BackgroundExecutor(self.app_context, get_shared_sandbox(), kinds)
        while job := next(filter(None, map(executor.acquire_job, kinds)), None):
            job.execute()

    def claim_run(self, db, lease_time=timedelta(hours=1), **capabilities):
        """Lease and return the run that an idle worker with `capabilities` would start."""
        scheduler, capabilities = Scheduler(1024), run_queue.WorkerCapabilities(**capabilities)
        admission_filter = scheduler.get_admission_filter(is_burst=False)
        while job := scheduler.select_job(run_queue.get_queue_heads(db, admission_filter, capabilities)):
            if run := leases.acquire_run(db, "test", lease_time, job.priority_class, admission_filter, capabilities):
                return run
        return None

    def list_stored_files(self):
        return set(self.app_context.store.iter_digests())


class UserClient:
    def __init__(self, site, name, token):
        self.site, self.name, self.token = site, name, token
        self.browser = site.app.test_client()

    def request_api(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return self.site.app.test_client().open(API + path, method=method, headers=headers, **options)

    def get(self, path):
        response = self.request_api("GET", path)
        assert response.status_code == 200, response.text
        return response.json

    def upload(self, *contents, name="model.onnx", **fields):
        parts = [(io.BytesIO(content), name) for content in contents]
        return self.request_api("POST", "/challenges/course/submissions", data={"checkpoint": parts, **fields})

    def score(self, *contents, **fields):
        """Upload, run the worker, and return the submission."""
        response = self.upload(*contents, **fields)
        assert response.status_code in (200, 201), response.text
        self.site.run_worker()
        return self.get(f"/submissions/{response.json['id']}")

    def get_leaderboard(self, query=""):
        return self.get(f"/challenges/course/leaderboard?{query}")["entries"]

    def post_form(self, path, **fields):
        token = re.search(r'name="csrf_token" value="([^"]+)"', self.browser.get("/sign-in").text)[1]
        return self.browser.post(path, data={"csrf_token": token, **fields}, follow_redirects=True)
