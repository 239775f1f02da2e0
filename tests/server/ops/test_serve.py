"""A `gridarena serve` process on a new data directory, used as a new user would."""

import json
import re
import shlex
import socket
import sqlite3
import subprocess
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import onnx
import pytest
from checkpoints import DOORKEY, export_onnx, make_course_mlp
from server_agents import make_spinning_agent, make_wall_follower
from server_process import Server, wait_until
from server_site import PASSWORD, make_challenge_toml

from gridarena.client import Client
from gridarena.plugins.checkpoint import find_checkpoint_files
from gridarena.plugins.registry import get_registry
from gridarena.server.competition import built_in
from gridarena.server.errors import ApiError
from gridarena.server.jobs.run_queue import PRIVATE_PRIORITY
from gridarena.server.ops import serving
from gridarena.server.settings import Settings
from gridarena.server.web import transfers

# No test here reads a private result, and 10,000 private episodes for each baseline would keep both workers busy.
CANCEL_PRIVATE_RUNS = f"""
CREATE TRIGGER cancel_private_run AFTER INSERT ON runs WHEN NEW.priority = {PRIVATE_PRIORITY}
BEGIN UPDATE runs SET state = 'cancelled' WHERE id = NEW.id; END;
UPDATE runs SET state = 'cancelled' WHERE priority = {PRIVATE_PRIORITY} AND state = 'queued';
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has default settings."""
    with Server(tmp_path_factory.mktemp("server")) as server:
        with closing(sqlite3.connect(server.data / "gridarena.db", timeout=30)) as database:
            database.executescript(CANCEL_PRIVATE_RUNS)
        yield server


@pytest.fixture(scope="module")
def token(server):
    return server.add_user("newcomer")


@pytest.fixture(scope="module")
def external_weights_model(tmp_path_factory):
    """The path of an ONNX model whose weights are in `model.onnx.data`."""
    directory = tmp_path_factory.mktemp("model")
    model = onnx.load(export_onnx(make_course_mlp(), directory / "whole.onnx"))
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def submission(server, token, external_weights_model):
    options = ["--server", server.address, "--token", token, "--challenge", "doorkey-6x6", "--option", "scale=1"]
    return json.loads(server.run("submit", external_weights_model, "--json", *options).stdout)


@pytest.fixture(scope="module")
def login(server, tmp_path_factory):
    """Runs `gridarena login`, and returns the output of a first `submit`, which uses the saved credentials."""
    link = json.loads(server.invoke("admin", "add-user", "[bold]typist", "--json"))["password_link"]
    with httpx2.Client(trust_env=False) as browser:
        csrf_token = re.search(r'name="csrf_token" value="([^"]+)"', browser.get(link).text)[1]
        browser.post(link, data={"csrf_token": csrf_token, "password": PASSWORD})
    server.run("login", "--server", server.address, input=f"[bold]typist\n{PASSWORD}\n", start_new_session=True)
    (path := tmp_path_factory.mktemp("login") / "model.onnx").write_bytes(make_wall_follower())
    return server.invoke("submit", path, "--challenge", "empty-5x5")


def begin_upload(server, token, length):
    address = urlsplit(server.address)
    connection = socket.create_connection((address.hostname, address.port), timeout=30)
    connection.sendall(
        f"POST /api/v1/challenges/doorkey-6x6/submissions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Authorization: Bearer {token}\r\nContent-Length: {length}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="checkpoint"; filename="model.onnx"\r\n\r\nthe start'.encode()
    )
    return connection


def read_response(connection):
    return connection.makefile("rb").read()


def test_default_address_is_loopback():
    assert Settings().bind.startswith("127.0.0.1:")


def test_printed_curl_command_gets_a_score(server):
    curl = shlex.split(re.search("curl .*", server.log.read_text())[0])
    scored = json.loads(subprocess.run([*curl, "--noproxy", "*"], capture_output=True, check=True).stdout)
    assert scored["result"]["mean_return"] > 0.96


