"""The page, the API, the CSV and Compare agree."""

import csv
import re

import pytest

BOARD = "/challenges/course"


def parse_page_rows(browser, query):
    def find_group(pattern, row):
        return match[1] if (match := re.search(pattern, row)) else None

    patterns = (r'data-team="(\d+)', r'place-\d+">(\d+)', r'"range">([^<]+)', r'/submissions/\d+">([^<]+)')
    patterns += (r"<strong>([^<]+)", r"</strong><small>([^<]+)", r"</progress>([^<]+)", r'grade">([^<]+)')
    rows = re.findall("<tr data-team.*?</tr>", browser.get(f"{BOARD}?{query}").text, re.DOTALL)
    return [tuple(find_group(pattern, row) for pattern in patterns) for row in rows]


def format_row(team_id, rank, best, worst, team, score, low, high, gap, grade):
    metrics = (f"{float(score):.4f}", f"{float(low):.4f} to {float(high):.4f}", f"{float(gap):.4f}")
    ranks = (str(rank), f"{best}\N{EN DASH}{worst}") if rank else (None, None)
    return (str(team_id), *ranks, team, *metrics, grade or None)


@pytest.mark.parametrize(("phase", "board"), [("closing", "public"), ("closed", "final")])
def test_all_formats_agree_on_every_row_across_a_page_break(cohort, phase, board):
    cohort.enter_phase(phase)
    reader = cohort.users["last"]
    pages = [parse_page_rows(reader.browser, f"offset={offset}") for offset in (0, 50)]
    entries = reader.get_leaderboard() + reader.get_leaderboard("offset=50")
    csv_rows = list(csv.DictReader(reader.request_api("GET", f"{BOARD}/leaderboard.csv").text.splitlines()))
    assert reader.get(f"{BOARD}/leaderboard")["board"] == board
    assert len(pages[0]) == 50 < len(entries)

    from_api = [
        format_row(
            *(entry["team_id"], entry["rank"], *(entry["rank_range"] or (None, None)), entry["team"]),
            *(entry["score"], *entry["score_ci95"], entry["gap"], entry["grade"]),
        )
        for entry in entries
    ]
    columns = "team_id rank rank_best rank_worst team score ci95_low ci95_high gap grade"
    assert pages[0] + pages[1] == from_api == [format_row(*map(row.get, columns.split())) for row in csv_rows]

    entries_by_team = {entry["team"]: entry for entry in entries}
    twin, other_twin, late = entries_by_team["twin-1"], entries_by_team["twin-2"], entries_by_team["late"]
    assert (twin["score"], twin["rank_range"]) == (other_twin["score"], other_twin["rank_range"])
    assert late["score_ci95"] == pytest.approx([0.9 * end for end in twin["score_ci95"]])
    assert late["gap"] == pytest.approx(twin["gap"] + 0.1 * twin["score"])


@pytest.mark.parametrize(("phase", "seeds"), [("closing", "public"), ("closed", "private")])
def test_a_rank_range_agrees_with_every_pairwise_comparison(cohort, phase, seeds):
    cohort.enter_phase(phase)
    reader = cohort.site.anonymous
    teams = [entry for entry in reader.get_leaderboard("limit=100") if entry["rank"]]
    entry = next(entry for entry in teams if entry["team"] == "late")
    winners = []
    for other in teams:
        page = reader.browser.get(f"/submissions/{entry['submission']}/compare?with={other['submission']}").text
        winners += re.findall(rf"on the {seeds} seeds separates them: (\S+)", page)
    beaten = winners.count("late")
    assert 0 < beaten < len(winners) < len(teams) - 1
    assert entry["rank_range"] == [1 + len(winners) - beaten, len(teams) - beaten]


def test_a_search_filters_the_full_leaderboard_by_display_name(cohort):
    reader = cohort.users["student-10"]
    reader.post_form(f"{BOARD}/team/alias", alias="Straße 100%")
    all_entries = reader.get_leaderboard("limit=100")
    for query, expected in (
        ("STUDENT-4", "student-4"),
        ("strasse", "Straße"),
        ("%25", "%"),
        ("student-10", "student-10"),
    ):
        assert reader.get_leaderboard(f"q={query}") == [entry for entry in all_entries if expected in entry["team"]]
    paged = reader.get(f"{BOARD}/leaderboard?q=student-4&offset=8")
    assert (paged["total"], len(paged["entries"]), paged["you"]["team"]) == (9, 1, "Straße 100%")
