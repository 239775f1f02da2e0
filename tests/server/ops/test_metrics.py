from server_agents import make_wall_follower


def test_metrics_name_only_the_challenges_that_the_caller_manages(site):
    site.add_user("student").upload(make_wall_follower())

    def fetch_metrics(role):
        client = site.add_user(f"other {role}", role)
        return site.app.test_client().get("/metrics", headers={"Authorization": f"Bearer {client.token}"}).text

    assert 'challenge="course"' in fetch_metrics("admin")
    metrics = fetch_metrics("organiser")
    assert "gridarena_runs" in metrics
    assert 'challenge="course"' not in metrics
