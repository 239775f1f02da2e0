import io
import zipfile

import pytest
from browsers import serve_site
from server_agents import make_spinning_agent, make_wall_follower
from server_organiser import make_members_challenge_toml, parse_csv
from server_site import format_time_in_hours
from sqlalchemy import update
from typer.testing import CliRunner

import gridarena
from gridarena.cli import app
from gridarena.server.ops.backup import create_backup
from gridarena.server.storage.files import compute_digest
from gridarena.server.storage.models import Submission

AGENT = make_wall_follower()


def save_challenge(site, extra="", attachments="required"):
    source = make_members_challenge_toml(f'team_size = 2\nattachments = "{attachments}"\n{extra}')
    site.save_challenge(source.replace("members", "public"))


def make_report(content=b"first", name="report.pdf"):
    return io.BytesIO(content), name


def download_report(client, submission_id, name="report.pdf"):
    return client.request_api("GET", f"/submissions/{submission_id}/files/{name}")


def read_archive(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def is_stored(site, content):
    return compute_digest(io.BytesIO(content)) in site.list_stored_files()


@pytest.fixture
def student(site):
    save_challenge(site)
    return site.add_user("student", team="Team/1")


def test_a_report_is_stored_and_served_only_as_a_download_to_its_team(site, student):
    parts = [make_report(b"<script>", "report.html"), (io.BytesIO(AGENT), "agent.onnx")]
    submission = student.score(checkpoint=parts, attachment=make_report(name="curves.png"))
    assert (submission["status"], [file["name"] for file in submission["files"]]) == ("scored", ["agent.onnx"])
    assert [file["name"] for file in submission["attachments"]] == ["curves.png", "report.html"]
    response = download_report(student, submission["id"], "report.html")
    assert (response.data, response.mimetype) == (b"<script>", "application/octet-stream")
    assert response.headers["Content-Disposition"].startswith("attachment")
    other = site.add_user("other")
    assert download_report(other, submission["id"], "report.html").status_code == 403
    assert other.get(f"/submissions/{submission['id']}")["attachments"] is None


@pytest.mark.parametrize(
    ("attachments", "names", "message"),
    [
        ("none", ["agent.onnx", "report.pdf"], "accepts no attachments"),
        ("required", ["agent.onnx"], "requires an attachment"),
        ("optional", ["report.pdf"], "has no checkpoint"),
        ("optional", ["agent.onnx", *(f"{index}.pdf" for index in range(11))], "at most 10"),
    ],
)
def test_a_rejected_upload_costs_nothing(site, student, attachments, names, message):
    save_challenge(site, attachments=attachments)
    response = student.upload(checkpoint=[(io.BytesIO(AGENT), name) for name in names])
    assert (response.status_code, message in response.json["error"]) == (400, True)
    assert (student.get("/challenges/course/submissions")["total"], site.list_stored_files()) == (0, set())


def test_attachments_count_towards_the_size_limit_and_the_storage(site, student):
    save_challenge(site, "quota = { upload_mb = 0.02, storage_mb = 0.025 }")
    assert student.upload(AGENT, attachment=make_report(b"x" * 19_000)).status_code == 413
    assert student.upload(AGENT, attachment=make_report(b"x" * 10_000)).status_code == 201
    assert student.get("/challenges/course")["you"]["quota_left"]["storage_bytes"] == 15_000 - len(AGENT)
    assert student.upload(make_spinning_agent(), attachment=make_report(b"y" * 10_000)).status_code == 429


def test_a_corrected_report_replaces_the_earlier_one_without_quota(site, student):
    save_challenge(site, "quota = { total = 1 }")
    submission_id = student.score(AGENT, attachment=make_report())["id"]
    for fields in ({"attachment": make_report(b"second")}, {"attachment": make_report(b"second")}, {}):
        response = student.upload(AGENT, **fields)
        assert (response.status_code, response.json["id"]) == (200, submission_id)
        assert download_report(student, submission_id).data == b"second"
    page = student.post_form(
        f"/submissions/{submission_id}/attachments", attachment=make_report(b"x" * 3_000_000, "v3.pdf")
    )
    assert "attachments are saved" in page.text
    assert [file["name"] for file in student.get(f"/submissions/{submission_id}")["attachments"]] == ["v3.pdf"]
    assert not is_stored(site, b"first")
    assert "form is out of date" in student.browser.post(f"/submissions/{submission_id}/attachments").text
    assert site.add_user("other").post_form(f"/submissions/{submission_id}/attachments").status_code == 403


def test_a_late_report_is_a_late_submission_and_none_is_taken_after_the_close(site, student):
    first_id = student.score(AGENT, attachment=make_report())["id"]
    deadline = f"deadline = {format_time_in_hours(0)}"
    save_challenge(site, f"{deadline}\nlate_days = 1\nlate_penalty = 0.1")
    assert (
        "cannot change"
        in student.post_form(f"/submissions/{first_id}/attachments", attachment=make_report(b"late")).text
    )
    late = student.score(AGENT, attachment=make_report(b"late"))
    assert (late["id"], late["late_penalty"]) == (first_id + 1, 0.1)
    assert student.upload(AGENT, attachment=make_report(b"late")).json["id"] == late["id"]
    save_challenge(site, deadline)
    assert student.upload(AGENT, attachment=make_report(b"closed")).status_code == 403
    assert (
        "closed on" in student.post_form(f"/submissions/{first_id}/attachments", attachment=make_report(b"closed")).text
    )
    assert (download_report(student, first_id).data, is_stored(site, b"closed")) == (b"first", False)


def test_a_resubmission_with_options_keeps_the_report_and_gets_its_correction(site, student):
    first_id = student.score(AGENT, attachment=make_report())["id"]
    with site.app_context.open_session() as db, db.begin_write():
        question = {"cause": "", "candidates": []}
        db.execute(update(Submission).values(status="failed", fault="submission", question=question))
    answer = student.request_api("POST", f"/submissions/{first_id}/options", json={"options": "scale=1"}).json
    assert download_report(student, answer["id"]).data == b"first"
    student.upload(AGENT, attachment=make_report(b"second"))
    assert download_report(student, answer["id"]).data == b"second"


def test_the_archive_has_each_teams_counting_submission(site, student, admin_cli):
    student.score(AGENT, attachment=make_report())
    student.score(make_spinning_agent(), attachment=make_report(b"second"))
    site.add_user("failing").score(b"damaged", attachment=make_report(b"only a report"))
    site.add_user("absent", team="Absent")
    admin_cli.run("export-files files.zip --challenge course")
    archive = read_archive((admin_cli.directory / "files.zip").read_bytes())
    assert archive == read_archive(
        site.add_user("admin", "admin").browser.get("/admin/challenges/course/files.zip").data
    )
    notes = {row["team"]: row["note"] for row in parse_csv(archive.pop("index.csv").decode())}
    assert archive == {
        "Team_1-1/model.onnx": AGENT,
        "Team_1-1/report.pdf": b"first",
        "failing-3/model.onnx": b"damaged",
        "failing-3/report.pdf": b"only a report",
    }
    assert notes["Team/1"] == "The team's latest attachments are those of submission 2."
    assert notes["Absent"] == "No submission counts."


def test_archives_rename_files_that_a_file_system_would_reject_or_overwrite(student, admin_cli):
    expected_names = {
        "A.PDF": "A.PDF",
        "a.pdf": "a-2.pdf",
        "b:c?.pdf": "b_c_.pdf",
        "b_c_.pdf": "b_c_-2.pdf",
        "con.pdf": "_con.pdf",
        "notes.": "notes_",
        "é" * 200 + ".pdf": "é" * 125 + ".pdf",
        "é" * 201 + ".pdf": "é" * 124 + "-2.pdf",
    }
    student.score(AGENT, attachment=[make_report(name.encode(), name) for name in expected_names])
    admin_cli.run("export-files files.zip --challenge course")
    admin_cli.run("export-person student person.zip")
    for archive_name, directory in (("files.zip", "Team_1-1"), ("person.zip", "submissions/1")):
        with zipfile.ZipFile(admin_cli.directory / archive_name) as archive:
            archive.extractall(admin_cli.directory)
        for name, expected_name in expected_names.items():
            assert (admin_cli.directory / directory / expected_name).read_text() == name


def test_bulk_upload_attaches_reports_and_replaces_only_its_own(site, student, admin_cli):
    site.add_user("owner").upload(AGENT, attachment=make_report(b"own"))
    site.add_user("forgetful", team="Forgetful")
    for name in ("student", "owner", "forgetful"):
        admin_cli.write_file(f"downloads/{name}/model.onnx", AGENT)
    for content in (b"first", b"second"):
        admin_cli.write_file("downloads/student/report.pdf", content)
        admin_cli.write_file("downloads/owner/report.pdf", content)
        output = admin_cli.run("submit-folder downloads --challenge course").output
        [submission] = student.get("/challenges/course/submissions")["submissions"]
        assert download_report(student, submission["id"]).data == content
    assert "without the required attachment" in output
    assert "keeps its team's attachments" in output
    assert is_stored(site, b"own")


def test_backups_exports_pruning_and_erasure_cover_attachments(site, student, admin_cli):
    site.add_user("teammate", team="Team/1")
    for index, agent in enumerate((AGENT, make_spinning_agent(), make_spinning_agent("other"))):
        student.score(agent, attachment=make_report(b"report %d" % index, "student.pdf"))
    create_backup(site.app_context, admin_cli.directory / "backup")
    assert (admin_cli.directory / "backup/files" / compute_digest(io.BytesIO(b"report 1"))).exists()
    admin_cli.run("export-person student student.zip")
    assert read_archive((admin_cli.directory / "student.zip").read_bytes())["submissions/2/student.pdf"] == b"report 1"
    admin_cli.run("prune --keep 0 --include-open")
    assert [is_stored(site, b"report %d" % index) for index in range(3)] == [True, False, True]
    admin_cli.run("erase-person student --yes")
    assert "student" not in str(site.add_user("admin", "admin").get("/submissions/1")["attachments"])
    admin_cli.run("erase-person teammate --yes")
    assert site.list_stored_files() == set()


def test_the_cli_and_the_python_client_send_attachments(site, student, tmp_path):
    (agent := tmp_path / "agent.onnx").write_bytes(AGENT)
    (report := tmp_path / "report.pdf").write_bytes(b"first")
    (table := tmp_path / "table.csv").write_bytes(b"a,b")
    with serve_site(site) as url:
        settings = ["--no-wait", "--challenge", "course", "--server", url, "--token", student.token]
        result = CliRunner().invoke(app, ["submit", str(agent), str(report), "--attach", str(table), *settings])
        assert "Attachments   report.pdf, table.csv" in result.output, result.exception
        submission = gridarena.submit(agent, "course", attachments=[table], server=url, token=student.token, wait=False)
    assert [file["name"] for file in submission.attachments] == ["table.csv"]
