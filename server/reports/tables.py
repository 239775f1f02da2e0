"""A table that is written as CSV or JSON."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

from gridarena.evaluator.results.rendering import escape_spreadsheet_cell

_FORMATTED_TYPES = (str, datetime)


class Table:
    def __init__(self, columns: str | Sequence[str], rows: Iterable[Sequence[Any]], warning: str | None = None) -> None:
        """`warning` is the reason why the table is incomplete. The caller also includes it in `rows`."""
        self.columns = columns.split() if isinstance(columns, str) else columns
        self.rows, self.warning = list(rows), warning

    def to_json(self) -> str:
        records = [dict(zip(self.columns, row, strict=True)) for row in self.rows]
        return json.dumps(records, indent=1, default=_format_time) + "\n"

    def to_csv(self) -> str:
        output = io.StringIO()
        rows = chain([self.columns], self.rows)
        csv.writer(output).writerows(
            [_format_cell(cell) if isinstance(cell, _FORMATTED_TYPES) else cell for cell in row] for row in rows
        )
        text = output.getvalue()
        # Excel needs a byte order mark to decode non-ASCII text as UTF-8. Other programs may not expect one.
        return text if text.isascii() else f"\ufeff{text}"


def _format_time(timestamp: datetime) -> str:
    return timestamp.isoformat("T", "seconds")


def _format_cell(cell: str | datetime) -> str:
    return escape_spreadsheet_cell(cell) if isinstance(cell, str) else _format_time(cell)
