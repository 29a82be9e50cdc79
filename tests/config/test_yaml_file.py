import pytest

from draftsmith.config.yaml_file import parse_value, read_recipe_file, recipe_text
from draftsmith.errors import DraftsmithError

RECIPE = 'seed: 1  # note\ntrain:\n  rate: 1e-4\n  system: "café\tnoir"\n'
EXPECTED = {"seed": 1, "train": {"rate": 0.0001, "system": "café\tnoir"}}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "r.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_recipe_file(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, line_end):
    assert read(RECIPE.replace("\n", line_end).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new"), [(": ", ":\t"), ("  #", "\t#"), ("\n", "\t\n\t\n"), (": ", "\xa0:\xa0"), ("  ", "\xa0\xa0")]
)
def test_tabs_and_no_break_spaces_with_one_meaning(read, old, new):
    assert read(RECIPE.replace(old, new)) == EXPECTED


def test_merged_keys_may_be_overridden(read):
    recipe = read("a: &a {x: 1, y: 2}\nb:\n  <<: *a\n  y: 3\n")
    assert recipe["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 0.0001),
        ("010", 10),
        ("10_000", 10000),
        ("1:30", "1:30"),
        ("no", "no"),
        ("False", False),
        ("null", None),
        ("2024-01-02", "2024-01-02"),
        ("chain:4", "chain:4"),
        ("Règle\xa0:\xa0bref", "Règle\xa0:\xa0bref"),
        ('"1"', "1"),
        ("[1, a]", [1, "a"]),
    ],
)
def test_values_mean_the_same_in_a_file_and_on_the_command_line(read, text, value):
    for parsed in [parse_value(text), read(f"key: {text}")["key"]]:
        assert (parsed, type(parsed)) == (value, type(value))


def test_a_sentence_on_the_command_line_stays_whole():
    assert parse_value("Rule: be #1") == "Rule: be #1"
    with pytest.raises(DraftsmithError, match=r"--set value '\[1, 2'"):
        parse_value("[1, 2")


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("a:\n  b: 1\n  b: 2\n", ":3: .*'b' is already set on line 2"),
        ("a: &a {x: 1}\nb:\n  <<: *a\n  y: 1\n  y: 2\n", ":5: .*'y' is already set on line 4"),
        ("a:\n\tb: 1\n", ":2: .*Indent with spaces"),
        ("a:\n\tb: 1\n\tc:\n\t\td: 2\n", ":2: .*Indent with spaces"),
        ('a: "open\nb: 1\nc: 2\n', ":1: .*end of stream"),
        ("a: 1\nb: Rule: be brief\n", ":2: .*in quotes"),
        ('a: "C:\\data"\n', ":1: .*single quotes"),
        ("a: 1\n---\nb: 2\n", ":2: .*one recipe"),
        ("a: !!python/name:os.getcwd\n", ":1: .*could not determine a constructor"),
        ("# nothing\n", ": The file holds no settings"),
        ("a: " + "[" * 2000, ".*nested too deeply"),
        ("a: &a [1]\nb: [" + "*a, " * 21 + "]", ":2: .*over the limit of 20 aliases"),
        ("#" * 1_000_001, ": The file is over the limit of 1,000,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(read, content, pattern):
    with pytest.raises(DraftsmithError, match=rf"r\.yaml{pattern}"):
        read(content)


def test_a_written_recipe_reads_back_unchanged_and_in_order(tmp_path):
    texts = ["010", "1e-4", "no", "null", "2024-01-02", "=", "<<", "", " a ", "\xa0café\xa0", "a:\tb\r\n", "\x85 #"]
    shared = [1e-05, 1.0, None, True]
    recipe = {"z": texts, **{f"key{number}": shared for number in range(30)}, "a": {}}
    (tmp_path / "r.yaml").write_text(recipe_text(recipe), encoding="utf-8")
    assert list(read_recipe_file(tmp_path / "r.yaml").items()) == list(recipe.items())


def test_a_missing_file(tmp_path):
    with pytest.raises(DraftsmithError, match="No such file"):
        read_recipe_file(tmp_path / "r.yaml")
