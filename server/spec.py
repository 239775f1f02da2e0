"""The schema of a challenge's TOML file."""

import json
import re
import tomllib
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Any, Literal, Self, get_args
from zoneinfo import ZoneInfo, available_timezones

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from gridarena.plugins.errors import OptionError, suggest_name
from gridarena.plugins.options import Options
from gridarena.server.errors import ApiError, format_validation_error

SCORED_FIELDS = {
    "tasks",
    "public_seeds",
    "private_seeds",
    "final",
    "rank_by",
    "unseen_layouts",
    "allow_code",
    "allow_full_view",
    "agents",
    "limits",
}
"""A change to any of these fields creates a new version of the challenge."""
TaskVisibility = Literal["open", "hidden", "final"]
AttachmentPolicy = Literal["none", "optional", "required"]
SLUG_PATTERN = r"^[a-z0-9][a-z0-9-]{0,59}$"
_TIME_WITHOUT_SECONDS = re.compile(r"^([ \t]*\w+[ \t]*=[ \t]*[\d-]{10})[ T](\d?\d:\d\d)(?![\d:])", re.MULTILINE)


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for key in value:
            if key not in cls.model_fields:
                hint = suggest_name(key, cls.model_fields) or f" Known here: {', '.join(cls.model_fields)}."
                if key in ChallengeSpec.model_fields:
                    hint = " It belongs above the first table."
                raise ValueError(f"unknown key {key!r}.{hint}")
        return value


class TaskSpec(_Table):
    env: str
    kwargs: dict[str, bool | int | float | str | list[Any]] = {}
    low: float | None = None
    high: float | None = None
    """The metric values that are normalized to 0 (`low`) and 1 (`high`)."""
    success_threshold: float | None = Field(default=None, strict=True)
    """The minimum return of a successful episode."""
    visibility: TaskVisibility = "open"
    label: str = Field(default="", max_length=80)
    """The name that participants see. `ChallengeSpec` numbers a task that is not open and has none."""

    @property
    def arguments(self) -> dict[str, Any]:
        """`kwargs` and `success_threshold`, which the evaluator takes as a task argument."""
        return self.kwargs | self.model_dump(include={"success_threshold"}, exclude_none=True)

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if (self.low is None) != (self.high is None) or (self.high is not None and self.high <= (self.low or 0)):
            raise ValueError("give both low and high or neither, with high above low")
        return self


class LimitsSpec(_Table):
    """Resource limits for one run. An omitted limit has the sandbox's default."""

    memory_mb: int | None = Field(default=None, ge=64)
    gpu_memory_mb: int | None = Field(default=None, ge=64)
    wall_seconds: int | None = Field(default=None, ge=1)
    answer_seconds: int | None = Field(default=None, ge=1)
    cpu_seconds: int | None = Field(default=None, ge=1)
    threads: int | None = Field(default=None, ge=1)
    output_bytes: int | None = Field(default=None, ge=0)


class QuotaSpec(_Table):
    """Quotas for one team. An omitted count is unlimited."""

    per_day: int | None = Field(default=None, ge=1)
    total: int | None = Field(default=None, ge=1)
    failed_per_day: int | None = Field(default=None, ge=1)
    failed_total: int | None = Field(default=None, ge=1)
    storage_mb: float = Field(default=10_000, gt=0)
    upload_mb: float | None = Field(default=None, gt=0)


