from functools import partial
from unittest import mock

import pytest
from server_class import Cohort
from server_organiser import AdminCli
from server_services import POSTGRES, create_database
from server_site import Site, make_challenge_toml
from sqlalchemy import create_engine
from werkzeug.security import generate_password_hash
from write_lock_guard import forbid_network_calls_under_write_lock

from gridarena.server.accounts import auth
from gridarena.server.settings import Settings
from gridarena.server.storage import app_context
from gridarena.server.storage.database import Db, create_database_engine, migrate


@pytest.fixture(scope="session", autouse=True)
def shared_statement_cache():
    """SQLAlchemy compiles each statement anew for each engine, and every test has its own."""
    first_engine, compiled = create_engine("sqlite://"), {}
    first_engine.connect().close()

    def connect(*arguments, real=app_context.create_database_engine, **keywords):
        engine = real(*arguments, **keywords)
        if engine.name == "sqlite":
            engine.dialect = first_engine.dialect  # The dialect is part of the cache key.
            engine.update_execution_options(compiled_cache=compiled)
        return engine

    with mock.patch.object(app_context, "create_database_engine", connect):
        yield


@pytest.fixture(scope="session", autouse=True)
def cheap_password_hashing():
    """Lower scrypt's cost parameters. A server that a test starts as a process uses the real ones."""
    with mock.patch.object(auth, "generate_password_hash", partial(generate_password_hash, method="scrypt:256:8:1")):
        yield


@pytest.fixture(scope="session", autouse=True)
def write_lock_guard():
    with forbid_network_calls_under_write_lock():
        yield


@pytest.fixture(scope="session")
def postgresql_template():
    """The name of a migrated database. Copying it is quicker than migrating for each test."""
    with create_database() as url:
        engine = create_database_engine(url)
        with Db(engine, mock.Mock(), "tests") as db:
            migrate(db)
        engine.dispose()
        yield engine.url.database


@pytest.fixture(params=["sqlite", "postgresql"] if POSTGRES else ["sqlite"])
def database_url(request):
    if request.param == "sqlite":
        yield None
        return
    is_empty = request.node.get_closest_marker("empty_database")
    with create_database() if is_empty else create_database(request.getfixturevalue("postgresql_template")) as url:
        yield url


@pytest.fixture
def site(tmp_path, database_url):
    """A site with one public challenge, `course`."""
    site = Site(Settings(data=tmp_path / "data", database_url=database_url))
    site.save_challenge(make_challenge_toml())
    yield site
    site.app_context.engine.dispose()


@pytest.fixture
def admin_cli(site):
    return AdminCli(site)


@pytest.fixture(scope="session")
def scored_cohort(tmp_path_factory):
    return Cohort(Site(Settings(data=tmp_path_factory.mktemp("data"))))


@pytest.fixture
def cohort(scored_cohort):
    """Shared between tests: a test may add users, but must not change existing submissions."""
    scored_cohort.enter_phase("open")
    return scored_cohort
