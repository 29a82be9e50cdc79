import gzip
import json
from types import SimpleNamespace

import pytest

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.plain_text import check_text, pack_text
from draftsmith.corpus.shards import read_shard, shard_path
from draftsmith.errors import DraftsmithError


def packed_text(folder, source):
    def tokenize_by_character(texts, **_):
        return SimpleNamespace(input_ids=[list(map(ord, text)) for text in texts])

    pack_text(folder / "packed", TrainSettings(text=str(source)), tokenize_by_character, "|")
    [token_ids] = read_shard(shard_path(folder / "packed", 0))["token_ids"].to_pylist()
    return "".join(map(chr, token_ids))


def test_compressed_text_and_tables_are_read(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("Café.\r\n\r\nTwo.".encode()))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "NA"}\n{"id": 2}\n{"text": "1.10"}\n'))
    (tmp_path / "c.ndjson.gz").write_bytes(gzip.compress(b'{"text": "Three"}\n'))
    assert packed_text(tmp_path, tmp_path / "*.gz") == "Café.\n\nTwo.\n\n|NA|1.10|Three|"


def test_a_hub_path_means_what_it_means_for_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.csv").write_text("text\nother\n")
    (tmp_path / "set/test.csv").write_text("text\nNA\n007\n")
    assert packed_text(tmp_path, f"hf:{tmp_path}/set::test") == "NA|007|"


@pytest.mark.parametrize(
    ("rows", "pattern"), [([{"prompt": "a"}], "its columns are prompt"), ([{"text": 7}], r"a\.jsonl:1 .*no text")]
)
def test_a_table_without_text_is_refused(tmp_path, rows, pattern):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(DraftsmithError, match=pattern):
        check_text(TrainSettings(text=str(tmp_path / "a.jsonl")))
