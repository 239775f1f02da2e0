"""Parsing rosters as spreadsheets and LMS exports save them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridarena.server.courses.rosters.parsing import parse_roster
from gridarena.server.courses.rosters.spreadsheets import open_sheet
from gridarena.server.errors import ApiError


def parse_content(content, encoding=None, heading_overrides={}, groups=()):  # noqa: B006
    return parse_roster(
        open_sheet(content if isinstance(content, bytes) else content.encode(), encoding, heading_overrides), groups
    )


def summarize_entries(roster):
    return [
        (entry.details.name or entry.details.email, entry.details.student_id, entry.team) for entry in roster.entries
    ]


CONTENT_BY_FORMAT = {
    "plain": "username,email,name\nstudent-1,s1@example.org,Élève Un\n".encode(),
    "spreadsheet": "Class list\r\n;;\r\nUser Name;E-mail;Name\r\n\r\n student-1 ;S1@example.org;Élève Un\r\n".encode(
        "cp1252"
    ),
    "unicode text": "Login\tEmail\tFull name\nstudent-1\ts1@example.org\tÉlève Un".encode("utf-16"),
    "moodle": '"First name","Last name",Username,"Email address"\nÉlève,Un,student-1,s1@example.org\n'.encode(
        "utf-8-sig"
    ),
    "canvas": (
        'Student,SIS Login ID,Email\n  Points Possible,,\nÉlève Un,student-1,s1@example.org\n"Student, Test",0af3,\n'
    ).encode(),
    "brightspace": "Username,Last Name,First Name,Email\n#student-1,Un,Élève,s1@example.org\n".encode(),
    "a cell of two lines": 'username,email,name,notes\nstudent-1,s1@example.org,Élève Un,"Late,\nby a day"\n'.encode(),
}


@pytest.mark.parametrize("kind", CONTENT_BY_FORMAT)
def test_every_file_format_gives_the_same_entry(kind):
    assert [entry.details for entry in parse_content(CONTENT_BY_FORMAT[kind]).entries] == [
        ("student-1", "s1@example.org", "", "Élève Un")
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(
            "Student,ID,SIS User ID,SIS Login ID,Section,Lab 2 (31)\n,,,,,Manual Posting\n  Points Possible,,,,,5\n"
            '"A, Student",71,X07,a,RL,4\n"B, Student",72,,b,RL,5\n"Student, Test",79,,0c1d,RL,\n',
            [("a", "X07", None), ("b", "", None)],
            id="Canvas's grades",
        ),
        pytest.param(
            "name,canvas_user_id,user_id,login_id,sections,group_name,canvas_group_id,group_id\n"
            '"A, S",71,X07,a,RL,Red,9,\n',
            [("a", "X07", "Red")],
            id="Canvas's groups",
        ),
        pytest.param(
            "Identifier,Full name,Email address,Group,Grade\nParticipant 4,A,a@example.org,Default group,\n",
            [("a@example.org", "", "")],
            id="Moodle's worksheet",
        ),
        pytest.param(
            'Quiz,SIS Login ID,SIS User ID,Student\n5,,,  Points Possible\n4,a,\uff17,"A, S"\n,0c1d,,"Student, Test"\n',
            [("a", "7", None)],
            id="Canvas's columns in another order, and a full-width digit",
        ),
        pytest.param("Group Code,User Name,Student Id\nG_2,a,X07\n", [("a", "X07", "G_2")], id="Blackboard's groups"),
        pytest.param(
            "username,Team Number\na,7\nb,7.0\nc,n/a\nd,-\ne,TBD\n",
            [("a", "", "7"), ("b", "", "7"), ("c", "", ""), ("d", "", ""), ("e", "", "")],
            id="typed teams",
        ),
        pytest.param('username,team\na,"Red, Green"\n', [("a", "", "Red, Green")], id="a comma in a team's name"),
        pytest.param("username,sid\na,1\na,2\na,1\n", [("a", "1", None), ("a", "2", None)], id="one name twice"),
    ],
)
def test_each_lms_export_is_recognized(content, expected):
    roster = parse_content(content)
    assert (summarize_entries(roster), roster.diagnostics.warnings) == (expected, [])


def test_skipped_staff_are_reported():
    roster = parse_content("SID,Email,Role\n7,a@example.org,Student\n,b@example.org,Instructor\n,c@example.org,TA\n")
    assert summarize_entries(roster) == [("a@example.org", "7", None)]
    assert "Line 3 is left out: b@example.org has the role Instructor" in roster.diagnostics.notes


def test_team_groups_selects_the_groups_that_are_teams():
    content = (
        'Email address,Groups\na@example.org,"Lab 1, Team 4"\nb@example.org,"Team 4, Lab 2"\nc@example.org,Lab 1\n'
    )
    with pytest.raises(ApiError, match=r"Lab 1, Lab 2, Team 4\. Say which of them are teams"):
        parse_content(content)
    with pytest.raises(ApiError, match=r"Line 2 .* two teams"):
        parse_content(content, groups=["*"])
    for chosen in (["team *"], ["Team 4"]):
        assert [entry.team for entry in parse_content(content, groups=chosen).entries] == ["Team 4", "Team 4", ""]
    assert [entry.team for entry in parse_content(content, heading_overrides={"team": ""}).entries] == [None] * 3


def test_unknown_headings_can_be_mapped_manually():
    content = "Liste\nPrénom;Matricule;Courriel;Équipe\nA;7;a@example.org;E1\n"
    with pytest.raises(ApiError, match="Its headings are: Prénom, Matricule, Courriel, Équipe"):
        parse_content(content)
    roster = parse_content(
        content, heading_overrides={"email": "courriel", "student_id": "Matricule", "team": "Équipe"}
    )
    assert summarize_entries(roster) == [("a@example.org", "7", "E1")]
    assert "Columns ignored: Prénom" in roster.diagnostics.notes


def test_an_ignored_column_that_looks_like_teams_raises_a_warning():
    assert "The column Lab team is ignored" in parse_content("username,Lab team\na,Red\n").diagnostics.warnings[0]


@pytest.mark.parametrize("student_id", ["1,001", "1.001", "1 001", "20'301'001"])
def test_a_student_id_with_thousands_separators_raises_a_warning(student_id):
    (warning,) = parse_content(f"username;sid\na;{student_id}\n").diagnostics.warnings
    assert f"Line 2 has the student ID {student_id}" in warning


def test_a_detected_encoding_raises_a_warning():
    content = "username;name\na;Żółć Śledź\n".encode("cp1250")
    (warning,) = parse_content(content).diagnostics.warnings
    assert "read as cp1252, which gives: ¯" in warning


def test_the_encoding_can_be_chosen():
    content = "username;name\na;Żółć Śledź\n".encode("cp1250")
    chosen = parse_content(content, "Windows-1250")
    assert (chosen.entries[0].details.full_name, chosen.diagnostics.warnings) == ("Żółć Śledź", [])
    with pytest.raises(ApiError, match="not a text file in nonsense"):
        parse_content(content, "nonsense")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('username,name\na,"A\nb,B\n', "Line 2 of the roster opens a quotation mark"),
        ('username,name\na,"A\nb,"B"\nc,C\n', "Line 2 of the roster opens a quotation mark"),
        ('username,name,team\na,A,1\nb,"B,1', "Line 3 of the roster opens a quotation mark"),
        ("username,name,team\na,A, Student,1\n", "Line 2 .* more cells than there are headings"),
        ("username,sid\na,2.0301E+11\n", "Line 2 .* rounded its student ID"),
        ("username,sid\na,7\nb,007\n", "Lines 2 and 3 .* one student ID"),
        ("username,email\na,a@example.org\nb,a@example.org\n", "Lines 2 and 3 .* one email"),
        ("username,team\na,1\na,2\n", "Lines 2 and 3 .* one user name"),
        ("username\n", "lists 0 people"),
    ],
)
def test_an_invalid_roster_is_rejected_with_its_line_number(content, cause):
    with pytest.raises(ApiError, match=cause):
        parse_content(content)


@given(st.binary() | st.text(',;"\n\r@ab\0').map(lambda rows: f"username,email\n{rows}".encode()))
def test_any_bytes_give_entries_or_an_api_error(content):
    try:
        assert all(name for name, _, _ in summarize_entries(parse_content(content)))
    except ApiError as error:
        assert "roster" in str(error) or "text file" in str(error)
