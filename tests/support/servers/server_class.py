"""A cohort with real scores that fills more than one page of a leaderboard."""

import zlib
from datetime import datetime

import gymnasium
from server_agents import ROOM_ENV, make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_site import format_time_in_hours, make_challenge_toml

from gridarena.server.storage.models import utc_now


def build_overfitted_agent():
    """Return the source of an agent that has memorized the public initial states, and raises on any other."""
    env = gymnasium.make(f"minigrid:{ROOM_ENV}")
    observations = (env.reset(seed=seed)[0] for seed in range(40))
    fingerprints = sorted(
        {(zlib.crc32(observation["image"].tobytes()), int(observation["direction"])) for observation in observations}
    )
    return f"""
import zlib

class Agent:
    has_begun = False

    def act(self, observation):
        start = zlib.crc32(observation["image"].tobytes()), int(observation["direction"])
        if not self.has_begun and start not in {fingerprints}:
            raise LookupError("an unknown start")
        self.has_begun = True
        return 1 if observation["image"][3, 5, 0] == 2 else 2
""".encode()


class Cohort:
    """`twin-1` and `twin-2` tie, `late` is a day late, `fragile` fails in private, and `last` is on the second page."""

    def __init__(self, site):
        self.site, self.users, self.deadline = site, {}, format_time_in_hours(1)
        self._current_phase = None
        site.random.seed(1)  # On these private seeds too, some students cannot be separated from `late`.
        self.enter_phase("open")
        for name, agent in (
            ("twin-1", make_wall_follower()),
            ("twin-2", make_wall_follower("again")),
            ("left", make_left_wall_follower()),
        ):
            self._add_user(name).upload(agent)
        self._add_user("fragile").upload(build_overfitted_agent(), name="agent.py")
        for number in range(48):
            self._add_user(f"student-{number}").upload(
                make_wall_follower(), options=f"actions=sample scale={1 + number / 30}"
            )
        self._add_user("last").upload(make_spinning_agent())
        self.deadline = format_time_in_hours(0)
        self.enter_phase("closing")
        self._add_user("late").upload(make_wall_follower("late"))
        site.run_worker()

    def _add_user(self, name):
        self.users[name] = self.site.add_user(name)
        return self.users[name]

    def enter_phase(self, phase, extra="", **changes):
        if self._current_phase == (requested := (phase, extra, changes)):
            return
        self._current_phase = requested
        days_ago = (utc_now() - datetime.fromisoformat(self.deadline)).total_seconds() / 86_400
        dates_by_phase = {
            "open": f"deadline = {format_time_in_hours(1)}",
            "frozen": f"deadline = {format_time_in_hours(1)}\nfreeze = {self.deadline}",
            "closing": f"deadline = {self.deadline}\nlate_days = 2\nlate_penalty = 0.1",
            "closed": f"deadline = {self.deadline}\nlate_days = {days_ago}\nlate_penalty = 0.1",
        }
        rules = f"{dates_by_phase[phase]}\nteam_size = 2\nthresholds = {{ pass = 0.5, merit = 0.9 }}\n{extra}"
        self.site.save_challenge(make_challenge_toml(rules, baselines=True, **changes))
