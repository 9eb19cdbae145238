"""Class lists with the headings and the extra rows that learning platforms give them."""

import re
import subprocess
import textwrap

import pytest

from mlrack.errors import ProblemsError
from mlrack.settings import load_settings
from mlrack.settings.roster.merging import roster_problems
from tests.support.deploying import BIN, ROOT

A, B, C = (f"{name}@example.com" for name in "abc")
MOODLE = f"""\ufeff"First name","Last name","Email address",Groups
Al,One,{A},"Lab 1"
Bo,Two,{B},"Lab 1, Lab 2"
Cy,Three,{C},
"""
LABS = {"lab-1": {A: "edit", B: "edit"}, "lab-2": {B: "edit"}}
CANVAS_GROUPS = f"""\
name,canvas_user_id,user_id,login_id,sections,group_name,canvas_group_id,group_id
"One, Al",11,901,{A},Section 1,Lab 1,5,
"Two, Bo",12,902,{B},Section 1,Lab 1,5,
"Two, Bo",12,902,{B},Section 1,Lab 2,6,
"Three, Cy",13,903,{C},Section 1,,,
"""
CANVAS_GRADES = f"""Student,ID,SIS User ID,SIS Login ID,Section,Group Project (5012),Current Score
,,,,,Manual Posting,
    Points Possible,,,,,10.00,(read only)
"One, Al",11,901,{A},Lab 1,9.00,90.00
"Two, Bo",12,902,{B},Lab 1 and Lab 2,N/A,
"Student, Test",99,,{"0a" * 20},Lab 1 and Lab 2,,
"""
BLACKBOARD_GROUPS = """"Group Code*","User Name*","Student Id","First Name","Last Name","Group Set"
"Lab_1","a","901","Al","One","Labs"
"Lab_1","b","902","Bo","Two","Labs"
"Lab_2","b","902","Bo","Two","Labs"
"""
BLACKBOARD_GRADES = """Last Name,First Name,Username,Student ID,Last Access,Availability
One,Al,a,901,2026-02-03 10:15:38,Yes
Two,Bo,b,902,,Yes
Three,Cy,c,903,,No
Four_PreviewUser,Di,d_previewuser,,,Yes
"""
BRIGHTSPACE = """\
OrgDefinedId,Username,Last Name,First Name,Sections,Lab Groups,End-of-Line Indicator
#901,#a,One,Al,Section 1,Lab 1,#
#902,#b,Two,Bo,Section 1,"Lab 1, Lab 2",#
"""
ILIAS = f"""Rolle/Status;Vorname;Nachname;Benutzername;E-Mail;Gruppen
Mitglied;Al;One;al;{A};Lab 1
Mitglied;Bo;Two;bo;{B};Lab 1, Lab 2
Auf Warteliste;Cy;Three;cy;{C};Lab 2
"""
CLASSROOM = f"""Last Name,First Name,Email Address,Essay
Date,,,Sep 1
Points,,,100
One,Al,{A},88
Two,Bo,{B},
"""
STATUSES = f"Email,Status\n{A},Active\n{B},Pending\n{C},Unenrolled\n"
COURSE = {"course": {A: "edit", B: "edit"}}
APART = {"lab-1": {A: "edit"}, "lab1": {B: "edit"}}
DOMAIN = {"email_domain": "example.com"}


@pytest.fixture
def load(tmp_path):
    def load(content, **keys):
        (file := tmp_path / "class.csv").write_text(content)
        return load_settings({"roster": {"file": file, **keys}, "roster_defaults": {}})

    return load


def members(settings):
    return {each.name: each.roles for each in settings.teams}


def moodle_with(email, groups):
    return MOODLE.replace("Email address", email).replace("Groups", groups)


