"""The rules that derive standings from results: deadlines, quotas and each team's leaderboard entry."""
