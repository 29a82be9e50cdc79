"""Reads a corpus with pyarrow alone."""

import pyarrow.parquet as pq


def column(run, name):
    shards = sorted((run / "corpus").glob("shard-*.parquet"))
    return [value for shard in shards for value in pq.read_table(shard)[name].to_pylist()]


def prompt_keys(run):
    return column(run, "prompt_key")
