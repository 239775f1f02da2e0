"""An LTI 1.3 platform on loopback. It verifies the tool's signatures, and can be told to hang, refuse or lie."""

import secrets
import threading
import time
from contextlib import ExitStack
from datetime import datetime
from functools import cache
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

import route_crawler
from browsers import serve_site
from flask import Flask, abort, render_template_string, request
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet, RSAKey
from server_site import UserClient

CLAIM = "https://purl.imsglobal.org/spec/lti/claim/"
DEEP_LINKING_CLAIM = "https://purl.imsglobal.org/spec/lti-dl/claim/"
GRADE_CLAIM = "https://purl.imsglobal.org/spec/lti-ags/claim/endpoint"
ROSTER_CLAIM = "https://purl.imsglobal.org/spec/lti-nrps/claim/namesroleservice"
LEARNER, INSTRUCTOR = (
    f"http://purl.imsglobal.org/vocab/lis/v2/membership#{name}" for name in ("Learner", "Instructor")
)
_GRADE_SCOPES = [f"https://purl.imsglobal.org/spec/lti-ags/scope/{name}" for name in ("lineitem.readonly", "score")]
_ROSTER_SCOPE = "https://purl.imsglobal.org/spec/lti-nrps/scope/contextmembership.readonly"
_PAGE_SIZE = 2
_POST_PAGE = """<form method="post" action="{{ action }}">
{% for name, value in fields.items() %}<input type="hidden" name="{{ name }}" value="{{ value }}">{% endfor %}
</form><script>document.forms[0].submit()</script>"""


@cache
def get_key(name):
    return RSAKey.generate_key(2048, {"kid": name})


def make_member(name, /, role=LEARNER, **fields):
    defaults = {"user_id": f"id-{name}", "roles": [role], "email": f"{name}@example.org", "name": f"{name.title()} Lee"}
    return defaults | fields


TEACHER = make_member("teacher", INSTRUCTOR)


