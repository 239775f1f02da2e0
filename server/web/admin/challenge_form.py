"""The challenge form. It edits the stored TOML in place, and writes only the keys whose fields were changed.

Comments, keys without a field and another organiser's concurrent save therefore survive. Text that cannot be parsed is
written as a string, so that validating the challenge reports the key and the cause.
"""

import tomllib
from contextlib import suppress
from datetime import date, datetime
from typing import Any

from werkzeug.datastructures import MultiDict
from wtforms import BooleanField, SelectField, StringField
from wtforms.form import BaseForm
from wtforms.widgets import TextArea

from gridarena.server.competition import toml_edits
from gridarena.server.errors import ApiError
from gridarena.server.spec import ChallengeSpec, QuotaSpec, parse_spec


class _TextField(StringField):
    """An input for one TOML value. `data` is its text."""

    def process_data(self, value: Any) -> None:
        self.data = "" if value is None else self.format_value(value)

    def process_formdata(self, valuelist: list[str]) -> None:
        self.data = valuelist[0].replace("\r\n", "\n").strip() if valuelist else ""

    def format_value(self, value: Any) -> str:
        return str(value).strip()

    def parse_text(self, text: str) -> Any:
        return text


class _NumberField(_TextField):
    def __call__(self, **attributes: Any) -> Any:
        return super().__call__(inputmode="decimal", **attributes)

    def parse_text(self, text: str) -> int | float | str:
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(text)
        return text


class _DateField(_TextField):
    def format_value(self, value: Any) -> str:
        if isinstance(value, datetime):
            return value.isoformat(" ", "auto" if value.second or value.microsecond else "minutes")
        return super().format_value(value)

    def parse_text(self, text: str) -> date | str:
        for date_type in (date, datetime):
            with suppress(ValueError):
                return date_type.fromisoformat(text)
        return text


class _ListField(_TextField):
    def format_value(self, value: list[str]) -> str:
        return ", ".join(value)

    def parse_text(self, text: str) -> list[str]:
        return text.replace(",", " ").split()


class _KwargsField(_TextField):
    def format_value(self, value: dict[str, Any]) -> str:
        return toml_edits.to_inline_table(value).as_string().strip()[1:-1].strip()


class _VisibilityField(SelectField):
    def __init__(self, label: str, **settings: Any) -> None:
        choices = [("open", "Open"), ("hidden", "Hidden"), ("final", "Final")]
        super().__init__(label, choices=choices, **settings | {"render_kw": None})


_SECTIONS = {
    "About": {
        "title": _TextField("Title"),
        "slug": _TextField("Slug", description="In its address: small letters, digits and dashes."),
        "course": _TextField("Course", description="The slug of a course, or empty for none.", datalist="courses"),
        "visibility": SelectField("Who may see it", choices=[("members", "Its members"), ("public", "Anyone")]),
        "team_size": _NumberField("Most people in a team"),
        "attachments": SelectField(
            "Attachments, such as a report",
            choices=[("none", "Not accepted"), ("optional", "Optional"), ("required", "Required")],
        ),
        "description": _TextField("Description, in Markdown", widget=TextArea(), render_kw={"rows": 5}),
    },
    "Dates": {
        "timezone": _TextField("Time zone", description="Such as Europe/Paris."),
        "opens": _DateField("Opens", description="Such as 2030-04-01 or 2030-04-01 09:00."),
        "freeze": _DateField("Board freezes"),
        "deadline": _DateField("Deadline", description="A date alone is the end of that day."),
        "late_days": _NumberField("Late days allowed"),
        "late_penalty": _NumberField("Penalty for each late day", description="0.1 is 10% of the return."),
    },
    "Scoring": {
        "public_seeds": _NumberField("Public seeds"),
        "private_seeds": _NumberField("Private seeds"),
        "agents": _ListField("Accepted readers", description="Such as onnx, table. Empty for all."),
        "limits.wall_seconds": _NumberField("Seconds for a public run"),
        "limits.memory_mb": _NumberField("Memory for a run, in MB"),
        "allow_code": BooleanField("Accept agents that are code"),
        "allow_full_view": BooleanField("Accept agents that see the whole grid"),
        "baselines": BooleanField("Show baselines"),
        "publish_variants": BooleanField("Publish the hidden and final tasks after the close"),
    },
    "Grades": {
        "weight": _NumberField("Weight in the course's total"),
        "points": _NumberField("Points in the course system", description="What 100 marks are worth in an export."),
        "zero_marks": _NumberField("Score for 0 marks"),
        "full_marks": _NumberField(
            "Score for 100 marks", description="By default the highest possible, where that is known."
        ),
    },
    "Quotas for each team": {
        "quota.per_day": _NumberField("Scored submissions a day"),
        "quota.total": _NumberField("Scored submissions in all"),
        "quota.failed_per_day": _NumberField("Failed attempts a day"),
        "quota.failed_total": _NumberField("Failed attempts in all"),
        "quota.storage_mb": _NumberField("Storage, in MB"),
        "quota.upload_mb": _NumberField("One upload, in MB"),
    },
}
_FIELDS = {key: field for fields in _SECTIONS.values() for key, field in fields.items()}
_DEFAULTS = {
    prefix + name: field.default
    for prefix, model in (("", ChallengeSpec), ("quota.", QuotaSpec))
    for name, field in model.model_fields.items()
    if not field.is_required() and field.default is not None
}


