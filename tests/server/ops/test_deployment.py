"""The manual's nginx and systemd examples, with only their paths and ports changed, and the data directory's modes."""

import json
import re
import shutil
import subprocess
from urllib.parse import urljoin

import httpx2
import pytest
from installing import GRIDARENA, read_code_blocks
from server_agents import make_wall_follower
from server_proxy import needs_nginx, serve_behind_nginx
from server_site import PASSWORD

from gridarena.server.settings import Settings
from gridarena.server.storage.app_context import AppContext

PAGE = "docs/deployment.md"


@needs_nginx
@pytest.mark.parametrize("prefix", ["", "/arena"])
def test_the_site_works_behind_nginx(tmp_path, prefix):
    with (
        serve_behind_nginx(tmp_path, prefix, workers=1) as (server, tls_context),
        httpx2.Client(verify=tls_context, trust_env=False, follow_redirects=True, timeout=60) as browser,
    ):
        public_url = server.address
        account = json.loads(server.invoke("admin", "add-user", "student-1", "--json"))
        csrf_token = re.search(r'name="csrf_token" value="([^"]+)"', browser.get(account["password_link"]).text)[1]
        home = browser.post(account["password_link"], data={"csrf_token": csrf_token, "password": PASSWORD})
        assert (str(home.url), "student-1" in home.text) == (f"{public_url}/", True)
        assert all(cookie.secure for cookie in browser.cookies.jar)

        def upload(content):
            return browser.post(
                f"{public_url}/api/v1/challenges/empty-5x5/submissions?wait=60",
                headers={"Authorization": f"Bearer {account['token']}"},
                files={"checkpoint": ("model.onnx", content)},
                data={"agent": "onnx"},  # Otherwise an unreadable file would start the torch runtime.
            ).json()

        assert upload(bytes(3_000_000))["status"] == "failed", "nginx's own limit is 1 MB"
        scored = upload(make_wall_follower())
        assert (scored["status"], scored["url"]) == ("scored", f"{public_url}/submissions/{scored['id']}")
        links = set(re.findall(r'(?:href|src)="(/[^"]*)"', browser.get(scored["url"]).text))
        assert len(links) > 10
        for link in links:
            assert browser.get(urljoin(public_url, link)).status_code == 200, link


def test_contents_of_a_world_readable_data_directory_are_private(tmp_path):
    tmp_path.chmod(0o755)
    AppContext(Settings(data=tmp_path)).upgrade_database()
    assert {"files", "gridarena.db", "gridarena.db-lock"} < {path.name for path in tmp_path.iterdir()}
    assert not [path.name for path in tmp_path.iterdir() if path.stat().st_mode & 0o077]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = read_code_blocks(PAGE, "ini")[0].replace("/opt/gridarena/.venv/bin/gridarena", str(GRIDARENA))
    (path := tmp_path / "gridarena.service").write_text(unit)
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "gridarena.service" not in result.stderr
