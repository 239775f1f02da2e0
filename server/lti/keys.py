"""The site's RSA keys, which sign deep linking responses and access token requests.

The key set holds the next key, the signing key and the previous one. A platform that has cached the set therefore
knows the key that a rotation activates, and still accepts a message that was signed just before it.
"""

import json
from typing import Any, NamedTuple

from joserfc.jwk import RSAKey

from gridarena.server.storage.database import Db
from gridarena.server.storage.models import SiteValue

_SITE_VALUE_NAME = "lti_keys"


class KeyPair(NamedTuple):
    key_id: str
    """The RFC 7638 thumbprint, which is also the `kid` that pylti1p3 derives."""
    private_pem: str
    public_pem: str


def _load_keys(db: Db) -> list[KeyPair]:
    """Return the keys, newest first."""
    stored = db.get(SiteValue, _SITE_VALUE_NAME)
    return [KeyPair(*fields) for fields in json.loads(stored.value)] if stored else []


def _generate_key() -> KeyPair:
    key = RSAKey.generate_key(2048)
    return KeyPair(key.thumbprint(), key.as_pem(private=True).decode(), key.as_pem(private=False).decode())


def ensure_keys(db: Db) -> None:
    if not _load_keys(db):
        new_keys = [_generate_key(), _generate_key()]
        with db.begin_write():
            if not _load_keys(db):
                db.add(SiteValue(name=_SITE_VALUE_NAME, value=json.dumps(new_keys)))


def get_signing_key(db: Db) -> KeyPair:
    """The keys exist once a platform has been registered."""
    return _load_keys(db)[1]


def get_public_key_set(db: Db) -> dict[str, Any]:
    return {
        "keys": [
            RSAKey.import_key(key.public_pem).as_dict() | {"kid": key.key_id, "alg": "RS256", "use": "sig"}
            for key in _load_keys(db)
        ]
    }


def rotate_keys(db: Db, signing_key_id: str) -> None:
    """Replace the signing key if it is still `signing_key_id`, so that a repeated form rotates once."""
    new_key = _generate_key()
    with db.begin_write():
        if (old_keys := _load_keys(db)) and get_signing_key(db).key_id == signing_key_id:
            db.get_one(SiteValue, _SITE_VALUE_NAME).value = json.dumps([new_key, *old_keys[:2]])
            db.log(None, "Rotated the LTI keys")
