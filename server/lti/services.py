"""Opens a platform's client. It is imported on first use, since it needs the `lti` extra."""

from typing import TYPE_CHECKING

from gridarena.server.lti import keys
from gridarena.server.lti.platforms import check_extra_installed
from gridarena.server.storage.database import Db
from gridarena.server.storage.models import LtiPlatform

if TYPE_CHECKING:
    from gridarena.server.lti.client import PlatformClient


def open_client(db: Db, platform: LtiPlatform) -> PlatformClient:
    """Call it outside `begin_write()`. It releases the database connection, since requests to `platform` follow."""
    check_extra_installed()
    from gridarena.server.lti.client import PlatformClient

    client = PlatformClient(platform, keys.get_signing_key(db))
    db.release()
    return client
