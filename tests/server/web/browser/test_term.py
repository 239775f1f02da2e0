"""An organiser runs a term of three challenges in Chromium, makes the usual mistakes, and corrects them."""

import gymnasium
import minigrid  # noqa: F401
import pytest
from browsers import serve_site
from server_agents import make_left_wall_follower, make_spinning_agent, make_wall_follower
from server_organiser import make_user_client, parse_csv
from server_site import PASSWORD

ENVS = {"warm-up": "MiniGrid-Empty-5x5-v0", "pairs": "MiniGrid-Empty-6x6-v0", "project": "MiniGrid-Empty-8x8-v0"}
"""Each has one initial state, so a score can be computed without the private seeds."""
AGENTS = {"right": make_wall_follower, "left": make_left_wall_follower, "spin": make_spinning_agent}
FIRST_ROSTER = """User name;Name;Email;Student ID;Team
s1;Élève Un;s1@example.org;1001;Team 01
s2;Student Two;s2@exmaple.org;1002;Team 01
s3;Student Three;s3@example.org;1003;Taem 04
s44;Student Four;s4@example.org;1004;Taem 04
s5;Student Five;s5@example.org;1005;N/A
s6;Student Six;s6@example.org;1006;N/A
s7;Student Seven;s7@example.org;1007;N/A
"""
CORRECTED = FIRST_ROSTER.replace("exmaple", "example").replace("Taem", "Team").replace("s44", "s4")
PROJECT_TEAMS = "Student ID,Team\n1001,A\n1003,A\n1002,B\n1004,B\n1005,C\n1006,D\n1007,C\n"


@pytest.fixture
def base_url(site):
    with serve_site(site) as url:
        yield url


@pytest.fixture
def device(database_url):
    """The term is long, so each database is tried on one device."""
    return "phone" if database_url else "laptop"


def compute_reference_return(env_id, agent):
    """Compute the return with Minigrid and the agent's rule, without GridArena."""
    env = gymnasium.make(env_id)
    observation, _ = env.reset(seed=0)
    while True:
        is_blocked = observation["image"][3, 5, 0] == 2
        action = {"right": 1, "left": 0}[agent] if agent != "spin" and is_blocked else 0 if agent == "spin" else 2
        observation, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            return reward


def compute_expected_gradebook():
    """Compute the marks from each student's team, graded agent and late days in each challenge."""
    submissions = {
        "s1": [("s1", "right", 0), ("Team 01", "right", 0), ("A", "right", 0)],
        "s2": [("s2", "left", 1), ("Team 01", "right", 0), ("B", "left", 2)],
        "s3": [("s3", "right", 3), ("Team 04", "left", 0), ("B", "left", 2)],
        "s4": [("s4", "spin", 0), ("Team 04", "left", 0), ("B", "left", 2)],
        "s5": [("s5", None, 0), ("Team 01", "right", 0), ("Comets", "right", 1)],
        "s6": [("s6", "right", 0), ("s6", None, 0), ("D", None, 0)],
    }
    gradebook = {}
    for name, entries in submissions.items():
        row, total = {}, 0
        for (slug, env_id), weight, (team, agent, days) in zip(ENVS.items(), (1, 2, 5), entries, strict=True):
            score = compute_reference_return(env_id, agent) * (1 - 0.1 * days) if agent else 0
            grade = "good" if score >= 0.9 else "pass" if score >= 0.7 else ""
            row[slug], total = (team, grade, pytest.approx(100 * score, abs=0.0051)), total + weight * 100 * score / 8
        gradebook[name] = row | {"total": pytest.approx(total, abs=0.011)}
    return gradebook


class Organiser:
    def __init__(self, browser_user):
        self.browser_user, self.page = browser_user, browser_user.page

    def press(self, name, role="button"):
        """A tap does not itself wait for the page that it leads to."""
        with self.page.expect_navigation():
            self.browser_user.press(name, role)

    def follow(self, name):
        self.press(name, "link")

    def apply(self, *expected_texts):
        for text in expected_texts:
            self.browser_user.expect_text(text)
        self.press("Apply")
        assert self.page.get_by_text("This is a preview").count() == 0

    def fill(self, fields):
        for label, text in fields.items():
            self.page.get_by_role("textbox", name=label).or_(self.page.get_by_label(label, exact=True)).first.fill(text)

    def create_challenge(self, slug, team_size, deadline):
        self.page.goto("/admin/courses/term")
        self.follow("New challenge")
        self.fill({"Title": slug.title(), "Slug": slug, "Most people": team_size, "Task 1": ENVS[slug]})
        self.fill({"Time zone": "America/New_York", "Deadline": deadline, "Late days": "3", "Penalty": "0.1"})
        self.fill({"Public seeds": "2", "Private seeds": "2", "Grade 2": "good", "Least score for grade 2": "0.9"})
        self.fill({"Least score for grade 1": "70"})
        self.page.get_by_label("Show baselines").uncheck()
        self.press("Create")
        self.browser_user.expect_text("For 70%, write 0.7")
        self.fill({"Least score for grade 1": "0.7"})
        self.press("Create")
        self.browser_user.expect_text("Saved.")

    def upload_roster(self, page, text):
        self.page.goto(page)
        file = {"name": "roster.csv", "mimeType": "text/csv", "buffer": text.encode("utf-8-sig")}
        self.page.get_by_label("Roster, as CSV").set_input_files(file)
        self.press("Preview")

    def open_action(self, slug, find, link):
        self.page.goto(f"/admin/challenges/{slug}?find={find}")
        self.follow(link)

    def download(self, link):
        with self.page.expect_download() as download:
            self.browser_user.follow(link)
        return parse_csv(download.value.path().read_text("utf-8"))