def test_printed_link_signs_in_once(server):
    link = re.search(r"http\S+/link/\S+", server.log.read_text())[0]
    with httpx2.Client(follow_redirects=True, trust_env=False) as browser:
        assert "signed in" in browser.get(link).text
        assert browser.get(f"{server.address}/admin").url.path == "/admin"
        assert browser.get(link).status_code == 404


def test_first_challenge_has_the_default_seeds(server):
    task = server.http.get("/api/v1/challenges/doorkey-6x6").json()["tasks"][0]
    assert task["env"] == DOORKEY
    assert (task["public_seeds"], task["private_seed_count"]) == ({"start": 0, "stop": 1000}, 10_000)


@pytest.mark.parametrize("slug", built_in.SLUGS)
def test_built_in_challenge_has_evaluated_baselines(server, slug):
    def get_baseline_names():
        entries = server.http.get(f"/api/v1/challenges/{slug}/leaderboard").json()["entries"]
        return {entry["team"] for entry in entries if entry["baseline"]}

    env = server.http.get(f"/api/v1/challenges/{slug}").json()["tasks"][0]["env"]
    expected = {"random", *(name for name, agent in get_registry().agents.items() if env in agent.weights)}
    wait_until(lambda: get_baseline_names() == expected)


def test_submit_includes_the_weights_file(submission):
    assert len(submission["files"]) == 2


def test_reproduce_command_gives_the_servers_score(server, submission, external_weights_model):
    arguments = shlex.split(submission["reproduce"])[1:]
    local = json.loads(server.run(*arguments, "--json", cwd=external_weights_model.parent).stdout)
    assert local["mean_return"] == submission["result"]["mean_return"] > 0.96


def test_renamed_files_get_the_same_score(server, token, submission, external_weights_model):
    files = [
        ("checkpoint", (new_name, external_weights_model.with_name(name).read_bytes()))
        for new_name, name in (("a", "model.onnx.data"), ("b", "model.onnx"))
    ]
    response = server.http.post(
        "/api/v1/challenges/doorkey-6x6/submissions?wait=60", files=files, headers={"Authorization": f"Bearer {token}"}
    )
    assert response.json()["result"]["mean_return"] == submission["result"]["mean_return"]


def test_evaluate_applies_the_challenges_rules(server, tmp_path):
    (tmp_path / "tables.toml").write_text(make_challenge_toml('agents = ["table"]').replace('"course"', '"tables"'))
    server.invoke("admin", "save-challenge", tmp_path / "tables.toml")
    (path := tmp_path / "model.onnx").write_bytes(make_wall_follower())
    options = ["--challenge", "tables", "--server", server.address]
    assert "The challenge accepts table" in server.run("evaluate", path, *options, check=False).stderr
    assert "Mean return" in server.run("evaluate", "random", *options).stdout


def test_submit_uses_the_saved_login(login):
    assert "0.9550000" in login


def test_status_lists_the_submission(server, login):
    assert re.search(r"scored +0\.9550", server.invoke("status"))


def test_leaderboard_marks_the_users_team(server, login):
    assert re.search(r"1 +1-\d +\[bold\]typist \(you\) +0\.9550", server.invoke("leaderboard"))


