"""The pages that show a rank. Each test runs on a laptop, on a phone, and by keyboard alone."""

import re

import gymnasium
import pytest
from playwright.sync_api import expect
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_site import make_challenge_toml

BOARD = "/challenges/course"
TEAM = f"{BOARD}/team"


def get_own_entry(client, query=""):
    return client.get(f"{BOARD}/leaderboard?{query}")["you"]


def test_a_team_on_the_second_page_can_navigate_the_leaderboard(cohort, visit):
    last = cohort.users["last"]
    rank = get_own_entry(last)["rank"]
    user = visit("/", last)
    card = user.page.locator("article", has_text="Course")
    expect(card.locator(".place")).to_have_text(["1", "2", "3", str(rank)])
    user.check_page()
    user.follow("Course")
    user.expect_text(str(rank), "tr.pinned .place")
    expect(user.page.locator("#you")).to_have_count(0)
    user.follow("Jump to your row")
    expect(user.page.locator("#you")).to_be_in_viewport()
    user.fill("Find a team", "TWIN")
    user.press("Search")
    expect(user.page.locator("tr[data-team] a")).to_have_text(["twin-1", "twin-2"])
    user.check_page()
    user.page.goto(f"{BOARD}?offset=5000")
    user.expect_text("last", "#you")
    user.follow("Team")
    expect(user.locate_stat("Public rank")).to_contain_text(f"{rank} of ")


def test_pages_explain_the_final_choice_at_each_change(cohort, visit, device):
    cohort.enter_phase("open", "quota = { per_day = 4, total = 2 }")
    client = cohort.site.add_user(f"chooser-{device}")
    name = "the_run_of_tuesday_with_a_smaller_learning_rate_and_longer_training_final.onnx"
    worse = client.score(make_spinning_agent(), name=name)["id"]
    user = visit(f"/submissions/{worse}", client)
    user.expect_text(f"evaluate {name}")
    user.press("Choose for final rank")
    user.expect_text("Go back to automatic")
    better = client.score(make_wall_follower())
    user.page.goto(f"/submissions/{better['id']}")
    user.expect_text(f"still comes from submission {worse}")
    user.check_page()
    user.follow("Team")
    user.expect_text(f"submission {worse}, with a public score of 0.0000, because it was chosen", "#counting")
    expect(user.locate_stat("Submissions left")).to_have_text("0")
    user.check_page()
    user.press("Go back to automatic")
    user.expect_text(f"comes from submission {better['id']}", "#counting")
    user.page.goto(f"/submissions/{worse}")
    user.press("Delete files")
    user.expect_text("It cannot be chosen")
    expect(user.page.get_by_role("button", name="Choose")).to_have_count(0)


def test_pages_follow_the_phase_after_the_deadline(cohort, visit):
    late = cohort.users["late"]
    cohort.enter_phase("closing")
    user = visit(BOARD, late)
    user.expect_text("Late work closes", ".banner")
    user.follow("Submit an agent")
    user.expect_text("An upload now is late and loses 10% of its score")
    user.check_page()

    cohort.enter_phase("closed")
    final = get_own_entry(late)
    user.page.reload()
    user.expect_text("Uploads closed on")
    expect(user.page.locator("#upload, .stat")).to_have_count(0)
    user.follow("your Team page")
    expect(user.locate_stat("Final rank")).to_contain_text(f"{final['rank']} of ")
    expect(user.locate_stat("Final score")).to_have_text(f"{0.9 * final['mean_return']:.4f}")
    expect(user.locate_stat("Grade")).to_have_text("pass")
    expect(user.page.get_by_text(re.compile("Submissions left|Submit an agent|Join team"))).to_have_count(0)
    user.check_page()
    user.follow(f"submission {final['submission']}")
    expect(user.locate_stat("On the private seeds, after the penalty")).to_have_text(f"{final['score']:.4f}")
    expect(user.page.get_by_role("button", name="Choose")).to_have_count(0)

    fragile = visit(TEAM, cohort.users["fragile"])
    fragile.expect_text("an unknown start", "#unranked")
    fragile.follow("Leaderboard")
    fragile.expect_text("fragile you", "#unranked ul")
    fragile.check_page()


