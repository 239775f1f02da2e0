"""Prints API responses. Their text is never interpreted as Rich markup or as terminal control codes."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from textwrap import indent
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_QUESTION_LABELS = {"waiting": "needs options", "answered": "answered", "expired": "unanswered"}


def format_status(submission: dict[str, Any]) -> str:
    position = submission["queue_position"]
    status = _QUESTION_LABELS.get(submission.get("question_state", ""), submission["status"])
    return f"queued, number {position} in line" if position else status


def print_submission(submission: dict[str, Any]) -> None:
    lines = [f"Submission {submission['id']} to {submission['challenge']}: {format_status(submission)}"]
    for label, result in (("Mean return", submission["result"]), ("Private", submission["private_result"])):
        if result:
            certainty = "exact" if result.get("exact") else f"95% interval {_format_interval(result['ci95'])}"
            lines.append(f"  {label:13} {result['mean_return']:.7f}  ({certainty})")
    if result := submission["result"]:
        if result.get("ranked_by", "mean return") != "mean return":
            lines.append(f"  Ranked by     {result['figure']:.7f}, its {result['ranked_by']}")
        if any("finished" not in task["outcomes"] for task in result["tasks"]):
            lines.append(f"  Success rate  {result['success_rate']:.1%}")
        for stage, scores in (("", result), (", final", submission["private_result"] or {})):
            lines += [f"  {task['label']}{stage}: {task['score']:.7f}" for task in scores.get("hidden_tasks", ())]
        if result["best_possible"] is not None:
            lines.append(f"  Best possible {result['best_possible']:.7f}")
        if submission["late_penalty"]:
            loss = _format_percent(submission["late_penalty"])
            lines.append(f"  Late          {loss} off, which leaves {result['score']:.7f}")
        if private := submission["private_result"]:
            lines.append(f"  Final score   {private['score']:.7f}")
        elif submission["private_error"]:
            lines.append(f"  It has no final score, because its private run failed: {submission['private_error']}")
        if chosen_id := submission["counting_instead"]:
            lines.append(f"  This scores more than submission {chosen_id}, which was chosen and still counts.")
        lines += [f"  Note: {note}" for task in result["tasks"] for note in task.get("notes", [])]
    if attachments := submission.get("attachments"):
        lines.append(f"  Attachments   {', '.join(file['name'] for file in attachments)}")
    lines += filter(None, [submission["output"], f"  {submission['url']}"])
    print(_sanitize("\n".join(lines)))


def print_diagnosis(env: str, diagnosis: dict[str, Any]) -> None:
    if diagnosis["groups"] or diagnosis["remarks"]:
        print(_sanitize(f"Diagnosis on {env}\n{indent(diagnosis['text'], '  ')}"))


def print_overview(challenge: dict[str, Any], standing: dict[str, Any], submissions: list[dict[str, Any]]) -> None:
    own = challenge["you"]
    title = f"{challenge['title']} ({own['phase']}), team {own['team'] or 'not yet made'}"
    print(_sanitize("\n".join([title, *_format_standing(standing), *_format_allowance(own)])))
    rows = (
        [
            item["id"],
            _format_local_time(item["submitted_at"]),
            format_status(item),
            *_format_score_cells(item["result"]),
            "yes" * bool(item["chosen"]),
        ]
        for item in submissions
    )
    _print_table(["Id", "Submitted", "Status", "Score", "95% interval", "Chosen"], rows)


def _format_standing(standing: dict[str, Any]) -> Iterator[str]:
    final = "Provisional rank" if standing["final"] and standing["final"]["provisional"] else "Final rank"
    labels = {"final": final, "public": "Public rank", "frozen": "Rank at the freeze"}
    for position in filter(None, [standing["final"], standing["public"]]):
        entry = position["entry"]
        grade = f", grade {entry['grade']}" if entry["grade"] and position["board"] == "final" else ""
        rank = f"{entry['rank']} of {position['team_count']} (range {_format_rank_range(entry)})"
        rank = rank if entry["rank"] else "none (staff)"
        yield f"{labels[position['board']]}: {rank}, score {entry['score']:.4f}{grade}"
    if standing["unranked"]:
        yield f"No final rank. {standing['unranked']}"
    elif counting := standing["counting"]:
        reason = "it was chosen" if counting["chosen"] else "it is your best on the public seeds"
        if failed_id := counting.get("replaces"):
            reason = f"submission {failed_id} failed in its private run"
        yield f"Submission {counting['submission']} counts for the final rank, because {reason}."


def _format_allowance(own: dict[str, Any]) -> Iterator[str]:
    if own["phase"] == "closed":
        yield f"Closed: {_format_local_time(own['closes_at'])}"
        return
    yield f"Deadline: {_format_local_time(own['deadline']) if own['deadline'] else 'none'}"
    if own["closes_at"] != own["deadline"]:
        loss = f". An upload now loses {_format_percent(own['late_penalty'])}" if own["late_penalty"] else ""
        yield f"Late work closes: {_format_local_time(own['closes_at'])}{loss}"
    quota = own["quota_left"]
    count = "no cap" if quota["submissions"] is None else f"{quota['submissions']} ({quota['explanation'].lower()})"
    yield f"Submissions left: {count}. Storage left: {quota['storage_bytes'] / 1e6:,.0f} MB"


def print_leaderboard(board: dict[str, Any]) -> None:
    best = "" if board["best_possible"] is None else f", best possible {board['best_possible']:.4f}"
    print(_sanitize(f"{board['challenge']}: {board['board']} board, {board['total']} entries{best}"))
    own, entries = board["you"], board["entries"]
    rows = (
        [
            entry["rank"] or "",
            _format_rank_range(entry),
            entry["team"]
            + " (baseline)" * entry["baseline"]
            + " (staff)" * entry.get("staff", False)
            + " (you)" * (entry == own),
            *_format_score_cells(entry),
            f"{entry['success_rate']:.1%}" if board.get("has_successes", True) else "-",
        ]
        for entry in ([*entries, own] if own and own not in entries else entries)
    )
    _print_table(["Rank", "Range", "Team", "Score", "95% interval", "Success"], rows)
    evidence = "the scores and their intervals" if board.get("exact") else "paired tests on the same seeds"
    print(f"The range holds the ranks that {evidence} allow.")
    if names := ", ".join(item["team"] for item in board["awaited"]):
        print(_sanitize(f"These ranks are provisional. Results are still being worked out for: {names}"))
    if names := ", ".join(item["team"] for item in board["unranked"]):
        print(_sanitize(f"Not ranked, because a private run failed: {names}"))


def _format_rank_range(entry: dict[str, Any]) -> str:
    return "{}-{}".format(*entry["rank_range"]) if entry["rank_range"] else "pending" * bool(entry["rank"])


def _format_percent(fraction: float) -> str:
    return f"{round(100 * fraction, 1):g}%"


def _print_table(headings: list[str], rows: Iterable[list[Any]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_sanitize(str(cell))) for cell in row))
    Console().print(table)


def _format_score_cells(result: dict[str, Any] | None) -> list[str]:
    if result and result.get("exact"):
        return [f"{result['score']:.6f}", "exact"]
    return [f"{result['score']:.4f}", _format_interval(result["score_ci95"])] if result else ["", ""]


def _format_interval(bounds: list[float]) -> str:
    return "{:.4f} to {:.4f}".format(*bounds)


def _format_local_time(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M %Z}"


def _sanitize(text: str) -> str:
    return "".join(character for character in text if character.isprintable() or character == "\n")
