"""Generates requests for every rule of the URL map, with form fields taken from the rendered pages."""

import io
import itertools
import re
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from html.parser import HTMLParser
from urllib.parse import urlsplit

from flask import request, request_finished
from werkzeug.exceptions import HTTPException

from gridarena.server.storage.database import SQLITE_FILE

_RULE_ARGUMENT = re.compile(r"<(?:(\w+)(?:\((.*?)\))?:)?(\w+)>")
_MAX_FIELDS_PROBED_SEPARATELY = 6


def generate_paths(app, values_by_argument, default_integers, default_strings):
    """Yield (method, endpoint, path) for every rule and every combination of its arguments' values."""
    adapter = app.url_map.bind("localhost")
    for rule in app.url_map.iter_rules():
        values = {}
        for converter, choices, name in _RULE_ARGUMENT.findall(rule.rule):
            if converter == "any":
                values[name] = re.findall(r"[\w-]+", choices)
            else:
                values[name] = values_by_argument.get(name, default_integers if converter == "int" else default_strings)
        for method, combination in itertools.product(
            sorted(rule.methods - {"HEAD", "OPTIONS"}), list(itertools.product(*values.values()))
        ):
            yield (
                method,
                rule.endpoint,
                adapter.build(rule.endpoint, dict(zip(values, combination, strict=True)), method),
            )


def get_with_queries(client, path, queries, **options):
    """Return the responses to GET `path` without a query string, and then with each of `queries`.

    If the first request never parses its query string, the others would repeat it exactly, and are not sent.
    """
    reads_query = []
    with request_finished.connected_to(lambda *_, **__: reads_query.append("args" in request.__dict__)):
        first = client.get(path, **options)
    return [first, *(client.get(path + query, **options) for query in queries if any(reads_query))]


@dataclass
class Form:
    action: str
    fields: dict = field(default_factory=dict)
    editable_names: list = field(default_factory=list)
    file_names: list = field(default_factory=list)
    confirmation: str | None = None


class _FormParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.forms, self._form, self._name = [], None, None

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        name, value, kind = attributes.get("name"), attributes.get("value") or "", attributes.get("type")
        if tag == "form":
            self._form = Form(attributes.get("action") or "")
            self.forms += [self._form] * (attributes.get("method", "").lower() == "post")
        elif self._form is None or name == "csrf_token":
            return
        elif tag == "option" and "selected" in attributes and self._name:
            self._form.fields[self._name] = value
        elif name == "confirm":
            self._form.confirmation = value
        elif name and kind == "file":
            self._form.file_names.append(name)
        elif name and tag != "button" and (kind != "checkbox" or "checked" in attributes):
            self._form.fields[name], self._name = value, name if tag != "input" else None
            self._form.editable_names += [name] * (kind != "hidden")

    def handle_data(self, data):
        if self._name and self.lasttag == "textarea":
            self._form.fields[self._name] += data.removeprefix("\r\n")

    def handle_endtag(self, tag):
        self._name = None if tag in ("select", "textarea") else self._name
        self._form = None if tag == "form" else self._form


def parse_forms(response):
    parser = _FormParser()
    if response.mimetype == "text/html":
        parser.feed(response.text)
    return parser.forms


def collect_forms(app, responses):
    """The POST forms of `responses`, by endpoint and then by path."""
    adapter, forms = app.url_map.bind("localhost"), defaultdict(dict)
    for response in responses:
        for form in parse_forms(response):
            path = urlsplit(form.action).path or response.request.path
            with suppress(HTTPException):
                forms[adapter.match(path, "POST")[0]].setdefault(path, form)
    return forms


def generate_form_data(form, probe_values, probe_files):
    """Yield the form as rendered, and then with each probe in its editable fields and its file fields."""
    yield dict(form.fields)
    names = form.editable_names
    groups = [[name] for name in names] if len(names) <= _MAX_FIELDS_PROBED_SEPARATELY else [names]
    for group, value in itertools.product(groups, probe_values):
        yield form.fields | dict.fromkeys(group, value)
    for name, content in itertools.product(form.file_names, probe_files):
        yield form.fields | {name: content}


def encode_files(data):
    return {name: (io.BytesIO(value), "upload") if isinstance(value, bytes) else value for name, value in data.items()}


class DataSnapshot:
    """A copy of a site's SQLite database and stored files, so that every write starts from the same state."""

    def __init__(self, data_directory, backup_directory):
        self._data_directory, self._backup_directory = data_directory, backup_directory
        shutil.copytree(data_directory, backup_directory, ignore=shutil.ignore_patterns(f"{SQLITE_FILE}*"))
        self._database, self._backup = sqlite3.connect(data_directory / SQLITE_FILE), sqlite3.connect(":memory:")
        self._database.execute("PRAGMA synchronous=OFF")
        self._database.backup(self._backup)
        self._version = self._get_version()

    def _get_version(self):
        return self._database.execute("PRAGMA data_version").fetchone()

    def has_changed(self):
        return self._get_version() != self._version

    def fetch_rows(self, statement):
        return self._database.execute(statement).fetchall()

    def restore(self):
        if self.has_changed():
            self._backup.backup(self._database)
            shutil.copytree(self._backup_directory, self._data_directory, dirs_exist_ok=True)
            self._version = self._get_version()

    def close(self):
        with closing(self._database), closing(self._backup):
            self.restore()
