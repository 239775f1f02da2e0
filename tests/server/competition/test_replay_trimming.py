from server_agents import make_spinning_agent, make_wall_follower

from gridarena.server.competition import replay_trimming


def test_replays_are_trimmed_only_on_request_and_only_for_pruned_submissions(site, admin_cli, monkeypatch):
    student = site.add_user("student-1")
    step_count = student.get(f"/submissions/{student.score(make_spinning_agent())['id']}/episodes/0")["steps"]
    student.score(make_wall_follower())
    monkeypatch.setattr(replay_trimming, "MAX_KEPT_ACTION_BYTES", 3 * step_count)
    paths = ["/submissions/1/episodes", "/submissions/1/episodes/2", "/submissions/2/episodes/39"]
    expected = [student.get(path) for path in paths]

    for options, status in [("", 200), ("--trim-replays --dry-run", 200), *[("--trim-replays", 404)] * 2]:
        admin_cli.run(f"prune --keep 0 --include-open {options}")
        assert student.request_api("GET", "/submissions/1/episodes/3").status_code == status
        assert [student.get(path) for path in paths] == expected
    assert "was deleted to free space" in student.request_api("GET", "/submissions/1/episodes/3").json["error"]
    diagnosis = student.get("/submissions/1/diagnosis")
    assert (diagnosis["failed"], diagnosis["examined"]) == (40, 3)
