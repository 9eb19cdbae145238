import json
import random

import pytest
import yaml

from mlrack import yamlfile
from mlrack.errors import MlrackError
from mlrack.yamlfile import dump_documents, parse_documents, read_documents

CLEAN = "name: café\nscript: |\n  one\n  two\nports: [80, 443]\n"
DATA = {"name": "café", "script": "one\ntwo\n", "ports": [80, 443]}


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16")),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"---\n# Nothing.\n---\n\ufeff{CLEAN}---\n...\n".encode(),
        f"# Größe, 大小 🙂\n{CLEAN}".encode(),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    assert read_documents(tmp_path / "a.yaml") == [DATA]


def test_aliases_are_copies_and_own_keys_win_over_merged_ones():
    text = "a: &a {x: 1, l: [1]}\nb: &b {x: 2, z: 2}\nc: {z: 3, <<: [*a, *b]}\nd: *a\n"
    [document] = parse_documents(text, "a")
    assert document["c"] == {"x": 1, "l": [1], "z": 3}
    document["d"]["l"].append(2)
    assert document["a"]["l"] == document["c"]["l"] == [1]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ("2026-03-01", "=", "1:30", "1.2.3", "500m", ".inf", "1e999")),
        ("no", False),
        ("On", True),
        ("'no'", "no"),
        ("~", None),
        ("0644", 420),
        ("0x1F", 31),
        ("-1_000", -1000),
        ("1e3", 1000.0),
        ("!!str 1", "1"),
        ("{1: a, on: b}", {"1": "a", "on": "b"}),
    ],
)
def test_scalars_are_plain_json(text, value):
    assert json.dumps(parse_documents(f"a: {text}", "a")) == json.dumps([{"a": value}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a:\n  b: hunter2\n\tc: hunter2\n", "line 3: a tab"),
        (b"a:\r\n\t- hunter2\r\n", "line 2: a tab"),
        (b"a: 1\n---\nb: hunter2\nc: 1\n'b': hunter2\n", "line 5: duplicate key 'b'"),
        (b"a: 1\nb: hunter2: x\n", "line 2: not valid YAML"),
        (b'a: "hunter2\nb: 1\n', "starts on line 1"),
        ("a:\n\xa0\xa0b: hunter2\n".encode(), "line 2: a no-break space"),
        ("a:\xa0hunter2\nb: 1\n".encode(), "line 1: a no-break space"),
        (b"```yaml\na: hunter2\n```\n", "line 1: a Markdown fence"),
        (b"a: 1\nb: *hunter2\n", "line 2: not valid YAML: found undefined alias"),
        (b"a: &a [*a]\n", "line 1: nested past"),
        (b"a: &a {<<: *a}\n", "line 1: nested past"),
        (b"a: &hunter2 1\nb: &hunter2 2\n", "duplicate anchor"),
        (b"a: !hunter2\n", "line 1: a YAML tag"),
        (b"a: !!python/object/apply:os.getcwd []\n", "line 1: a YAML tag"),
        (b"a: {{ hunter2 }}\n", "line 1: a key that is not text"),
        (b"a: {<<: hunter2}\n", "line 1: << merges only mappings"),
        (b"a: 1\nb: hunter2\x00\n", "line 2: a control character"),
        (b"a: 1\nb: hunter2\xe9\n", "line 2: a control character, or text that is not UTF-8"),
        ("a: hunter2\n".encode("utf-16-le"), "line 1: a control character, or text that is not"),
        (b"- " * 200_000, "limit of 100 levels"),
        (b"a: " + b"[" * 200_000, "limit of 100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_gives_the_file_and_line_and_no_value(content, message):
    with pytest.raises(MlrackError) as caught:
        parse_documents(content, "values.yaml")
    assert caught.value.cause.startswith("values.yaml, line ")
    assert message in caught.value.cause
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("first", "step", "message"),
    [
        ("[x]", "[*, *, *, *, *, *, *, *, *]", "aliases expand past"),
        ("x" * 100_000, "[*, *]", "aliases expand past"),
        ("{a: [x]}", "{a: [*, *, *], <<: [*, *]}", "aliases expand past"),
        ("[x]", "[[[[[*]]]]]", "100 levels"),
    ],
    ids=["wide", "long text", "merges", "deep"],
)
def test_an_alias_bomb_is_refused(first, step, message):
    lines = [f"k{n}: &k{n} {step.replace('*', f'*k{n - 1} ')}" for n in range(1, 40)]
    with pytest.raises(MlrackError, match=message):
        parse_documents("\n".join([f"k0: &k0 {first}", *lines]), "a")


def test_nesting_is_read_up_to_the_limit():
    text = "[" * 100 + "1" + "]" * 100
    assert parse_documents(text, "a") == [json.loads(text)]
    with pytest.raises(MlrackError, match="100 levels"):
        parse_documents("[" * 101 + "]" * 101, "a")


def test_a_file_past_the_size_limit_is_refused(tmp_path):
    with (tmp_path / "a.yaml").open("wb") as file:
        file.truncate(yamlfile.MAX_BYTES + 1)
    with pytest.raises(MlrackError, match="limit of 64 MiB"):
        read_documents(tmp_path / "a.yaml")


def test_what_is_dumped_reads_back_the_same():
    pick = random.Random(1)
    pieces = [*"yn01e._-+:#=<~ \n\t\r'\"é🙂\x85\ufeff\x00", "0x", "0o", "no", "<<", "---"]
    texts = ["".join(pick.choices(pieces, k=pick.randrange(5))) for _ in range(3000)]
    documents = [{text: [text, 1e22, 1e-9, -3, None, True, {}]} for text in texts]
    assert parse_documents(dump_documents(documents), "a") == documents


def test_upstreams_manifests_read_as_pyyaml_reads_them(upstream):
    for name in ("gpu-operator/v26.7.0.yaml", "pipelines/2.17.0.yaml"):
        theirs = yaml.load_all((upstream / name).read_bytes(), yaml.CSafeLoader)
        assert read_documents(upstream / name) == list(filter(None, theirs))