class ChallengeSpec(_Table):
    slug: str = Field(pattern=SLUG_PATTERN)
    title: str = Field(min_length=1, max_length=120)
    description: str = ""
    visibility: Literal["public", "members"] = "members"
    team_size: int = Field(default=1, ge=1, le=100)
    baselines: bool = True
    attachments: AttachmentPolicy = "none"

    course: str | None = Field(default=None, pattern=SLUG_PATTERN)
    weight: float = Field(default=1, ge=0)
    points: float = Field(default=100, gt=0)
    zero_marks: float = 0
    full_marks: float | None = None

    tasks: list[TaskSpec] = Field(min_length=1, max_length=20)
    """Open tasks first, then hidden and final ones, so that a task has the same index for every viewer and board."""
    publish_variants: bool = False
    rank_by: str = "mean"
    public_seeds: int = Field(default=1000, ge=2, le=100_000)
    private_seeds: int = Field(default=10_000, ge=2, le=100_000)
    final: Literal["seeds", "exact"] = "seeds"
    unseen_layouts: bool = False
    allow_code: bool = True
    allow_full_view: bool = False
    agents: list[str] | None = Field(default=None, min_length=1)
    limits: LimitsSpec = LimitsSpec()
    assume: dict[str, Any] = {}

    timezone: str = "UTC"
    opens: datetime | None = None
    freeze: datetime | None = None
    deadline: datetime | None = None
    late_days: float = Field(default=0, ge=0, le=365)
    late_penalty: float = Field(default=0, ge=0, le=1)
    thresholds: dict[str, float] = {}
    quota: QuotaSpec = QuotaSpec()

    @field_validator("tasks")
    @classmethod
    def _sort_and_label_tasks(cls, tasks: list[TaskSpec]) -> list[TaskSpec]:
        labelled = []
        for visibility in get_args(TaskVisibility):
            group = [task for task in tasks if task.visibility == visibility]
            if visibility == "open" and not group:
                raise ValueError('at least one task needs visibility = "open", since participants train on it')
            for number, task in enumerate(group, 1):
                default_label = "" if visibility == "open" else f"{visibility.capitalize()} task {number}"
                labelled.append(task.model_copy(update={"label": " ".join(task.label.split()) or default_label}))
        labels = [task.label for task in labelled if task.label]
        if repeated := next((label for label in labels if labels.count(label) > 1), None):
            raise ValueError(f"two tasks have the label {repeated!r}. Give each its own")
        return labelled

    @field_validator("assume")
    @classmethod
    def _validate_assume(cls, value: dict[str, Any]) -> dict[str, Any]:
        try:
            options = Options.parse(value)
        except OptionError as error:
            raise ValueError(error) from None
        if options.view:
            raise ValueError("view cannot be assumed. An entry that needs the full view gives view=full itself")
        return options.to_dict()

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        timezones = available_timezones()
        if name not in timezones:
            raise ValueError(f"{name!r} is not a time zone such as Europe/Paris.{suggest_name(name, timezones)}")
        return name

    @field_validator("opens", "freeze", "deadline", mode="before")
    @classmethod
    def _parse_date(cls, value: Any, info: ValidationInfo) -> datetime:
        zone = ZoneInfo(info.data.get("timezone", "UTC"))
        return parse_datetime(value, zone, time.min if info.field_name == "opens" else time.max)

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.deadline is None and (self.freeze or self.late_days):
            raise ValueError("freeze and late_days need a deadline")
        if self.opens and self.deadline and self.deadline <= self.opens:
            raise ValueError("the deadline must come after opens")
        if self.late_penalty and not self.late_days:
            raise ValueError("late_penalty needs late_days, the length of the late window")
        if self.final == "exact" and self.unseen_layouts:
            raise ValueError('final = "exact" runs every layout, so it cannot go with unseen_layouts')
        if self.final == "exact" and self.rank_by != "mean":
            raise ValueError('final = "exact" ranks by the mean return, so it cannot go with rank_by')
        has_bounds = [task.low is not None for task in self.tasks]
        if any(has_bounds) and (self.rank_by == "success_rate" or not all(has_bounds)):
            raise ValueError("give low and high for every task or for none. A success rate needs none")
        if self.full_marks is not None and self.full_marks <= self.zero_marks:
            raise ValueError("full_marks must be above zero_marks")
        return self

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def open_tasks(self) -> list[TaskSpec]:
        return [task for task in self.tasks if task.visibility == "open"]

    @property
    def hidden_tasks(self) -> list[TaskSpec]:
        """The tasks whose visibility is "hidden" or "final"."""
        return [task for task in self.tasks if task.visibility != "open"]

    @property
    def hidden_env_ids(self) -> set[str]:
        """The ids that only `hidden_tasks` have. A variant may also be an open task's id with other arguments."""
        return {task.env for task in self.hidden_tasks} - {task.env for task in self.open_tasks}

    def get_grade(self, score: float) -> str | None:
        """Return the name of the highest threshold that `score` reaches."""
        reached = (name for name, min_score in self.thresholds.items() if score >= min_score)
        return max(reached, key=self.thresholds.__getitem__, default=None)

    def get_scoring_rules(self) -> dict[str, Any]:
        """Return the JSON that identifies a version.

        Bounds, success thresholds and visibilities are separate from the tasks, because changing them does not require
        new seeds. Labels are omitted.
        """
        scoring = json.loads(self.model_dump_json(include=SCORED_FIELDS, exclude={"tasks": {"__all__": {"label"}}}))
        visibilities = [task.pop("visibility") for task in scoring["tasks"]]
        if self.hidden_tasks:  # A version that an earlier release stored lacks the key.
            scoring["visibilities"] = visibilities
        scoring["success_thresholds"] = [task.pop("success_threshold") for task in scoring["tasks"]]
        return scoring | {"marks": [[task.pop("low"), task.pop("high")] for task in scoring["tasks"]]}


def parse_datetime(value: object, zone: ZoneInfo, time_of_day: time = time.max) -> datetime:
    """Parse `value` into UTC. A naive value is in `zone`, and a date without a time is at `time_of_day`."""
    parsed = value
    if isinstance(value, str):
        text = value.strip()
        try:
            parsed = (date if re.fullmatch(r"[\d-]{8,10}", text) else datetime).fromisoformat(text)
        except ValueError:
            parsed = None
    if not isinstance(parsed, date) or not 2000 <= parsed.year < 3000:
        raise ValueError(f"cannot read {value!r} as a date. Write it as 2030-05-31 or 2030-05-31 17:00")
    if not isinstance(parsed, datetime):
        parsed = datetime.combine(parsed, time_of_day)
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=zone)).astimezone(UTC)


def normalize_toml(source: str) -> str:
    """Return `source` as valid TOML 1.0, adding the seconds that a time such as 17:00 omits."""
    completed = _TIME_WITHOUT_SECONDS.sub(lambda match: f"{match[1]} {match[2]:0>5}:00", source)
    for text in (source, completed):
        try:
            tomllib.loads(text)
            return text
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            cause = str(error)
    line_match = re.search(r"at line (\d+)", cause)
    line = source.split("\n")[int(line_match[1]) - 1].strip()[:100] if line_match else ""
    is_date = line.partition("=")[0].strip() in ("opens", "freeze", "deadline")
    hint = " Write a date as 2030-05-31 or 2030-05-31 17:00." if is_date else ""
    raise ApiError(f"The challenge is not valid TOML: {cause}.{f' That line is {line!r}.' if line else ''}{hint}")


def make_spec_error(cause: str) -> ApiError:
    return ApiError(f"Invalid challenge. {cause}")


@lru_cache(maxsize=256)
def parse_spec(source: str) -> ChallengeSpec:
    try:
        return ChallengeSpec.model_validate(tomllib.loads(normalize_toml(source)))
    except ValidationError as error:
        raise make_spec_error(format_validation_error(error)) from None
