import re
from pathlib import Path

import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from server_agents import make_wall_follower
from server_site import format_time_in_hours, make_challenge_toml

from gridarena.server.settings import ENV_PREFIX, Settings
from gridarena.server.spec import ChallengeSpec, LimitsSpec, QuotaSpec

DOCS = Path(__file__).parents[3] / "docs"
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
EXISTING_VALUES = {"slug": "course", "submission_id": 1, "seed": 3, "name": "model.onnx"}


def test_schemathesis_finds_no_server_error_or_schema_violation(site, monkeypatch):
    monkeypatch.setattr("gridarena.server.web.transfers.MAX_WAIT_SECONDS", 0)
    site.save_challenge(make_challenge_toml(f"deadline = {format_time_in_hours(1)}"))
    admin = site.add_user("admin", "admin")
    admin.score(make_wall_follower())
    schema = schemathesis.openapi.from_wsgi("/api/v1/openapi.json", site.app)
    schema.validate()
    succeeded = set()
    operations = sorted(
        (result.ok() for result in schema.get_all_operations()), key=lambda operation: operation.method == "delete"
    )
    for operation in operations:
        cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

        @settings(max_examples=12, suppress_health_check=list(HealthCheck))
        @given(cases, st.booleans())
        def call(case, is_generated):
            if not is_generated:
                case.path_parameters = {
                    name: EXISTING_VALUES.get(name, value) for name, value in case.path_parameters.items()
                }
            response = case.call_and_validate(headers={"Authorization": f"Bearer {admin.token}"}, checks=CHECKS)
            if response.status_code < 300:
                succeeded.add(case.operation.label)

        call()
    assert succeeded >= {operation.label for operation in operations if operation.method == "get"}


def test_the_manual_names_every_route_setting_or_key(site):
    paths = site.anonymous.get("/openapi.json")["paths"]
    routes = [
        re.sub(r"\{(?:submission_|token_)?(\w+)\}", lambda result: result[1].upper(), path.removeprefix("/api/v1"))
        for path in paths
    ]
    keys = [*ChallengeSpec.model_fields, *QuotaSpec.model_fields, *LimitsSpec.model_fields]
    for page, names in (
        ("api.md", routes),
        ("deployment.md", [ENV_PREFIX + name.upper() for name in Settings.model_fields]),
        ("challenges.md", keys),
    ):
        text = (DOCS / page).read_text()
        assert [name for name in names if f"{name}`" not in text] == []
