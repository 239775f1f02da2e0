"""Copies among a challenge's submissions, from the upload to the Manage tab and the export."""

import csv
import io
import pickle

import numpy as np
import pytest
import safetensors.numpy
from copied_agents import TAXI, solve_taxi
from server_site import Site, make_challenge_toml
from sqlalchemy import select

from gridarena.plugins.registry import get_registry
from gridarena.server.ops.backup import create_backup
from gridarena.server.settings import Settings
from gridarena.server.storage.models import BackgroundJob, StoredBehaviour

PLANNER = """
class Agent:
    def act(self, observation):
        rest, destination = divmod(observation, 4)
        cell, passenger = divmod(rest, 5)
        stops = [(0, 0), (0, 4), (4, 0), (4, 3)]
        target = stops[destination if passenger == 4 else passenger]
        row, column = divmod(cell, 5)
        if (row, column) == target:
            return 5 if passenger == 4 else 4
        if column != target[1]:
            return (2 if column < target[1] else 3) if row == 2 else int(row > 2)
        return int(row > target[0])
"""
RANDOM = "import random\nclass Agent:\n    def act(self, observation):\n        return random.randrange(6)\n"


@pytest.fixture(autouse=True)
def taxi_challenge(site):
    site.save_challenge(make_challenge_toml(env=TAXI, public_seeds=2).replace("seeds = 60", "seeds = 2"))


def make_table(seed):
    return solve_taxi(0.95) + np.random.default_rng(seed).normal(size=(500, 6))


def to_npy(values):
    np.save(buffer := io.BytesIO(), values)
    return buffer.getvalue()


def upload_all(site, **contents):
    clients = {name: site.add_user(name) for name in contents}
    for name, content in contents.items():
        is_code = isinstance(content, str)
        clients[name].upload(content.encode() if is_code else content, name="agent.py" if is_code else "table.npy")
    site.run_worker(idle_jobs=True)
    return clients


def export_rows(admin_cli):
    return list(csv.DictReader(io.StringIO(admin_cli.run("export similarity --challenge course").stdout)))


def list_pairs(admin_cli):
    return [(row["team_a"], row["team_b"]) for row in export_rows(admin_cli) if row["team_b"]]


def test_disguised_tables_are_flagged_for_organisers_only(site, admin_cli):
    table = make_table(0)
    copies = {"pickled": pickle.dumps(table), "doubled": to_npy(2 * table), "bare": to_npy(np.eye(6)[table.argmax(1)])}
    clients = upload_all(site, author=to_npy(table), other=to_npy(make_table(1)), **copies)
    clients["author"].upload(to_npy(3 * table), name="table.npy")
    site.run_worker()
    before = clients["author"].get_leaderboard(), clients["author"].get("/submissions/6")
    site.run_jobs(idle_jobs=True)
    assert (clients["author"].get_leaderboard(), clients["author"].get("/submissions/6")) == before

    assert list_pairs(admin_cli) == [
        *[("author", "pickled"), ("author", "doubled"), ("pickled", "doubled")],
        *[("author", "bare"), ("pickled", "bare"), ("doubled", "bare")],
    ]
    row = export_rows(admin_cli)[0]
    assert list(row) == ["team_a", "team_b", "submission_a", "submission_b", "similarity", "evidence"]
    assert (row["submission_a"], row["submission_b"], row["similarity"]) == ("1", "3", "1.0")
    assert "Submission 1 came first" in row["evidence"]
    admin = site.add_user("admin", "admin")
    section = admin.browser.get("/admin/challenges/course").text.partition("Possible copies")[2].split("</section>")[0]
    assert [name in section for name in ("author", *copies, "other (")] == [True] * 4 + [False]
    assert len(admin.browser.get("/admin/challenges/course/similarity.json").json) == 6
    assert clients["author"].browser.get("/admin/challenges/course/similarity.json").status_code == 403


def test_code_is_flagged_unless_it_is_trivial_or_the_organisers(site, admin_cli):
    renamed = "# My own work.\n" + PLANNER.replace("passenger", "rider")
    upload_all(site, author=PLANNER, renamer=renamed, lazy=RANDOM, idle=RANDOM)
    assert list_pairs(admin_cli) == [("author", "renamer")]
    assert "The same code" in export_rows(admin_cli)[0]["evidence"]
    admin = site.add_user("admin", "admin")
    starter_id = admin.upload(PLANNER.encode(), name="starter.py").json["id"]
    site.run_worker(idle_jobs=True)
    assert list_pairs(admin_cli) == []
    assert "2 teams. It is a baseline or a starter file" in admin.browser.get("/admin/challenges/course").text
    admin.post_form(f"/submissions/{starter_id}/hide", reason="Not a starter file")
    assert list_pairs(admin_cli) == [("author", "renamer")]


def test_converged_tables_baselines_and_starter_files_are_not_flagged(site, admin_cli):
    shipped, starter = get_registry().get_agent("tabular").weights[TAXI], make_table(0)
    values, converged = safetensors.numpy.load_file(shipped)["values"], to_npy(solve_taxi(0.9))
    site.add_user("admin", "admin").upload(to_npy(starter), name="starter.npy")
    baselines = {"shipped": shipped.read_bytes(), "scaled": to_npy(2 * values), "saved": to_npy(values)}
    starters = {"starter-1": to_npy(2 * starter), "starter-2": to_npy(np.eye(6)[starter.argmax(axis=1)])}
    upload_all(site, solver=converged, planner=converged, **baselines, **starters)
    rows = export_rows(admin_cli)
    assert [(row["team_a"], row["team_b"]) for row in rows] == [("solver", ""), ("planner", "")]
    assert "converged to the optimal values" in rows[0]["evidence"]


def test_the_evidence_survives_pruning_and_a_backup_but_not_erasure(site, admin_cli, tmp_path):
    clients = upload_all(site, author=to_npy(make_table(0)), copier=to_npy(2 * make_table(0)))
    clients["copier"].score(to_npy(solve_taxi(0.9)), name="table.npy")
    assert "files of 1 submissions" in admin_cli.run("prune --keep 0 --include-open").stdout
    create_backup(site.app_context, tmp_path / "backup")
    backup = Site(Settings(data=tmp_path / "backup", database_url=None))
    rows = backup.add_user("admin", "admin").browser.get("/admin/challenges/course/similarity.json").json
    backup.app_context.close()
    assert [(row["team_a"], row["team_b"]) for row in rows] == list_pairs(admin_cli) == [("author", "copier")]
    admin_cli.run("erase-person copier --yes")
    site.run_jobs(idle_jobs=True)
    assert list_pairs(admin_cli) == []
    with site.app_context.open_session() as db:
        assert db.scalars(select(StoredBehaviour.submission_id)).all() == [1]
        assert db.scalars(select(BackgroundJob)).all() == []
