"""A server behind nginx, configured as in the manual except for paths and ports."""

import re
import shutil
import ssl
import subprocess
from contextlib import contextmanager

import pytest
from installing import read_code_blocks
from server_process import wait_until
from server_services import create_certificate, find_free_port
from server_site import create_small_server

needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")


@contextmanager
def serve_behind_nginx(directory, prefix, **settings):
    """Yield the server, whose `address` is the public URL, and a TLS context that trusts nginx."""
    public, upstream = f"127.0.0.1:{find_free_port()}", f"127.0.0.1:{find_free_port()}"
    config = _read_site_config(prefix).replace("listen 443", f"listen {public}").replace("127.0.0.1:8000", upstream)
    settings |= {"bind": upstream, "public_url": f"https://{public}{prefix}", "proxies": 1, "preload_torch": False}
    with _run_nginx(directory, config) as tls_context, create_small_server(directory, **settings) as server:
        yield server, tls_context


def _read_site_config(prefix):
    config, changes = read_code_blocks("docs/deployment.md", "nginx")
    for line in changes.splitlines() if prefix else []:
        directive = re.match(r"\s*(proxy_set_header \S+|\w+)", line)[0]
        config = re.sub(rf"(?m)^{directive} .*", line, config)
    return config


@contextmanager
def _run_nginx(directory, config):
    certificate, _ = create_certificate(directory)
    temp_paths = "".join(f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main_config = (
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temp_paths} {config} }}"
    )
    (directory / "nginx.conf").write_text(main_config.replace("/etc/ssl", str(directory)))
    with subprocess.Popen(["nginx", "-p", directory, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until((directory / "pid").exists, 10)
            yield ssl.create_default_context(cafile=certificate)
        finally:
            process.terminate()
