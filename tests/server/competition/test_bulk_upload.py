"""`submit-folder`: directories of files downloaded from an LMS."""

import shlex
import subprocess
import sys

import pytest
from server_agents import make_wall_follower
from server_organiser import FIXED_ROOM_ENV, make_members_challenge_toml, make_user_client
from server_site import format_time_in_hours

import gridarena
from gridarena.server.competition.bulk_upload import group_files

SUBMIT = "submit-folder download --challenge course"


def check_owners(admin_cli, owners):
    for name in owners:
        admin_cli.write_file(f"download/{name}", make_wall_follower(salt=name))
    lines = dict(line.split(": ", 1) for line in admin_cli.run_rejected(SUBMIT).splitlines())
    assert lines.pop("Not submitted")
    assert lines.keys() == owners.keys()
    assert [name for name, expected in owners.items() if expected not in lines[name]] == []


def test_each_file_is_submitted_for_the_user_that_it_names(site, admin_cli):
    site.save_challenge(make_members_challenge_toml(f"deadline = {format_time_in_hours(-1)}\nquota = {{ total = 1 }}"))
    admin_cli.enrol(
        'username,name\nstudent-1,Student One\nstudent-2,"Two, Student"\nstudent-2-b,Another\nstudent-12,\n'
    )
    for name in ("student-1/report.pdf", "__MACOSX/student-1/._model.onnx"):
        admin_cli.write_file(f"download/{name}", b"clutter")
    owners = {
        "onestudent_LATE_4821_90017_model.onnx": "for student-1,",
        "Student Two_77_assignsubmission_file_/model.onnx": "for student-2,",
        "Homework 3_student-2-b_attempt_2030-05-31-17-00-00_model.onnx": "for student-2-b,",
        "student-1/second.onnx": "for student-1,",
        "student-1_2.onnx": "for student-1,",
        "stranger.onnx": "matches nobody",
        "student-1 and student-2.onnx": "more than one person",
    }
    check_owners(admin_cli, owners)
    site.run_worker()
    assert [entry["late_penalty"] for entry in make_user_client(site, "student-1").get_leaderboard()] == [0, 0, 0]


def test_a_number_in_a_file_name_does_not_match_a_team(admin_cli):
    admin_cli.enrol("username,team\ns1,1\ns2,2\ns3,3\n")
    owners = {
        "model (3).onnx": "matches nobody",
        "dqn_3_layers.onnx": "matches nobody",
        "s2/dqn (1).onnx": "for s2, in the team 2",
        "s2_run_3.onnx": "for s2, in the team 2",
        "1/dqn (2).onnx": "for s1, in the team 1",
        "Team 3_dqn.onnx": "for s3, in the team 3",
    }
    check_owners(admin_cli, owners)


def test_a_corrected_arrival_applies_only_to_bulk_uploads(site, admin_cli):
    site.save_challenge(make_members_challenge_toml("deadline = 2001-05-01\nlate_days = 5\nlate_penalty = 0.1"))
    admin_cli.enrol("username\ns1\ns2\n")
    site.extend_deadline("s2", format_time_in_hours(1))
    own_submission = make_user_client(site, "s2").score(make_wall_follower())
    site.extend_deadline("s2", "")
    for name in ("s1", "s2"):
        admin_cli.write_file(f"download/{name}.onnx", make_wall_follower())
    assert "s1.onnx: would be submitted for s1" in admin_cli.run(f"{SUBMIT} --dry-run").stdout
    assert "late penalty of 0.3" in admin_cli.run(f"{SUBMIT} --arrived 2001-05-04").stdout
    site.run_worker()
    assert "late penalty from 0.3 to 0.1" in admin_cli.run_rejected(f"{SUBMIT} --arrived 2001-05-02")
    admin_cli.run(f"{SUBMIT} --arrived 2001-05-02 --yes")
    admin_cli.run(SUBMIT)
    assert admin_cli.get_grades("submission", "late_penalty") == {"s1": (2, 0.1), "s2": (None, None)}
    assert (
        make_user_client(site, "s2").get(f"/submissions/{own_submission['id']}")["submitted_at"]
        == own_submission["submitted_at"]
    )


@pytest.mark.parametrize(
    ("names", "expected", "expected_orphans"),
    [
        ("s_1_m.zip s_2_vecnormalize.pkl s_3_m.onnx", ["s_1_m.zip s_2_vecnormalize.pkl", "s_3_m.onnx"], ""),
        ("s_1_m.onnx s_2_m.onnx.data", ["s_1_m.onnx s_2_m.onnx.data"], ""),
        ("a/m.zip b/m.zip b/s_vec_normalize.pkl", ["m.zip", "m.zip s_vec_normalize.pkl"], ""),
        ("a.zip b.zip s_vecnormalize.pkl", ["a.zip", "b.zip"], "s_vecnormalize.pkl"),
        ("a.zip b.zip b_vecnormalize.pkl", ["a.zip", "b.zip b_vecnormalize.pkl"], ""),
        ("s_1_agent.py s_2_weights.pt x.pt", ["s_1_agent.py weights.pt", "s_2_weights.pt", "x.pt"], ""),
    ],
)
def test_a_companion_file_is_grouped_with_its_checkpoint(tmp_path, names, expected, expected_orphans):
    paths = [tmp_path / name for name in names.split()]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text('PK policy.pth; torch.load("weights.pt")')
    checkpoints, orphans = group_files(paths)
    assert ([" ".join(files) for files in checkpoints], " ".join(path.name for path in orphans)) == (
        expected,
        expected_orphans,
    )


FILE_READING_AGENT = b"""
class Agent:
    def __init__(self):
        self.turn = int(open("a.turn").read())

    def act(self, observation):
        return self.turn if observation["image"][3, 5, 0] == 2 else 2
"""


def test_an_agent_with_a_companion_file_gets_a_reproducible_score(site, admin_cli):
    site.save_challenge(make_members_challenge_toml())
    admin_cli.enrol("username\ns1\n")
    admin_cli.write_file("download/s1_17_player.py", FILE_READING_AGENT)
    admin_cli.write_file("download/s1_18_a.turn", "1")
    assert "s1_17_player.py with s1_18_a.turn: submission 1 for s1" in admin_cli.run(SUBMIT).stdout
    site.run_worker()
    assert admin_cli.get_grades("final_score") == {"s1": 0.955}
    zip_command, evaluate_command = make_user_client(site, "s1").get("/submissions/1")["reproduce"].split(" && ")
    for name, content in (("s1_17_player.py", FILE_READING_AGENT), ("a.turn", "1")):
        admin_cli.write_file(name, content)
    subprocess.run([sys.executable, *shlex.split(zip_command)[1:]], cwd=admin_cli.directory, check=True)
    assert (
        gridarena.evaluate(admin_cli.directory / shlex.split(evaluate_command)[2], FIXED_ROOM_ENV, [0]).mean_return
        == 0.955
    )
