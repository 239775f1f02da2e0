from server_agents import make_wall_follower

from gridarena.server.competition.built_in import add_built_in_challenges


def test_a_site_that_is_in_use_gains_no_built_in_challenge(site):
    student = site.add_user("student-1")
    student.score(make_wall_follower())
    with site.app_context.open_session() as db:
        add_built_in_challenges(site.app_context, db)
    assert [challenge["slug"] for challenge in student.get("/challenges")["challenges"]] == ["course"]
