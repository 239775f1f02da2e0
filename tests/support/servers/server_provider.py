"""An OpenID Connect provider on loopback that issues any claims that a test sets, and can send invalid responses."""

import threading
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

from flask import Flask, request
from joserfc import jwt
from joserfc.jwk import ECKey
from werkzeug.serving import make_server


class FakeOidcProvider:
    def __init__(self):
        self.claims, self.user_info = {}, {}
        """The claims of the ID token and of the UserInfo endpoint."""
        self.response_overrides = {}
        """The response to send at a path, in place of the valid one."""
        self.signs_user_info, self.extra_metadata = False, {}
        self.signing_key = self._key = ECKey.generate_key(auto_kid=True)
        app = Flask(__name__)
        app.before_request(lambda: self.response_overrides.get(request.path))
        app.get("/.well-known/openid-configuration")(self._get_metadata)
        app.get("/keys")(lambda: {"keys": [self._key.as_dict(private=False)]})
        app.post("/token")(self._issue_token)
        app.get("/user-info")(self._get_user_info)
        self._server = make_server("127.0.0.1", 0, app)
        self.address = self.issuer = f"http://127.0.0.1:{self._server.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    def approve(self, authorization_url):
        """Return the callback URL that the provider would redirect the browser to."""
        self.authorization_params = params = dict(parse_qsl(urlsplit(authorization_url).query))
        return f"{params['redirect_uri']}?{urlencode({'code': 'code', 'state': params['state']})}"

    def _get_metadata(self):
        return {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.address}/authorise",
            "token_endpoint": f"{self.address}/token",
            "userinfo_endpoint": f"{self.address}/user-info",
            "jwks_uri": f"{self.address}/keys",
            "id_token_signing_alg_values_supported": ["ES256"],
            "userinfo_signing_alg_values_supported": ["ES256"],
        } | self.extra_metadata

    def _issue_token(self):
        self.client_secrets = (
            request.authorization and request.authorization.password,
            request.form.get("client_secret"),
        )
        now, params = int(time.time()), self.authorization_params
        defaults = {"iss": self.issuer, "sub": "1", "aud": params["client_id"], "iat": now, "exp": now + 600}
        id_token = self._sign(defaults | {"nonce": params["nonce"]} | self.claims)
        return {"access_token": "token", "token_type": "Bearer", "id_token": id_token}

    def _get_user_info(self):
        assert request.authorization.token == "token"
        claims = {"sub": "1"} | self.user_info
        return (self._sign(claims), {"Content-Type": "application/jwt"}) if self.signs_user_info else claims

    def _sign(self, claims):
        return jwt.encode({"alg": "ES256", "kid": self._key.kid}, claims, self.signing_key)
