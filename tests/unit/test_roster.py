"""Class lists as people save them."""

import random

import pytest

from mlrack.errors import ProblemsError
from mlrack.kube.objects import select
from mlrack.settings import load_settings
from mlrack.settings.roster import MAX_BYTES, MAX_ROWS
from mlrack.site import Site
from mlrack.stack import Stack
from mlrack.tasks import teams
from tests.support.users import team

CLEAN = (
    "team,email,role\nlab-1,a@example.com,owner\nlab-1,b@example.com,view\nlab-2,c@example.com,\n"
)
MEMBERS = {
    "lab-1": {"a@example.com": "admin", "b@example.com": "view"},
    "lab-2": {"c@example.com": "edit"},
}
ROWS = [line.split(",") for line in CLEAN.splitlines()]


@pytest.fixture
def load(tmp_path):
    def load(content, **data):
        file = tmp_path / "class.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings({"roster": file, "roster_defaults": {}, **data})

    return load


def members(settings):
    return {each.name: each.roles for each in settings.teams}


def joined(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        *(joined(ROWS, separator) for separator in (";", "\t", " , ", "|")),
        "sep=;\nClass list, spring;;\n;;\n" + joined(ROWS, ";") + ";;\n\n",
        CLEAN.upper(),
        CLEAN.replace("team,email", "Team Name,E-mail address").replace("lab-", "Lab "),
        CLEAN + CLEAN,
        joined([[f'"{cell}"' for cell in reversed(row)] for row in ROWS]),
        joined([["", "Zoë", *row] for row in ROWS]).encode("cp1252"),
        CLEAN.replace("a@example.com", "The Lead <A@example.com>\u200b\xa0"),
        CLEAN.replace("b@", "mailto:b@").replace("view", "Viewer").replace(",\n", "\n"),
    ],
)
def test_its_variants_give_the_same_members(load, content):
    assert members(load(content)) == MEMBERS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("Title\n\n" + CLEAN + "lab-2,not-an-email,\n", "class.csv, row 7: 'not-an-email'"),
        (CLEAN + ",d@example.com,\n", "row 5: It names no team"),
        (CLEAN + "lab-2,,edit\n", "row 5: It names no member"),
        (CLEAN + "lab-2,d@example.com,boss\n", "row 5: There is no role 'boss'"),
        (CLEAN + "kube-system,d@example.com,\n", "row 5: Its team 'kube-system' is the name of a"),
        (CLEAN + "lab-2,group:system:masters,\n", "row 5: 'group:system:masters'"),
        (CLEAN + 'lab-2,"d@example.com; e@example.com",\n', "not one email address"),
        (
            CLEAN + "lab-1,B@example.com,edit\n",
            "row 5: b@example.com is edit here, and view in row 3",
        ),
        (CLEAN + 'lab-2,"d@example.com,\nlab-2,e@example.com,\n', "row 5: A cell runs over"),
        (CLEAN.replace("role", "access"), "Row 3 has a role, and no column is headed `role`"),
        (CLEAN.replace("role", "email"), "Two columns are headed `email`"),
        (CLEAN.partition("\n")[2], "No row has the headings"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        (CLEAN.replace("c@", "ç@").encode("cp1252"), "row 4: It has a letter that is not in UTF-8"),
        (CLEAN + "lab-1,x,\n" * 30, "10 more rows are wrong"),
        (CLEAN + "lab-1,d@example.com,\n" * MAX_ROWS, "more than 10,000 members"),
        (CLEAN + " " * MAX_BYTES, "larger than 8 MiB"),
    ],
    ids=lambda value: value if len(value) < 70 else "",
)
def test_what_is_wrong_is_named(load, content, words):
    with pytest.raises(ProblemsError) as caught:
        load(content)
    assert words in str(caught.value)


def test_it_adds_to_declared_teams_and_makes_others_only_with_defaults(load):
    declared = [team("lab-1", gpu=3, owner="A@example.com")]
    with pytest.raises(ProblemsError, match=r"row 4: 'lab-2' is not in `teams`"):
        load(CLEAN, teams=declared, roster_defaults=None)

    settings = load(CLEAN, teams=declared, roster_defaults={"quota": {"gpu": 1}})

    assert [each.quota.gpu for each in settings.teams] == [3, 1]
    assert members(settings)["lab-1"] == {"A@example.com": "admin", "b@example.com": "view"}
    assert "teams" not in load(CLEAN).model_fields_set


def test_user_names_and_groups_are_bound_as_such(load):
    settings = load('team,user\nlab,JDoe\nlab,Group: oidc:CS 101\nlab,"=1+1"\n')
    [binding] = select(
        Stack(Site(settings), [teams.install]).objects(), "RoleBinding", "mlrack-edit"
    )
    found = {(each["kind"], each["name"]) for each in binding["subjects"]}
    assert found == {("User", "JDoe"), ("Group", "oidc:CS 101"), ("User", "=1+1")}


def test_five_thousand_rows_give_the_same_teams_in_any_order(load):
    rows = [[f"lab-{n % 100}", f"student-{n}@example.com", "edit"] for n in range(5000)]
    settings = load(joined([ROWS[0], *rows]))
    random.Random(1).shuffle(rows)
    assert load(joined([ROWS[0], *rows])).teams == settings.teams
    assert [len(each.contributors) for each in settings.teams] == [50] * 100
