"""A reference model of marks, written from docs/courses.md and docs/grades.md. It imports nothing from GridArena.

A user is identified by name, and a time is a day number. A deadline is the end of its day.
"""

from dataclasses import dataclass, field

TEAM = "the team"
"""The key of a team's own extension, beside those of its members."""


@dataclass(eq=False)
class Upload:
    id: int
    score: float
    is_code: bool
    fails_in_private: bool
    day: int
    owner: str | None
    extensions: dict[str, int]
    is_hidden: bool = False
    is_pruned: bool = False
    is_scored_under: dict[bool, bool] = field(default_factory=dict)
    """For each value of `allow_code` under which it has been run, whether it got a score."""


@dataclass(eq=False)
class Team:
    members: set[str] = field(default_factory=set)
    uploads: list[Upload] = field(default_factory=list)
    choice: Upload | None = None
    is_disqualified: bool = False


@dataclass(eq=False)
class Challenge:
    slug: str
    rules: dict
    """By the keys of the challenge's TOML."""
    teams: dict[str, Team] = field(default_factory=dict)
    """By member."""
    extensions: dict[str | Team, int] = field(default_factory=dict)
    uploads: list[Upload] = field(default_factory=list)

    def add_member(self, user, team=None):
        self.teams[user] = team = team or Team()
        team.members.add(user)

    def remove_member(self, user):
        team = self.teams.pop(user)
        team.members.remove(user)
        return team

    def get_extensions(self, team):
        holders = {TEAM: team} | {user: user for user in team.members}
        return {key: self.extensions[holder] for key, holder in holders.items() if holder in self.extensions}

    def get_last_day(self, team):
        return max([self.rules["deadline"], *self.get_extensions(team).values()]) + self.rules["late_days"]

    def is_closed(self, today):
        return all(today > self.get_last_day(team) for team in [Team(), *self.teams.values()])

    def add_upload(self, user, upload_id, score, is_code, fails_in_private, today):
        team = self.teams[user]
        owner = user if len(team.members) == 1 else None
        upload = Upload(upload_id, score, is_code, fails_in_private, today, owner, self.get_extensions(team))
        team.uploads.append(upload)
        self.uploads.append(upload)
        self.score_uploads()
        return upload

    def score_uploads(self):
        for upload in self.uploads:
            if not upload.is_pruned:
                upload.is_scored_under[self.rules["allow_code"]] = self.rules["allow_code"] or not upload.is_code

    def move_member(self, user, target):
        """Returns the uploads that move with the user."""
        source = self.remove_member(user)
        moved = [upload for upload in source.uploads if upload.owner == user or not source.members]
        for upload in moved:
            source.uploads.remove(upload)
            target.uploads.append(upload)
            upload.owner = user
            _merge_extension(upload.extensions, TEAM, user)
        if not source.members:
            _merge_extension(self.extensions, source, user)
        self.add_member(user, target)
        return moved

    def set_extension(self, user, day, *, for_team):
        """A `day` of None revokes the extension."""
        team = self.teams[user]
        clears_all = day is None and (for_team or len(team.members) == 1)
        for key in [TEAM, *team.members] if clears_all else [TEAM if for_team else user]:
            _set_or_delete(self.extensions, team if key == TEAM else key, day)
            for upload in self.uploads:
                if upload in team.uploads or (key != TEAM and key in upload.extensions):
                    _set_or_delete(upload.extensions, key, day)

    def erase_member(self, user):
        team = self.remove_member(user)
        _merge_extension(self.extensions, user, team)
        for upload in self.uploads:
            _merge_extension(upload.extensions, user, TEAM)

    def get_late_score(self, upload):
        """None if the upload cannot count."""
        days_late = max(0, upload.day - max([self.rules["deadline"], *upload.extensions.values()]))
        if upload.is_hidden or days_late > self.rules["late_days"] or not any(upload.is_scored_under.values()):
            return None
        return round(upload.score * (1 - self.rules["late_penalty"] * days_late), 9)

    def has_score(self, upload):
        return upload.is_scored_under.get(self.rules["allow_code"], False)

    def get_result(self, team):
        """The final score, None without one, or "unknown" if an upload whose result was lost would count."""
        candidates = [upload for upload in team.uploads if self.get_late_score(upload) is not None]
        lost = [upload for upload in candidates if self.rules["allow_code"] not in upload.is_scored_under]
        ranked = [upload for upload in candidates if self.has_score(upload) and not upload.fails_in_private]
        best = max(ranked + lost, key=lambda upload: (upload is team.choice, self.get_late_score(upload)), default=None)
        if team.is_disqualified or best is None:
            return None
        return "unknown" if best in lost else self.get_late_score(best)

    def get_marks(self, user, today):
        result = self.get_result(self.teams[user])
        if result is None:
            return 0.0 if self.is_closed(today) else None
        return None if result == "unknown" else round(100 * min(1, result / self.rules["full_marks"]), 2)

    def counts_towards_total(self, today):
        has_results = any(self.get_result(team) is not None for team in self.teams.values())
        return self.rules["weight"] > 0 and (today > self.rules["deadline"] or has_results)


def compute_total(challenges, user, today):
    counted = [challenge for challenge in challenges if challenge.counts_towards_total(today)]
    if not counted or any(challenge.get_result(challenge.teams[user]) == "unknown" for challenge in counted):
        return None
    weighted = sum(challenge.rules["weight"] * (challenge.get_marks(user, today) or 0) for challenge in counted)
    return round(weighted / sum(challenge.rules["weight"] for challenge in counted), 2)


def _merge_extension(extensions, old_key, new_key):
    if (day := extensions.pop(old_key, None)) is not None:
        extensions[new_key] = max(day, extensions.get(new_key, day))


def _set_or_delete(extensions, key, day):
    if day is None:
        extensions.pop(key, None)
    else:
        extensions[key] = day