class FakeLtiPlatform:
    def __init__(self, site, tool_url="http://localhost"):
        self.site, self.tool_url = site, tool_url
        self.published_keys, self.signing_key = [get_key("first")], get_key("first")
        self.members, self.line_items = [], {}
        self.scores = {}
        """The gradebook: (score, maximum) by (line item's tag, user id)."""
        self.requests = []
        self.intercept = lambda: None
        """Called before each request. A return value other than None is the response."""
        self.tool_keys = None
        """If set, the tool's key set is not fetched again."""
        self._logins, self._token_scopes, self._timestamps = {}, {}, {}
        self._lock, self._stack = threading.Lock(), ExitStack()
        app = Flask(__name__)
        app.before_request(lambda: self.requests.append(request.path) or self.intercept())
        app.get("/keys/<_>", endpoint="keys")(lambda _: KeySet(self.published_keys).as_dict(private=False))
        app.get("/frame")(lambda: f'<iframe src="/open?{request.query_string.decode()}" width=600 height=500></iframe>')
        app.get("/open", endpoint="open")(self._open_tool)
        app.get("/authorize")(self._authorize)
        app.post("/return")(self._receive_deep_link)
        app.post("/token")(self._issue_token)
        app.get("/members")(self._list_members)
        app.get("/items")(self._list_line_items)
        app.post("/items/<int:item_id>/scores")(self._receive_score)
        self.url = self._stack.enter_context(serve_site(SimpleNamespace(app=app)))
        self.registration = {
            "name": "Campus",
            "issuer": self.url,
            "client_id": "client",
            "deployment_ids": "deployment, spare",
            "key_set_url": f"{self.url}/keys/{secrets.token_hex(4)}",  # The tool caches by URL, and ports are reused.
            "token_url": f"{self.url}/token",
            "authorization_url": f"{self.url}/authorize",
        }

    def close(self):
        self._stack.close()

    def add_line_item(self, tag):
        self.line_items[item_id := max(self.line_items, default=0) + 1] = tag
        return item_id

    def make_login(self, member, *, is_deep_linking=False, item_id=None, context="context", claims=None):
        """Return the parameters of a login request. `claims` override those of its ID token, and None removes one."""
        target_url = f"{self.tool_url}/lti/{'select' if is_deep_linking else 'launch'}"
        grade_service = {"scope": _GRADE_SCOPES, "lineitems": f"{self.url}/items"}
        defaults = {
            **{"iss": self.url, "aud": "client", "iat": int(time.time()), "exp": int(time.time()) + 300},
            **{"sub": member["user_id"], "email": member.get("email"), "name": member.get("name")},
            f"{CLAIM}roles": member["roles"],
            f"{CLAIM}lis": {"person_sourcedid": member.get("lis_person_sourcedid")},
            f"{CLAIM}ext": {"user_username": member.get("ext_user_username")},
            f"{CLAIM}version": "1.3.0",
            f"{CLAIM}deployment_id": "deployment",
            f"{CLAIM}target_link_uri": target_url,
            f"{CLAIM}context": {"id": context, "title": "Deep <RL>"},
            f"{CLAIM}message_type": "LtiDeepLinkingRequest" if is_deep_linking else "LtiResourceLinkRequest",
            f"{CLAIM}resource_link": {"id": "link"},
            f"{DEEP_LINKING_CLAIM}deep_linking_settings": {"deep_link_return_url": f"{self.url}/return", "data": "x"},
            ROSTER_CLAIM: {"context_memberships_url": f"{self.url}/members"},
            GRADE_CLAIM: grade_service,
        }
        if item_id:
            grade_service["lineitem"] = self._get_line_item_url(item_id)
            defaults[f"{CLAIM}custom"] = {"challenge": self.line_items[item_id]}
        self._logins[hint := secrets.token_hex(4)] = defaults | (claims or {})
        return {"iss": self.url, "client_id": "client", "login_hint": hint, "target_link_uri": target_url}

    def authorize(self, query):
        """Return the form that the browser posts to the tool."""
        assert (query["client_id"], query["redirect_uri"]) == ("client", f"{self.tool_url}/lti/launch")
        claims = {"nonce": query["nonce"]} | self._logins[query["login_hint"]]
        claims = {name: value for name, value in claims.items() if value is not None}
        id_token = jwt.encode({"alg": "RS256", "kid": self.signing_key.kid}, claims, self.signing_key)
        return {"id_token": id_token, "state": query["state"]}

    def begin_launch(self, client, member, **options):
        """Run the login in the browser of `client`, and return the launch form."""
        login = self.make_login(member, **options)
        response = client.browser.post("/lti/login", data=login)
        if response.status_code == 200:
            response = client.browser.get(f"/lti/start?{urlencode(login)}")
        return self.authorize(dict(parse_qsl(urlsplit(response.location).query)))

    def launch(self, member, client=None, **options):
        """Return the client, by default in a new browser, and the page that it ends on."""
        client = client or UserClient(self.site, None, None)
        return client, post_launch(client, self.begin_launch(client, member, **options))

    def link_course(self, organiser, course="term", **options):
        page = self.launch(TEACHER, organiser, **options)[1]
        return organiser.post_form(page.request.full_path, course=course)

    def verify(self, token, audience):
        keys = self.tool_keys or self.site.app.test_client().get("/lti/keys").json
        claims = jwt.decode(token, KeySet.import_key_set(keys)).claims
        expected = {"iss": {"value": "client"}, "aud": {"value": audience}, "exp": {}}
        jwt.JWTClaimsRegistry(**{name: {"essential": True} | rule for name, rule in expected.items()}).validate(claims)
        return claims

    def _open_tool(self):
        member = TEACHER if request.args["user"] == "teacher" else make_member(request.args["user"])
        item_id = request.args.get("item", type=int)
        login = self.make_login(member, is_deep_linking=item_id is None, item_id=item_id)
        return render_template_string(_POST_PAGE, action=f"{self.tool_url}/lti/login", fields=login)

    def _authorize(self):
        fields = self.authorize(request.args)
        return render_template_string(_POST_PAGE, action=request.args["redirect_uri"], fields=fields)

    def _receive_deep_link(self):
        [item] = self.verify(request.form["JWT"], self.url)[f"{DEEP_LINKING_CLAIM}content_items"]
        return f"Added assignment {self.add_line_item(item['custom']['challenge'])}"

    def _issue_token(self):
        try:
            self.verify(request.form["client_assertion"], f"{self.url}/token")
        except JoseError:
            abort(401)
        self._token_scopes[token := secrets.token_hex()] = request.form["scope"].split()
        return {"access_token": token, "token_type": "Bearer", "expires_in": 3600}

    def _require_scope(self, scope):
        if scope not in self._token_scopes.get(request.authorization.token, ()):
            abort(401)

    def _paginate(self, items):
        start = request.args.get("start", 0, type=int)
        next_link = f'<{request.base_url}>; rel="first", <{request.base_url}?start={start + _PAGE_SIZE}>; rel="next"'
        return items[start : start + _PAGE_SIZE], {"Link": next_link} if start + _PAGE_SIZE < len(items) else {}

    def _list_members(self):
        self._require_scope(_ROSTER_SCOPE)
        members, headers = self._paginate(self.members)
        return {"members": members}, headers

    def _get_line_item_url(self, item_id):
        return f"{self.url}/items/{item_id}?type_id=1"

    def _list_line_items(self):
        self._require_scope(_GRADE_SCOPES[0])
        return self._paginate(
            [{"id": self._get_line_item_url(key), "tag": tag} for key, tag in self.line_items.items()]
        )

    def _receive_score(self, item_id):
        self._require_scope(_GRADE_SCOPES[1])
        assert request.content_type == "application/vnd.ims.lis.v1.score+json"
        score = request.json
        assert (score["activityProgress"], score["gradingProgress"]) == ("Completed", "FullyGraded")
        key, timestamp = (self.line_items.get(item_id) or abort(404), score["userId"]), score["timestamp"]
        with self._lock:
            if key in self._timestamps and datetime.fromisoformat(timestamp) <= self._timestamps[key]:
                abort(409)
            self.scores[key] = score["scoreGiven"], score["scoreMaximum"]
            self._timestamps[key] = datetime.fromisoformat(timestamp)
        return "", 204


def post_launch(client, form):
    """Post `form`, and post it again from the tool's own page if that asks for it, as a browser does."""
    response = client.browser.post("/lti/launch", data=form, follow_redirects=True)
    for repost in route_crawler.parse_forms(response):
        if "is_repost" in repost.fields:
            response = client.browser.post(repost.action, data=repost.fields, follow_redirects=True)
    return response
