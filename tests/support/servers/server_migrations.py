"""Builds the schema of an earlier revision, for the tests of data migrations."""

from importlib.resources import files

from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData

from gridarena.server.storage.models import utc_now


def insert_record(connection, tables, table_name, **values):
    """Returns the new row's id."""
    statement = tables[table_name].insert().values(created_at=utc_now(), **values)
    return connection.execute(statement).inserted_primary_key[0]


def upgrade_schema(connection, revision):
    config, metadata = Config(), MetaData()
    config.set_main_option("script_location", str(files("gridarena.migrations")))
    config.attributes["connection"] = connection
    command.upgrade(config, revision)
    metadata.reflect(connection)
    return metadata.tables
