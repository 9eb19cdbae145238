"""Class lists as people save them."""

import random
from contextlib import suppress

import pytest

from mlrack.errors import ProblemsError
from mlrack.kube.objects import of_kind
from mlrack.settings import load_settings
from mlrack.settings.roster.merging import roster_problems
from mlrack.settings.roster.table import MAX_BYTES, MAX_ROWS
from mlrack.site import Site
from mlrack.stack.render import ComponentStack
from mlrack.tasks import teams
from tests.support.users import team

CLEAN = (
    "team,email,role\nlab-1,a@example.com,owner\nlab-1,b@example.com,view\nlab-2,c@example.com,\n"
)
MEMBERS = {
    "lab-1": {"a@example.com": "admin", "b@example.com": "view"},
    "lab-2": {"c@example.com": "edit"},
}
NAMED = (
    "team,email,role,name\n"
    "lab-1,a@example.com,owner,Al\nlab-1,b@example.com,view,Bo\nlab-2,c@example.com,,Cy\n"
)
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
        CLEAN.replace("role", "Access").replace("view", "Read-only"),
        joined([[*row, '"12 High Street,\nSpringfield"'] for row in ROWS]),
        joined([['"Al\nSmith"', *row] for row in ROWS]),
        joined([["Li\uff0cNa", *row] for row in ROWS]),
        CLEAN.replace("\n", ",\n").replace("role,", "role"),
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
        (CLEAN.replace("role", "kind"), "row 3: 'view' looks like a role"),
        (CLEAN.replace("role", "Access").replace("view", "lesen"), "row 3: There is no role"),
        (NAMED.replace("Bo", '"Bo'), "row 3: A cell runs over the rows after it"),
        (NAMED.replace("Al", '"Al').replace("Cy", 'Cy"'), "row 2: A cell runs over the rows"),
        (NAMED.replace("name", '"name'), "row 1: A cell runs over the rows"),
        (NAMED.replace("Cy\n", '"Cy'), "row 4: A cell runs over the end of the file"),
        (NAMED.replace("view,Bo", ",view"), "row 3: 'view' looks like a role"),
        (
            CLEAN + "lab-2,d@example.com,,e@example.com\n",
            "row 5: The header has 3 cells and this row has 4",
        ),
        (
            "team,name,user,note\nlab,Smith, Al,asmith,\n",
            "row 2: The header has 4 cells and this row has 5",
        ),
        (
            "team,id,user,school\nlab,asmith,physics\n",
            "row 2: The header has 4 cells and this row has 3",
        ),
        ("lab-1,d@example.com,\n" + CLEAN, "row 1: It names a member above the header"),
        ("team,user\nlab,al\nuser,team\nbo,lab\n", "Row 3 is a second header"),
        (
            CLEAN + "lab-2,o\u2019neil@example.com,\n",
            "it has a right single quotation mark",
        ),
        (CLEAN + "lab-2,'d@example.com',\n", "not one email address"),
        (CLEAN + "lab-2,D <d@example.com> E <e@example.com>,\n", "not one email address"),
        (CLEAN + "TBD,d@example.com,\n", "row 5: Its team, 'TBD', stands for a missing value"),
        (CLEAN + "10.0,d@example.com,\n", "'10.0', looks like a number that a spreadsheet has"),
        ("team,user\nlab,#N/A\n", "row 2: '#N/A': it is a missing or garbled value"),
        ("team,user\nlab,1.23E+08\n", "row 2: '1.23E+08': it is a missing or garbled value"),
        ("team,user\nlab,1 001 234\n", "row 2: '1 001 234': it is a missing or garbled value"),
        ("team,user\nlab,1.001.234\n", "row 2: '1.001.234': it is a missing or garbled value"),
        ("team,user\nlab,al; bo\n", "row 2: 'al; bo': it is not one user's name"),
        (CLEAN.replace("role", "email"), "Two columns are headed `email`"),
        (CLEAN.partition("\n")[2], "The headings are 'lab-1', 'a@example.com', 'owner'."),
        (CLEAN.encode("utf-16"), 'UTF-16, which Excel calls "Unicode Text". Open it in a spread'),
        (CLEAN.encode("utf-16-be"), 'save it as "CSV UTF-8"'),
        (CLEAN.replace("c@", "ç@").encode("cp1252"), "row 4: It has a letter that is not in UTF-8"),
        (CLEAN + "".join(f"lab-1,x{n},\n" for n in range(30)), "10 more rows are wrong"),
        (CLEAN + "lab-1,x,\n" * 3, "The same holds for these rows: 6, 7."),
        (CLEAN + "lab-1,d@example.com,\n" * MAX_ROWS, "more than 10,000 members"),
        (CLEAN + " " * MAX_BYTES, "larger than 8 MiB"),
    ],
    ids=lambda value: value if len(value) < 70 else "",
)
def test_what_is_wrong_is_named(load, content, words):
    with pytest.raises(ProblemsError) as caught:
        load(content)
    assert words in str(caught.value)


def test_columns_that_may_hold_roles_or_members_are_named(load):
    assert list(roster_problems(load(NAMED))) == []
    settings = load("team,email,Art,partner\nlab,a@example.com,lesen,b@example.com\n")
    roles, addresses = map(str, roster_problems(settings))
    assert "every member may edit" in roles and "'Art'" in roles
    assert "get no access: 'partner'" in addresses


@pytest.mark.parametrize("seed", range(4))
def test_stray_quotes_and_separators_give_the_same_members_or_a_refusal(load, seed):
    chance = random.Random(seed)
    for _ in range(100):
        columns = chance.sample(range(4), 4)
        rows = [[line.split(",")[index] for index in columns] for line in NAMED.splitlines()]
        for _ in range(chance.randint(1, 2)):
            row, index = chance.choice(rows[1:]), chance.randrange(4)
            row[index] = chance.choice(['"{}', '{}"', "{},", ",{}"]).format(row[index])
        with suppress(ProblemsError):
            assert members(load(joined(rows))) == MEMBERS, joined(rows)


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
    [binding] = of_kind(
        ComponentStack(Site(settings), [teams.install]).objects(), "RoleBinding", "mlrack-edit"
    )
    found = {(each["kind"], each["name"]) for each in binding["subjects"]}
    assert found == {("User", "JDoe"), ("Group", "oidc:CS 101"), ("User", "=1+1")}


def test_five_thousand_rows_give_the_same_teams_in_any_order(load):
    rows = [[f"lab-{n % 100}", f"student-{n}@example.com", "edit"] for n in range(5000)]
    settings = load(joined([ROWS[0], *rows]))
    random.Random(1).shuffle(rows)
    assert load(joined([ROWS[0], *rows])).teams == settings.teams
    assert [len(each.contributors) for each in settings.teams] == [50] * 100