def test_submit_names_a_truncated_file(server, login, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(make_wall_follower()[:999])
    assert "model.onnx" in server.run("submit", path, check=False).stderr


def test_misspelt_challenge_gets_a_suggestion(server, login):
    assert "Did you mean empty-5x5" in server.invoke("leaderboard", "--challenge", "empty5x5", check=False)


def test_command_that_submit_suggests_prints_the_diagnosis(server, tmp_path):
    (tmp_path / "model.onnx").write_bytes(make_spinning_agent())
    credentials = ("--server", server.address, "--token", server.add_user("diagnosed"))
    output = server.invoke("submit", tmp_path / "model.onnx", "--challenge", "empty-5x5", *credentials)
    command = output.rpartition("To see why it fails: gridarena ")[2].split()
    assert "kept turning on the spot" in server.invoke(*command, *credentials)


def test_oversized_upload_is_rejected_before_its_body_is_sent(server, token):
    with begin_upload(server, token, length=101_000_000) as connection:
        assert b"the limit is 100 MB" in read_response(connection)
    assert "the limit is 100 MB" in server.upload(token, bytes(101_000_000)).json()["error"]


def test_stalled_uploads_have_no_effect_on_the_site(server):
    token = server.add_user("stalling")
    with ExitStack() as stack:
        count = 2 * transfers.THREAD_COUNT + 1
        stalled = [stack.enter_context(begin_upload(server, token, length=5000)) for _ in range(count)]
        assert server.http.get("/challenges/doorkey-6x6", timeout=30).status_code == 200
        for connection in stalled:
            connection.shutdown(socket.SHUT_WR)
        assert {read_response(connection)[9:12] for connection in stalled} == {b"400", b"503"}
    headers = {"Authorization": f"Bearer {token}"}
    assert server.http.get("/api/v1/challenges/doorkey-6x6/submissions", headers=headers).json()["total"] == 0


def test_long_poll_returns_at_its_timeout(site):
    student = site.add_user("student-1")
    student.upload(make_spinning_agent())
    assert student.get("/submissions/1?wait=0.05")["status"] == "queued"


def test_long_poll_returns_immediately_when_too_many_wait(site, monkeypatch):
    student = site.add_user("student-1")
    student.upload(make_spinning_agent())
    monkeypatch.setattr(transfers, "_waiters", threading.BoundedSemaphore(0))
    monkeypatch.setattr(transfers, "MAX_WAIT_SECONDS", 10**6)
    assert student.get("/submissions/1?wait=1000000")["status"] == "queued"


def test_data_directory_that_the_sandbox_can_read_is_rejected():
    with pytest.raises(ApiError, match="Uploaded code could read"):
        serving.check_confinement(Settings(data=Path(pytest.__file__).parent / "data"))


def test_serving_without_a_sandbox_requires_trust_uploads(tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "get_unconfined_reason", lambda: "the sandbox needs Linux")
    with pytest.raises(ApiError, match=r"needs Linux.*--trust-uploads"):
        serving.serve(Settings(data=tmp_path))
    serving.check_confinement(Settings(data=tmp_path, trust_uploads=True))


def test_port_in_use_is_reported(server, tmp_path):
    bind = urlsplit(server.address).netloc
    assert "already in use" in server.invoke("serve", "--bind", bind, "--data", tmp_path, check=False)


def test_doctor_reports_every_component_as_healthy(server):
    components = re.findall(r"^ok +(\w+)", server.invoke("doctor"), re.MULTILINE)
    assert components == ["sandbox", "gpu", "plugins", "database", "store", "broker"]


def test_real_course_files_give_their_known_episodes_over_http(server, token, real_checkpoints):
    manifest = json.loads((real_checkpoints / "expected.json").read_text())
    expected_by_name = {name: expected for name, expected in manifest.items() if name.startswith("course/")}
    assert expected_by_name
    with closing(Client(server.address, token)) as client:
        for name, expected in expected_by_name.items():
            files, steps, options = find_checkpoint_files(real_checkpoints / name), expected.get("steps"), []
            slug = expected["env"].removeprefix("MiniGrid-").removesuffix("-v0").lower()
            # The built-in challenges' `assume` options are correct only for the untrained model.
            if expected.get("asks") and name != "course/untrained.onnx":
                unresolved = client.submission(client.submit(slug, files)["id"], wait=60)
                assert (unresolved["result"], bool(unresolved["candidates"])) == (None, True), name
                options = [json.dumps(expected["options"])]
            submission_id = client.submit(slug, files, options=options)["id"]
            assert client.submission(submission_id, wait=60)["status"] == ("scored" if steps else "failed"), name
            if steps:
                page = server.http.get(f"/api/v1/submissions/{submission_id}/episodes?limit={len(steps)}").json()
                assert [episode["steps"] for episode in page["episodes"]] == steps, name
