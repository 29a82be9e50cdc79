"""Reads what a run left behind, without the package's own readers."""

import json

import pyarrow.parquet as pq


def rows_of(run):
    return [row for path in sorted(run.glob("corpus/*.parquet")) for row in pq.read_table(path).to_pylist()]


def result(run, stage="draft"):
    return json.loads((run / "stages" / stage / "stage.json").read_text())["result"]


def heldout(run, key="eval_loss", stage="draft"):
    return [entry[key] for entry in result(run, stage)["log"] if key in entry]
