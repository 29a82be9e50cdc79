import tracemalloc
from collections import Counter

import pytest
from pydantic import ValidationError

from draftsmith.errors import DraftsmithError
from draftsmith.prompts import Conversation, PromptSource, Selection, files_digest, select_prompts


def numbered(files, letter, count, **settings):
    return PromptSource(path=files.save(f"{letter}.txt", "\n".join(f"{letter} {n}" for n in range(count))), **settings)


def prompts(selection):
    return [each.messages[-1]["content"] for each in selection]


def asking(*turns):
    return Conversation([{"role": "user", "content": turn} for turn in turns])


def test_key_follows_the_user_turns_alone():
    # printf 'a b' | b2sum -l 64
    assert asking(" a\n b").key == int.from_bytes(bytes.fromhex("bb37dea5c027f928"), signed=True)
    assert Conversation([{"role": "system", "content": "S"}, *asking("a b").messages]).key == asking("a b").key
    assert asking("a", "b").key != asking("a b").key
    assert asking("caf\xe9").key == asking("cafe\u0301").key


def test_duplicates_and_evaluation_prompts_are_dropped_and_counted(files):
    rows = [
        {"prompt": "a", "category": "first"},
        {"prompt": " a ", "response": "another answer"},
        {"prompt": "a", "system": "S"},
        {"prompt": "a", "tools": [{"name": "f"}]},
        {"prompt": "held  out", "system": "S"},
        {"prompt": ""},
    ]
    source = PromptSource(path=files.save("a.jsonl", rows), skip_bad_rows=True)
    selection = select_prompts([source], None, 0, exclude=[asking("held out")])
    assert selection.counts == {"read": 5, "skipped": 1, "duplicates": 1, "evaluation_prompts": 1}
    kept = {each.origin[-1]: (each.category, len(each.messages), bool(each.tools)) for each in selection}
    assert kept == {"1": ("first", 1, False), "3": (None, 2, False), "4": (None, 1, True)}


def test_a_limit_samples_the_whole_input_by_seed(files):
    sources = [numbered(files, "a", 1000), numbered(files, "b", 3000)]
    chosen = prompts(select_prompts(sources, 400, 1))
    assert len(set(chosen)) == 400
    assert 70 < sum(prompt[0] == "a" for prompt in chosen) < 130
    assert 70 < sum(int(prompt[2:]) >= 2000 for prompt in chosen) < 130
    assert chosen == prompts(select_prompts(sources, 400, 1)) != prompts(select_prompts(sources, 400, 2))


@pytest.mark.parametrize(
    ("weights", "rows", "expected"),
    [
        ((3, 1), 40, (30, 10)),
        ((3, None), 40, (30, 10)),
        ((0.9, 0.1), 100, (50, 50)),
        ((3, 1), 999, (50, 200)),
        ((3, 1), None, (50, 200)),
    ],
)
def test_weights(files, caplog, weights, rows, expected):
    sources = [numbered(files, "a", 50, weight=weights[0]), numbered(files, "b", 200, weight=weights[1])]
    letters = [prompt[0] for prompt in prompts(select_prompts(sources, rows, 0))]
    assert Counter(letters) == dict(zip("ab", expected, strict=True))
    assert letters != sorted(letters)
    assert ("a.txt has 50 prompts for its share" in caplog.text) == (rows in (100, 999))


def test_digest_follows_content_and_weights_only(files):
    def digest(name, content, rows=None, seed=0, exclude=(), weight=None):
        source = PromptSource(path=files.save(name, content), weight=weight)
        return select_prompts([source], rows, seed, exclude).digest

    plain = digest("a.txt", "a\nb")
    assert plain == digest("b.csv", "prompt\na\nb", rows=1, seed=5, exclude=[asking("a")])
    assert len({plain, digest("a.txt", "a\nc"), digest("a.txt", "a\nb", weight=2)}) == 3


def test_selection_is_a_sequence(files):
    selection = select_prompts([numbered(files, "a", 5)], None, 0)
    whole = list(selection)
    assert sorted(prompts(whole)) == ["a 0", "a 1", "a 2", "a 3", "a 4"]
    assert (selection[-1], selection[1:4], selection[::-2]) == (whole[-1], whole[1:4], whole[::-2])


def test_digest_is_the_one_that_released_run_folders_store(files):
    rows = [{"prompt": "café", "category": "c", "tools": [{"name": "f"}]}, {"prompt": "Q", "response": "A"}]
    selection = select_prompts([PromptSource(path=files.save("a.jsonl", rows))], None, 0)
    assert selection.digest == "4fa5dfd876114d998484b85b766d85f5ce1089fdbc99dee7ffa71f344a7fb2a5"


def test_a_saved_selection_loads_unchanged(files):
    rows = [{"prompt": f"café\u2028{n}\r\n", "category": "c", "tools": [{"name": "f"}]} for n in range(5)]
    selection = select_prompts([PromptSource(path=files.save("caf\udce9.jsonl", rows))], None, 0)
    selection.save(files.folder / "saved")
    loaded = Selection.load(files.folder / "saved")
    assert list(loaded) == list(selection)
    assert (loaded.counts, loaded.digest) == (selection.counts, selection.digest)


def test_a_saved_selection_that_is_cut_off_or_newer_is_refused(tmp_path):
    path = tmp_path / "saved"
    Selection.from_conversations([asking("a"), asking("b")]).save(path)
    assert prompts(Selection.load(path)) == ["a", "b"]
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-1]))
    with pytest.raises(DraftsmithError, match="damaged"):
        Selection.load(path)
    path.write_text("".join(lines).replace('"format_version":2', '"format_version":3'))
    with pytest.raises(DraftsmithError, match="format version 3"):
        Selection.load(path)


def test_files_digest_follows_bytes_and_options_but_not_paths(files):
    def digest(name, content, **options):
        return files_digest([PromptSource(path=files.save(name, content), **options)])

    assert digest("a.txt", "a") == digest("moved/b.txt", "a")
    assert len({digest("a.txt", "a"), digest("a.txt", "b"), digest("a.txt", "a", weight=2)}) == 3
    assert files_digest([PromptSource(path="-")]) is None


def test_nothing_left_is_refused(files):
    with pytest.raises(DraftsmithError, match="No prompts are left"):
        select_prompts([numbered(files, "a", 1)], None, 0, exclude=[asking("a 0")])


def test_memory_stays_within_35_bytes_a_row(files):
    def peak(count):
        source = numbered(files, "a", count, container="text")
        tracemalloc.start()
        select_prompts([source], None, 0)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # Pays for the imports.
    assert peak(30_000) - peak(10) < 35 * 30_000


@pytest.mark.parametrize("settings", [{"weight": 0}, {"weight": float("inf")}, {"colum": "a"}])
def test_source_is_strict(settings):
    with pytest.raises(ValidationError):
        PromptSource(path="a", **settings)
