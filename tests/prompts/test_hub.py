"""The real `datasets` finds the files of these Hub datasets, in a folder laid out like a repository."""

import pytest

from draftsmith.errors import DraftsmithError
from draftsmith.prompts import PromptSource, read_prompts

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main-train.csv}, {split: test, path: main-test.csv}]
- config_name: other
  data_files: [{split: dev, path: other.csv}]
---
"""


@pytest.fixture
def read(files, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", files.folder / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    files.save("set/README.md", CARD)
    for name, rows in {"main-train": "NA\n007", "main-test": "1.10", "other": "null"}.items():
        files.save(f"set/{name}.csv", f"prompt\n{rows}\n")

    def prompts(choice):
        source = PromptSource(path=f"hf:{files.folder}/set{choice}")
        return [each.messages[0]["content"] for each in read_prompts(source)]

    return prompts


def test_config_and_split_are_chosen_and_text_stays_text(read):
    assert read(":main") == ["NA", "007"]
    assert read(":main:test") == ["1.10"]
    assert read(":other") == ["null"]


@pytest.mark.parametrize(
    ("choice", "pattern"),
    [("", "main.*other"), (":wrong", "main.*other"), (":main:dev", "'train', 'test'"), (":a:b:c", "CONFIG:SPLIT")],
)
def test_a_wrong_choice_lists_the_right_ones(read, choice, pattern):
    with pytest.raises(DraftsmithError, match=pattern):
        read(choice)