def test_an_organiser_can_switch_to_the_frozen_leaderboard(cohort, visit, device):
    cohort.enter_phase("frozen")
    user = visit(f"{BOARD}?q=late", cohort.site.add_user(f"organiser-{device}", "admin"))
    user.expect_text("These results are live")
    expect(user.page.locator("tr[data-team]")).to_have_count(1)
    user.follow("Show what participants see")
    user.expect_text("This is what participants see")
    expect(user.page.locator("tr[data-team]")).to_have_count(0)
    user.follow("History")
    user.expect_text("These results are live")
    student = visit(f"{BOARD}/history", cohort.users["last"])
    student.expect_text("The board was frozen")
    student.check_page()


def test_the_comparison_page_lists_the_losses_against_a_selected_team(cohort, visit):
    twin = cohort.users["twin-1"]
    user = visit(f"/submissions/{get_own_entry(twin)['submission']}", twin)
    user.select_option("Compare with", "random")
    user.press("Compare")
    user.expect_text("against random", "h2")
    user.expect_text("separates them: twin-1")
    user.select_option("Compare with", "left")
    user.press("Compare")
    user.expect_text("against left", "h2")
    losses = int(user.locate_stat("Episodes won").inner_text().split()[-1])
    user.follow(f"Losses ({losses})")
    assert losses > 0
    expect(user.page.locator("td.number")).to_have_text([re.compile("^-")] * losses)
    user.check_page()


def test_a_replay_plays_after_a_failed_request_is_retried(cohort, visit, device):
    blocked = cohort.site.add_user(f"blocked-{device}").score(make_left_wall_follower(), options="scale=100")
    user = visit(f"/submissions/{blocked['id']}")
    user.page.route("**/episodes/*", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"), times=1)
    user.follow("Watch replays, worst first")
    user.expect_text("could not be loaded")
    expect(user.page.get_by_text("Loading")).to_be_hidden()
    user.press("Try again")
    user.expect_text("Step 0 of", "#caption")
    if device != "phone":
        for selector in ("#caption", "#world", "#play"):
            expect(user.page.locator(selector)).to_be_in_viewport(ratio=1)
    for _ in range(4):
        user.press("Step forward")
    user.expect_text("was blocked by the wall", "#caption")
    user.check_page()


@pytest.mark.parametrize("device", ["laptop"])
def test_captions_tell_success_from_failure(cohort, visit):
    site = cohort.site
    source = make_challenge_toml(env="MiniGrid-DoorKey-5x5-v0", baselines=True)
    site.save_challenge(source.replace('"course"', '"doors"').replace('"Course"', '"Doors"'))
    site.run_worker(private=False)
    path = f"/submissions/{site.anonymous.get('/challenges/doors/leaderboard?q=random')['entries'][0]['submission']}"
    episode = site.anonymous.get(f"{path}/episodes?order=worst")["episodes"][-1]
    user = visit(f"{path}/replay?seed={episode['seed']}")
    user.expect_text("Step 0 of", "#caption")
    step = "document.querySelector('#forward').click(), document.querySelector('#caption').textContent.split(' · ')[1]"
    captions = user.page.evaluate(f"steps => Array.from({{length: steps}}, () => ({step}))", episode["steps"])

    env, expected = gymnasium.make("MiniGrid-DoorKey-5x5-v0").unwrapped, []
    env.reset(seed=episode["seed"])
    for frame in site.anonymous.get(f"{path}/episodes/{episode['seed']}")["frames"][1:]:
        before = (env.hash(), tuple(env.agent_pos))
        env.step(frame["action"])
        is_noop = before == (env.hash(), tuple(env.agent_pos))
        effect_captions = (
            "turned left",
            "turned right",
            "went forward",
            "picked up the",
            "dropped the",
            "(opened|closed) the",
        )
        noop_captions = ("", "", "was blocked by", "tried to pick up", "tried to drop", "tried to toggle", "said done")
        expected.append((noop_captions if is_noop else effect_captions)[frame["action"]])
    assert [caption for caption, start in zip(captions, expected, strict=True) if not re.match(start, caption)] == []
    assert {"picked up the yellow key", "opened the yellow door"} < set(captions)


def test_markdown_fits_the_rules_page(cohort, visit):
    table = "\n".join("|".join([cell] * 14) for cell in ("Hyperparameter", "--:", "0.00025"))
    cohort.enter_phase("open", f"description = '''\n{table}\n\n![The room](https://example.org/room.png)'''")
    user = visit(f"{BOARD}/rules")
    expect(user.page.get_by_role("link", name="Image: The room")).to_have_attribute("href", re.compile("room.png"))
    expect(user.page.locator("main img")).to_have_count(0)
    user.check_page()