@pytest.mark.parametrize(
    ("content", "keys", "expected", "warning"),
    [
        (MOODLE, {}, LABS, f"in no group, and get no access: {C}."),
        (MOODLE.replace(f"{C},", f"{C},No groups"), {}, LABS, "in no group"),
        (moodle_with("E-Mail-Adresse", "Gruppen"), {}, LABS, "in no group"),
        (moodle_with("Dirección de correo", "Grupos"), {}, LABS, "in no group"),
        (moodle_with("电子邮件地址", "小组"), {}, LABS, "in no group"),
        (moodle_with("Post", "Kreis"), {"columns": {"email": "post", "team": "Kreis"}}, LABS, C),
        (MOODLE, {"ungrouped": "rest"}, LABS | {"rest": {C: "edit"}}, ""),
        (MOODLE, {"team_names": {"LAB 2": None}}, {"lab-1": LABS["lab-1"]}, C),
        (CANVAS_GROUPS, {}, LABS, f"get no access: {C}."),
        (CANVAS_GRADES, {}, LABS, ""),
        (CANVAS_GRADES, {"team": "course"}, COURSE, ""),
        (BLACKBOARD_GROUPS, DOMAIN | {"columns": {"role": None}}, LABS, ""),
        (BLACKBOARD_GRADES, DOMAIN | {"team": "course"}, COURSE, f"{C} (Availability: No)"),
        (BRIGHTSPACE, DOMAIN | {"columns": {"team": "Lab Groups"}}, LABS, ""),
        (ILIAS, {}, LABS, f"get no access: {C} (Auf Warteliste)."),
        (CLASSROOM, {"team": "course"}, COURSE, ""),
        (CLASSROOM.replace("Points", "Puntos"), {"team": "course"}, COURSE, "are skipped: 3."),
        (STATUSES, {"team": "course", "statuses": {"pending": True}}, COURSE, f"{C} (Status: Un"),
        (f"team,email,role,status\ncourse,{A},,\ncourse,{B},,Dropped", {}, COURSE, "as dropped"),
        (f"Group,Email,Role name\ncourse,{A},Grader\ncourse,{B},", {}, COURSE, "'Role name'"),
        (f"team,email,role,surname\ncourse,{A},,Read\ncourse,{B},,Guest", {}, COURSE, ""),
        (f"email\n{A}\n{B}\n", {"team": "course"}, COURSE, ""),
        ("Login;Role\na;Member\nb;Member\n", DOMAIN | {"team": "course"}, COURSE, ""),
        (f"Group,Email\nLab 1,{A}\nlab_1,{B}\n", {}, {"lab-1": LABS["lab-1"]}, "are one team"),
        (f"Group,Email\nLab 1,{A}\nLab1,{B}\n", {}, APART, "a team each: 'Lab 1', 'Lab1'"),
        (f"Group,Email\nLab 1,{A}\nLab 1.,{B}\n", {"team_names": {"Lab 1.": "lab1"}}, APART, ""),
    ],
    ids=lambda value: "",
)
def test_an_export_gives_its_teams_and_names_who_is_left_out(
    load, content, keys, expected, warning
):
    settings = load(content, **keys)
    assert members(settings) == expected
    warnings = list(map(str, roster_problems(settings)))
    assert len(warnings) == bool(warning) and warning in "".join(warnings)


@pytest.mark.parametrize(
    ("content", "keys", "words"),
    [
        (CLASSROOM, {}, "The headings are 'Last Name', 'First Name', 'Email Address', 'Essay'."),
        (CLASSROOM, {}, '"team": "NAME"'),
        (ILIAS.replace("Gruppen", "Kreis"), {}, "'Benutzername', 'E-Mail', 'Kreis'."),
        (MOODLE, {"columns": {"role": "Rank"}}, "No column is headed 'Rank'"),
        (BRIGHTSPACE, {}, "'Sections' and 'Lab Groups'"),
        (ILIAS.replace("Rolle/Status", "Art"), {}, "row 4: 'Auf Warteliste' looks like a role"),
        (ILIAS.replace("Mitglied;Al", "Mitglied, Chef;Al"), {}, "row 2: There is no role 'Chef'"),
        (MOODLE.replace('"Lab 1"', '"Lab 2, Tuesday"'), {}, "may be one group or several"),
        (MOODLE.replace('"Lab 1, Lab 2"', "Lab 1, Lab 2"), {}, "row 3: The header has 4 cells"),
        (STATUSES, {"team": "course"}, "row 3: It is not known whether people with the status 'P"),
        (f"Group,Email,Status\nx,{A},Guest\n", {}, "with the status 'Guest'"),
        (f"Group,Email,Role name\nx,{A},Guest\n", {}, "'Guest' looks like a role"),
        (MOODLE.replace(C, ""), {}, "row 4: It names no member"),
        (MOODLE.replace("Lab 2", "??2"), {}, "'??2', looks damaged"),
        (MOODLE.replace("Lab 2", "#NV"), {}, "'#NV', stands for a missing value"),
        (f"Email,Group\n{A},{B}\n", {}, "looks damaged or misplaced"),
        (f"Group,Email\nLab 1,{A}\n,{B}\nLab 2,{C}\n,d@example.com\n", {}, "a merged cell"),
        (f"Email,Groups\n{A},{'x ' * 1001}\n", {}, "more than 2000 characters"),
        ("Email,Groups\n" + f"{A},a\n" + f"{A},a;b;c;d\n" * 2500, {}, "10,000 members in all"),
    ],
    ids=lambda value: "",
)
def test_an_unclear_export_is_refused_with_the_cause(load, content, keys, words):
    with pytest.raises(ProblemsError) as caught:
        load(content, **keys)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("cell", "role"),
    [
        ("Student", "edit"),
        ("Teacher", "admin"),
        ("Non-editing teacher", "edit"),
        ("Student, Teacher", "admin"),
        ("ObserverEnrollment", "view"),
        ("Trainer/in", "admin"),
        ("学生", "edit"),
        ("Designer", "view"),
        ("Guest", None),
    ],
)
def test_a_platforms_role_becomes_a_teams_role(load, cell, role):
    roles = {"designer": "view", "Guest": None}
    settings = load(f'Email,Groups,Roles\n{A},x,"{cell}"\n{B},x,\n', roles=roles)
    assert members(settings)["x"].get(A) == role