def test_a_term_with_corrections_gives_the_expected_gradebook(site, admin_cli, visit):
    def submit_directory(slug, arrived, **agents):
        for name, agent in agents.items():
            admin_cli.write_file(f"{slug}-{arrived[:10]}/{name}/dqn (1).onnx", AGENTS[agent](name))
        admin_cli.run(f"submit-folder {slug}-{arrived[:10]} --challenge {slug} --arrived '{arrived}'")
        site.run_worker()

    teacher = Organiser(browser := visit("/admin/courses", site.add_user("teacher", "organiser")))
    teacher.fill({"Title": "Deep RL", "Slug": "term"})
    teacher.press("Create")
    teacher.create_challenge("warm-up", "1", "2020-10-31 20:00")
    teacher.create_challenge("pairs", "3", "2020-11-20")
    teacher.follow("Deep RL")
    teacher.press("New code")
    impostor = visit("/join")
    Organiser(impostor).fill({"Join code": browser.page.locator("#join-code").inner_text(), "name": "s1"})
    impostor.fill("Password", PASSWORD)
    impostor.press("Join")
    impostor.expect_text("You are enrolled in Deep RL")

    teacher.upload_roster("/admin/courses/term", FIRST_ROSTER)
    browser.check_page()
    teacher.apply("who chose that name with a join code", "Élève Un")
    assert len(teacher.download("Download for a mail merge")) == 7
    teacher.open_action("warm-up", "s1-2", "Remove s1-2")
    browser.check_page()
    teacher.press("Remove")
    teacher.apply("s1-2, from Deep RL")

    submit_directory("warm-up", "2020-10-30 12:00", s1="right", s44="spin", s6="right", s7="right")
    submit_directory(
        "warm-up", "2020-11-01 19:30", s2="left"
    )  # 24 and a half hours late, on the day that the clocks change.
    submit_directory("warm-up", "2020-11-03 12:00", s3="right")
    submit_directory("pairs", "2020-11-19", s2="spin", s3="left", s5="right", s6="right")
    teacher.upload_roster("/admin/courses/term", CORRECTED)
    teacher.apply("Taem 04 is renamed Team 04", "user name from s44 to s4", "No rank, grade or penalty changes")
    teacher.open_action("pairs", "1005", "Move s5")
    browser.select_option("Move them to", "Team 01")
    teacher.press("Move")
    browser.check_page()
    teacher.apply("pairs, s1: grade from none to good")
    teacher.open_action("pairs", "six", "Disqualify the team s6")
    browser.fill("Reason", "Copied")
    teacher.press("Disqualify")
    teacher.apply("pairs, s6: grade from good to none")
    teacher.upload_roster("/admin/courses/term", CORRECTED)
    teacher.apply("No rank, grade or penalty changes")

    teacher.create_challenge("project", "3", "2999-12-15")
    teacher.upload_roster("/admin/challenges/project", PROJECT_TEAMS)
    teacher.apply("s3: from Team 04 to A")
    teacher.page.goto("/admin/challenges/project/edit")
    browser.check_page()
    colleague = Organiser(visit("/admin/challenges/project/edit", site.add_user("colleague", "admin")))
    teacher.fill({"Deadline": "2020-12-15"})
    teacher.press("Preview")
    teacher.apply("project closes")
    teacher.open_action("project", "s3", "Extend s3")
    browser.fill("Until", "2020-12-18")
    teacher.press("Extend")
    teacher.apply("2020-12-18 23:59")
    submit_directory("project", "2020-12-17", s1="right", s2="left")
    submit_directory("project", "2020-12-16", s5="right")
    teacher.open_action("project", "s3", "Move s3")
    browser.select_option("Move them to", "B")
    teacher.press("Move")
    teacher.apply("project, s3:")
    teacher.open_action("project", "s5", "Rename the team C")
    browser.fill("The team's name", "Comets")
    teacher.press("Rename")
    teacher.apply("C is renamed Comets")
    browser.check_page()
    teacher.page.goto("/admin/courses/term?find=seven")
    teacher.follow("Remove s7")
    teacher.press("Remove")
    teacher.apply("warm-up, s7: grade from good to none")
    browser.check_page()

    colleague.fill({"Seconds for a public run": "99"})
    colleague.press("Preview")
    colleague.apply("someone else has changed deadline", "with the same private seeds")
    teacher.follow("Gradebook")
    browser.expect_text("Incomplete: project is still being scored")
    site.run_worker()
    teacher.fill({"Pairs": "2", "Project": "5"})
    teacher.press("Set the weights")
    teacher.apply("term, s1: total from")
    browser.check_page()

    exported = {
        row["username"]: {
            slug: (row[f"{slug}_team"], row[f"{slug}_grade"], float(row[f"{slug}_marks"])) for slug in ENVS
        }
        | {"total": float(row["total"])}
        for row in teacher.download("Gradebook as CSV")
    }
    assert exported == compute_expected_gradebook()
    assert browser.page.locator(".gradebook td:last-child").all_inner_texts() == [
        f"{row['total']:.2f}" for row in exported.values()
    ]
    assert [
        entry["team"] for entry in make_user_client(site, "s1").get("/challenges/pairs/leaderboard")["entries"]
    ] == [
        "Team 01",
        "Team 04",
    ]