_ROW_FIELDS = {
    "task": {
        "name": (_TextField, "Task", "Another task, if any"),
        "value": (_KwargsField, "Arguments of task", "Such as max_steps = 300"),
        "success_threshold": (_NumberField, "Success threshold", "Lowest successful return"),
        "visibility": (_VisibilityField, "Visibility of task", ""),
        "label": (_TextField, "Label of task", "Such as Larger room"),
    },
    "grade": {
        "name": (_TextField, "Grade", "Such as pass"),
        "value": (_NumberField, "Least score for grade", "Such as 0.8"),
    },
}
"""The type, label and placeholder of each field in a row. Its name is KIND.INDEX.COLUMN."""


class ChallengeForm(BaseForm):
    """One field per TOML key, and rows for the tasks and grade thresholds, with empty rows for new ones.

    Args:
        source: The challenge's TOML.
        formdata: The submitted form, if any.

    Raises:
        ApiError: `source` is not a valid challenge.
    """

    sections, defaults = _SECTIONS, _DEFAULTS

    def __init__(self, source: str, formdata: MultiDict[str, str] | None = None) -> None:
        super().__init__(_FIELDS)
        parse_spec(source)
        # A checkbox or a select cannot be empty, so it shows the default of a key that the TOML omits.
        values = {key: _DEFAULTS[key] for key in _FIELDS if not isinstance(self[key], _TextField)}
        values |= toml_edits.read_toml_values(source)
        self._source = source
        self._tasks: list[dict[str, Any]] = [*values["tasks"], {}]
        self._threshold_keys = [key for key in values if key.startswith("thresholds.")]
        keys = ("env", "kwargs", "success_threshold", "visibility", "label")
        tasks = [tuple(map(({"visibility": "open"} | task).get, keys)) for task in self._tasks]
        grades = [(key.partition(".")[2], values[key]) for key in self._threshold_keys] + [(None, None)] * 2
        self.task_rows = [self._add_row("task", index, row, values) for index, row in enumerate(tasks)]
        self.grade_rows = [self._add_row("grade", index, row, values) for index, row in enumerate(grades)]
        self.process(data=values)
        self._initial_data = self.data
        if formdata is not None:
            self.process(formdata, data=values)

    def _add_row(self, kind: str, index: int, row: tuple[Any, ...], values: dict[str, Any]) -> list[_TextField]:
        """Add and return the fields of a row, and put their initial values in `values`."""
        fields = []
        for (column, (field_type, label, placeholder)), value in zip(_ROW_FIELDS[kind].items(), row, strict=True):
            name = f"{kind}.{index}.{column}"
            self[name], values[name] = field_type(f"{label} {index + 1}", render_kw={"placeholder": placeholder}), value
            fields.append(self[name])
        return fields

    def build_toml(self) -> str:
        """Return the source with the submitted changes."""
        changed = [name for name, data in self.data.items() if data != self._initial_data[name]]
        edits = {key: _parse_field(self[key]) for key in changed if key in _FIELDS}
        if any(name.startswith("task.") for name in changed):
            rows = zip(self._tasks, self.task_rows, strict=True)
            edits["tasks"] = [_parse_task(task, row) for task, row in rows if row[0].data]
        if any(name.startswith("grade.") for name in changed):
            if any(score.data and not name.data for name, score in self.grade_rows):
                raise ApiError("A grade needs a name as well as a least score.")
            edits |= dict.fromkeys(self._threshold_keys)
            edits |= {
                f"thresholds.{name.data}": score.parse_text(score.data) for name, score in self.grade_rows if name.data
            }
        return toml_edits.apply_toml_edits(self._source, edits)


def _parse_field(field: Any) -> Any:
    """Return the field's TOML value. None removes the key."""
    if not isinstance(field, _TextField):
        return field.data
    return field.parse_text(field.data) if field.data else None


def _parse_task(stored: dict[str, Any], row: list[_TextField]) -> dict[str, Any]:
    env, kwargs, threshold, visibility, label = row
    try:
        arguments = tomllib.loads(f"kwargs = {{ {kwargs.data} }}")["kwargs"]
    except tomllib.TOMLDecodeError:
        raise ApiError(f"Write the arguments of {env.data} like this: max_steps = 300, size = 8") from None
    task = stored | {"env": env.data, "kwargs": arguments, "success_threshold": _parse_field(threshold)}
    task |= {"visibility": None if visibility.data == "open" else visibility.data, "label": _parse_field(label)}
    return {key: value for key, value in task.items() if value not in ({}, None)}
