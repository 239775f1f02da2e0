"""The resources of one installation: its settings, database, file store and notifier."""

import secrets
import shutil
import time
from contextlib import suppress

from sqlalchemy.exc import ArgumentError, DatabaseError

from gridarena.server.errors import ApiError, ServiceUnavailable
from gridarena.server.settings import Settings
from gridarena.server.storage import database
from gridarena.server.storage.database import LOCK_SUFFIX, SQLITE_FILE, Db, create_database_engine
from gridarena.server.storage.files import DiskStore, RemoteStore, Store
from gridarena.server.storage.models import SiteValue
from gridarena.server.storage.notifications import Notifier, PipeNotifier


class AppContext:
    def __init__(self, settings: Settings, *, durable: bool = True) -> None:
        self.settings = settings
        self.scratch = settings.data / "scratch"
        try:
            # An existing data directory may be world-readable, so its entries get restrictive modes too.
            settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.scratch.mkdir(mode=0o700, exist_ok=True)
            for name in (SQLITE_FILE, SQLITE_FILE + LOCK_SUFFIX) if settings.database_url is None else ():
                (settings.data / name).touch(0o600)
            database_url = settings.database_url or database.get_sqlite_url(settings.data)
            storage_url = settings.storage_url
            self.engine = create_database_engine(database_url, durable=durable)
            self.store: Store = RemoteStore(storage_url) if storage_url else DiskStore(settings.data / "files")
            self.notifier = _open_notifier(settings)
        except OSError as error:
            raise ApiError(f"Cannot use {settings.data} as the data directory: {error.strerror}.") from None
        except ArgumentError:
            raise ApiError("Invalid database URL. The format is postgresql://USER:PASSWORD@HOST/NAME.") from None
        except ImportError as error:
            raise ApiError(f"These settings need `pip install 'gridarena[cluster]'`: {error}.") from None

    def open_session(self, actor: str = "command line") -> Db:
        return Db(self.engine, self.notifier, actor)

    def close(self) -> None:
        database.close_engine(self.engine)

    def clear_scratch(self) -> None:
        """Remove the scratch directories that killed workers left. No run lasts a day."""
        for directory in self.scratch.iterdir():
            with suppress(OSError):
                if directory.stat().st_mtime < time.time() - 24 * 3600:
                    shutil.rmtree(directory)

    def get_public_url(self, db: Db) -> str:
        """Return the base URL for links that are built outside a request."""
        stored_url = db.get(SiteValue, "address")
        return self.settings.public_url or (stored_url.value if stored_url else f"http://{self.settings.bind}")

    def upgrade_database(self) -> None:
        """Create or migrate the database."""
        try:
            with self.open_session() as db:
                database.migrate(db)
                with db.begin_write():
                    if db.get(SiteValue, "cookie_key") is None:
                        db.add(SiteValue(name="cookie_key", value=secrets.token_hex()))
        except DatabaseError as error:
            raise ServiceUnavailable(f"Cannot open the database at {self.engine.url}: {error.orig}") from None


def _open_notifier(settings: Settings) -> Notifier:
    if settings.broker_url is None:
        return PipeNotifier(settings.data / "pipes")
    from gridarena.server.storage.redis_notifications import RedisNotifier

    return RedisNotifier(settings.broker_url)
