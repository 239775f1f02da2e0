"""Runs an expensive set-up of a site once, and gives later tests a copy of the resulting data."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from server_organiser import make_user_client

from gridarena.server.accounts import auth

_snapshots = {}


def populate_site(site, populate):
    """Leave a new `site` as `populate(site)` would. On PostgreSQL it calls `populate` every time."""
    engine, files = site.app_context.engine, site.app_context.settings.data / "files"
    if engine.name != "sqlite":
        populate(site)
        return
    is_new = populate not in _snapshots
    if is_new:
        populate(site)
        _snapshots[populate] = TemporaryDirectory()
    directory = Path(_snapshots[populate].name)
    with closing(sqlite3.connect(engine.url.database)) as database, closing(sqlite3.connect(directory / "db")) as copy:
        if is_new:
            database.backup(copy)
            shutil.copytree(files, directory / "files")
        else:
            copy.backup(database)
            shutil.copytree(directory / "files", files, dirs_exist_ok=True)


def sign_in(site, name):
    """Return a client of an existing user, with an API token and a browser session."""
    client = make_user_client(site, name)
    with site.app_context.open_session() as db:
        client.browser.get(f"/link/{auth.issue_token(db, auth.get_user(db, name), 'sign-in')}", follow_redirects=True)
    return client
