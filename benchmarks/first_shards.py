"""A smaller corpus made of a corpus's first shards, by links, so that one corpus serves budgets of any size.

python benchmarks/first_shards.py runs/shared 9 runs/shared-9
"""

import argparse
from collections import Counter
from pathlib import Path

from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, shard_counts, shard_path


def first_shards(corpus: Corpus, count: int, folder: Path) -> Path:
    if not (folder / MANIFEST).exists():
        folder.mkdir(parents=True, exist_ok=True)
        shards, totals = [shard_path(corpus.folder, index) for index in range(count)], Counter()
        for path in [*shards, *corpus.folder.glob("states-*")]:
            (folder / path.name).symlink_to(path.resolve())
        for path in shards:
            totals.update(shard_counts(path))
        changes = {
            "shard_sizes": corpus.shard_sizes[:count],
            "counts": {**totals, "conversations": totals["rows"]},
            "inputs": corpus.manifest.inputs | {"shards": count},
        }
        corpus.manifest.model_copy(update=changes).write(folder / MANIFEST)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("corpus", Path), ("shards", int), ("out", Path)):
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    print(Corpus(first_shards(Corpus(args.corpus), args.shards, args.out)).manifest.counts)