def test_the_setting_says_whether_a_comma_parts_groups(load):
    content = f'Email,Groups\n{A},"Lab 1, Tuesday"\n{B},"Lab 2, Tuesday"\n'
    assert members(load(content, group_separator=","))["tuesday"] == {A: "edit", B: "edit"}
    for settings in (
        load(content, group_separator=None),
        load(content.replace("Groups", "group_name")),
        load(content.replace(", Tuesday", " (Tuesday, late)")),
    ):
        assert list(members(settings).values()) == [{A: "edit"}, {B: "edit"}]


@pytest.mark.parametrize(
    ("heading", "name", "mark", "keys"),
    [
        ("Section", "Vision and Language", " and ", {}),
        ("Groups", "Vision, Language", ", ", {"team_names": {"Vision, Language": "both"}}),
    ],
)
def test_a_name_with_a_mark_stays_whole_among_other_groups(load, heading, name, mark, keys):
    content = f'Email,{heading}\n{A},"{name}"\n{B},Lab\n{C},"{name}{mark}Lab"\n'
    assert sorted(map(sorted, members(load(content, **keys)).values())) == [[A, C], [B, C]]


def test_one_column_can_give_each_student_a_team(load):
    settings = load(BLACKBOARD_GRADES, prefix="ml", columns={"team": "Username"})
    assert members(settings) == {"ml-a": {"user:a": "edit"}, "ml-b": {"user:b": "edit"}}


def test_further_columns_do_not_change_a_list_with_mlracks_own_headings(load):
    settings = load(f"team,user,E-Mail-Adresse,Groups,Status\nlab,al,{A},other,no\n")
    assert members(settings) == {"lab": {"user:al": "edit"}}


def test_the_manuals_class_is_listed_as_the_manual_shows(tmp_path):
    page = (ROOT / "docs/class-lists.md").read_text()
    blocks = re.findall(r"^ *```\w*\n(.*?)^ *```", page, re.M | re.S)
    class_list, settings, listing = map(textwrap.dedent, blocks[:3])
    (tmp_path / "ml.csv").write_text(class_list)
    (tmp_path / "hosts.py").write_text('gpu_nodes = ["@local"]')
    (tmp_path / "group_data").mkdir()
    (tmp_path / "group_data/all.py").write_text(settings)
    warning, teams = listing.split("\n", 1)

    command = [BIN / "mlrack", "team", "list", "hosts.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout == teams and warning in done.stderr, done.stderr

    command += ["--names", "--roster", "ml.csv", "--data", 'teams=[{"name": "ml-research"}]']
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout.split() == re.findall(r"^\S+", teams, re.M), done.stderr


def errors(settings):
    return [each.cause for each in roster_problems(settings) if not each.warning]


def with_column(header, heading, cells):
    rows = (f"course,{name}@example.com,{cell}" for name, cell in zip("abc", cells, strict=False))
    return "\n".join([f"{header},{heading}", *rows])


@pytest.mark.parametrize("header", ["team,email", "Groups,Email address"])
@pytest.mark.parametrize(
    ("heading", "cells", "key"),
    [
        ("Zugriff", ["schreiben", "lesen"], "role"),
        ("Role in course", ["Student", "Grader"], "role"),
        ("Role ID", ["3", "5"], "role"),
        ("Kind", ["Student", "Student", "Designer"], "role"),
        ("Notes", ["", "Dropped"], "status"),
    ],
)
def test_an_unread_column_that_may_limit_access_stops_a_deploy(load, header, heading, cells, key):
    content = with_column(header, heading, cells)
    [error] = errors(load(content))
    assert repr(heading) in error
    assert errors(load(content, columns={key: None})) == []


@pytest.mark.parametrize("header", ["team,email", "Groups,Email address"])
@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("Major", ["Physics", "Physics", "Biology"]),
        ("Notes", ["TA", "joined late", ""]),
        ("Position", ["Student", "Student", "Teacher"]),
        ("Role in course", ["Student", "Student"]),
        ("Last access", ["Never", "Never"]),
        ("Lernkontrolle", ["bestanden", "offen"]),
        ("Paid", ["yes", "no"]),
    ],
)
def test_other_unread_columns_stop_nothing(load, header, heading, cells):
    assert errors(load(with_column(header, heading, cells))) == []


@pytest.mark.parametrize("header", ["team,email", "Groups,Email address"])
@pytest.mark.parametrize("slip", ["lab-1.", "lab1", "lab-1!", "(lab 1)"])
def test_groups_that_differ_only_in_punctuation_stop_a_deploy(load, header, slip):
    content = f"{header}\nlab-1,{A}\n{slip},{B}\n"
    [error] = errors(load(content))
    assert f"'lab-1', {slip!r}" in error
    settings = load(content, team_names={slip: "lab1"})
    assert errors(settings) == [] and members(settings) == APART


def test_an_unread_status_that_marks_someone_as_dropped_stops_a_deploy(load):
    content = f"team,email,role,status\ncourse,{B},,No"
    [error] = errors(load(content))
    assert "would get access" in error and "'status'" in error
    for heading in (None, "status"):
        assert errors(load(content, columns={"status": heading})) == []
