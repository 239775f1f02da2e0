"""Runs the example course with a hidden variant, and prints as JSON the markers that each role can obtain.

It is a script, because plugins are found once in each process.
"""

import html
import io
import json
import re
import sys
from pathlib import Path
from urllib.parse import unquote

import route_crawler
from server_site import Site, format_time_in_hours

from gridarena.server.accounts import auth
from gridarena.server.competition import toml_edits
from gridarena.server.reports.personal_data import write_personal_data
from gridarena.server.settings import Settings

MARKERS = re.compile(r"ChasePursuit|chase_exam|speed\W+0\.35|max_steps\W+137|\b137 steps")
AGENT = """
import gc, importlib, sys
from pathlib import Path
from gridarena.plugins.api import Batch, Setup

def read_variant():
    found = [repr(value) for value in gc.get_objects() if isinstance(value, Setup)]
    found += [repr(value.spaces) for value in gc.get_objects() if isinstance(value, Batch)]
    found += [name for name in sys.modules if "exam" in name.split(".")[0]]
    for read in (lambda: importlib.import_module("gridarena_chase_" + "exam"), Path({source!r}[::-1]).read_text):
        try:
            found.append(repr(read()))
        except (ImportError, OSError):
            pass
    return found

class Agent:
    has_printed = False

    def act(self, observation):
        if not Agent.has_printed:
            Agent.has_printed = True
            print(read_variant())
        return 0
"""


def find_markers(text):
    return set(MARKERS.findall(unquote(html.unescape(text))))


def crawl_routes(site, client, submission_id, endpoint_prefix=""):
    values = {"slug": ["course"], "course": ["rl-intro"], "submission_id": [submission_id], "seed": [0]}
    headers, markers = {"Authorization": f"Bearer {client.token}"} if client.token else {}, set()
    queries = [f"?task={task}&wait=0&board=public&with={submission_id}" for task in (1, 2)]
    for method, endpoint, path in route_crawler.generate_paths(site.app, values, [1], ["x"]):
        if method == "GET" and endpoint.startswith(endpoint_prefix) and endpoint != "static":
            for response in route_crawler.get_with_queries(client.browser, path, queries, headers=headers):
                assert response.status_code < 500, path
                markers |= find_markers(response.get_data().decode(errors="replace"))
    return sorted(markers)


def export_personal_data(site, name):
    with site.app_context.open_session() as db:
        write_personal_data(site.app_context, db, auth.get_user(db, name), output := io.BytesIO())
    return output.getvalue().decode(errors="replace")


def main(challenge_path, variant_path):
    site = Site(Settings(data=Path("data")))
    edits = {"slug": "course", "visibility": "public", "baselines": False, "public_seeds": 2, "private_seeds": 2}
    source = toml_edits.apply_toml_edits(Path(challenge_path).read_text(), edits)
    site.save_challenge(source)
    student, admin = site.add_user("student"), site.add_user("admin", "admin")
    agent = AGENT.format(source=variant_path[::-1]).encode()
    submission = student.score(agent, name="agent.py", attachment=(io.BytesIO(b"%PDF"), "report.pdf"))
    assert submission["status"] == "scored", submission
    organiser_view = admin.get(f"/submissions/{submission['id']}")
    report = {
        "outputs": [task["output"] for key in ("result", "private_result") for task in organiser_view[key]["tasks"]]
    }
    closed = {"deadline": format_time_in_hours(0)}
    report["open"] = crawl_routes(site, student, submission["id"])
    site.save_challenge(toml_edits.apply_toml_edits(source, closed))
    report["closed"] = crawl_routes(site, student, submission["id"])
    report["anonymous"] = crawl_routes(site, site.anonymous, submission["id"])
    report["personal data"] = sorted(find_markers(export_personal_data(site, "student")))
    site.save_challenge(toml_edits.apply_toml_edits(source, closed | {"publish_variants": True}))
    report["published"] = crawl_routes(site, student, submission["id"], "challenge.")
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
