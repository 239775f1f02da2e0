"""Drives `gridarena admin` and the admin forms."""

import csv
import html
import json
import re
import shlex
from contextlib import chdir
from functools import cache
from unittest.mock import patch

import pytest
import typer.main
from server_site import UserClient, make_challenge_toml
from typer.testing import CliRunner

from gridarena.cli import app
from gridarena.plugins.errors import GridArenaError
from gridarena.server.accounts import auth
from gridarena.server.competition import challenges
from gridarena.server.courses import teams
from gridarena.server.storage.app_context import AppContext

FIXED_ROOM_ENV = "MiniGrid-Empty-5x5-v0"
"""It has one initial state, so a score is the same on any seeds: 0.955 for `make_wall_follower`."""
_get_cached_group = cache(typer.main.get_group)


def make_members_challenge_toml(extra="", slug="course"):
    source = make_challenge_toml(extra, env=FIXED_ROOM_ENV, public_seeds=2, visibility="members")
    return source.replace('slug = "course"', f'slug = "{slug}"').replace(
        'title = "Course"', f'title = "{slug.title()}"'
    )


class AdminCli:
    def __init__(self, site):
        self.site, self.directory = site, site.app_context.settings.data.parent

    def _invoke(self, command):
        environment = self.site.app_context.settings.as_environment()
        # Checking for migrations and building the command tree each take longer than most commands.
        with (
            chdir(self.directory),
            patch.object(AppContext, "upgrade_database"),
            patch.object(typer.main, "get_group", _get_cached_group),
        ):
            result = CliRunner().invoke(app, ["admin", *shlex.split(command)], env=environment)
        if result.exception and not isinstance(result.exception, GridArenaError):
            raise result.exception
        return result

    def run(self, command):
        result = self._invoke(command)
        assert result.exit_code == 0, f"{result.output}{result.exception}"
        return result

    def run_rejected(self, command):
        """Run a command that must fail, and return its output and error message."""
        result = self._invoke(command)
        if result.exit_code == 0:
            pytest.fail(f"The command succeeded: {result.output}")
        return f"{result.output}{result.exception}"

    def write_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def make_import_command(self, roster, options="--challenge course"):
        """Write `roster` to a file, and return the command that imports it."""
        return f"import-roster {self.write_file('roster.csv', roster)} {options}"

    def enrol(self, roster, options="--challenge course"):
        """Import `roster`, and return the invitations by user name."""
        return {row["username"]: row for row in parse_csv(self.run(self.make_import_command(roster, options)).stdout)}

    def get_grades(self, *columns, of="--challenge course"):
        rows = json.loads(self.run(f"export gradebook {of} --json").stdout)
        return {
            row["username"]: tuple(row[name] for name in columns) if columns[1:] else row[columns[0]] for row in rows
        }

    def get_canvas_marks(self):
        rows = parse_csv(self.run("export canvas --challenge course").stdout)[1:]
        return {row["SIS Login ID"]: row["Course"] for row in rows}


def parse_csv(text):
    return list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))


def get_user_id(site, name):
    with site.app_context.open_session() as db:
        return auth.get_user(db, name).id


def get_team_id(site, name, slug="course"):
    with site.app_context.open_session() as db:
        return teams.find_team(db, challenges.get_challenge(db, slug), name).id


def make_user_client(site, name):
    with site.app_context.open_session() as db:
        return UserClient(site, name, auth.issue_token(db, auth.get_user(db, name)))


def parse_form_fields(page):
    """Return what a browser would send for the inputs of a page with one form, without any button."""
    fields = {}
    for tag in re.findall(r"<input [^>]*>", page.text):
        name, value = (re.search(rf'{key}="([^"]*)"', tag) for key in (" name", " value"))
        if name and ('type="checkbox"' not in tag or " checked" in tag):
            fields[name[1]] = html.unescape(value[1]) if value else "on" * ('type="checkbox"' in tag)
    for name, text in re.findall(
        r'<textarea [^>]*?name="([^"]+)"[^>]*>(?:\r\n)?(.*?)</textarea>', page.text, re.DOTALL
    ):
        fields[name] = html.unescape(text).replace("\n", "\r\n")
    for name, options in re.findall(r'<select [^>]*?name="([^"]+)"[^>]*>(.*?)</select>', page.text, re.DOTALL):
        selected = re.search(r'<option (?=[^>]*\bselected\b)[^>]*?value="([^"]*)"', options)
        fields[name] = html.unescape(selected[1]) if selected else ""
    fields.pop("csrf_token", None)
    return fields


def apply_preview(client, preview):
    """Press Apply on a preview."""
    digest = re.search(r'name="confirm" value="(\w+)"', preview.text)
    assert digest, preview.text
    return client.post_form(preview.request.path, **parse_form_fields(preview), confirm=digest[1])
