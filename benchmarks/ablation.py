"""What each choice in the EAGLE-3 recipe is worth, one change at a time, for the same minutes of training.

    python benchmarks/ablation.py --corpus CORPUS --validation mtbench101.jsonl dolly_test.json gsm8k_train.jsonl

It trains on the corpus's first shard, and measures on validation prompts that the corpus lacks. Finished changes are
kept, so it can be stopped and started again.
"""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from common.engines import SMOLLM2_135M, PretrainedTarget
from common.figures import print_heading, print_table, with_interval
from common.questions import counts_of, replay, short_questions

import draftsmith
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import MANIFEST, shard_counts, shard_path
from draftsmith.eval.statistics import acceptance_figures, length_gain
from draftsmith.export.loading import load_drafter
from draftsmith.report.schema import PromptCounts

POLICY = "tree:5"
BASE = {
    "drafter": {"family": "eagle3", "depth": 1, "vocab_size": 4096, "train_head": False},
    "drafter.feature_layers": [2, 21, 28],
    "drafter.key_value_heads": 9,
    "drafter.mlp_width": 768,
    "train": {"minutes": 1, "epochs": 99, "batch_rows": 4, "learning_rate": 1.2e-3, "heldout_rows": 0},
    "train.save_steps": 10_000,
    "eval": {},
}
CHANGES = {
    "base": {},
    "no induction heads": {"drafter.wired": False},
    "the paper's shape": {
        "drafter.feature_layers": [2, 15, 27],
        "drafter.key_value_heads": 3,
        "drafter.mlp_width": 1536,
    },
    "LM head trained": {"drafter.train_head": True},
    "vocabulary 8192": {"drafter.vocab_size": 8192},
    "Muon, batch size 8": {"train.optimizer": "muon", "train.batch_rows": 8, "train.learning_rate": 3e-3},
    "hard labels": {"train.objective": "hard_labels"},
    "LK hybrid": {"train.objective": "lk_hybrid"},
    "3 steps": {"drafter.depth": 3},
    "3 steps, in the last fifth": {"drafter.depth": 3, "train.unroll_after": 0.8},
    "hidden states not cached": {"corpus.keep_states_gb": 0},
    "twice the corpus": {"shards": 2},
    "twice the training": {"train.minutes": 2},
}


def first_shards(corpus: Corpus, count: int, folder: Path) -> Path:
    """Make a smaller corpus out of links to the first shards."""
    if (folder / MANIFEST).exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    shards = [shard_path(corpus.folder, index) for index in range(count)]
    for path in [*shards, *corpus.folder.glob("states-*")]:
        (folder / path.name).symlink_to(path.resolve())
    totals = sum((Counter(shard_counts(path)) for path in shards), Counter())
    changes = {
        "shard_sizes": corpus.shard_sizes[:count],
        "counts": {**totals, "conversations": totals["rows"]},
        "inputs": corpus.manifest.inputs | {"shards": count},
    }
    corpus.manifest.model_copy(update=changes).write(folder / MANIFEST)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--validation", nargs="+", required=True)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=CHANGES)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    args = parser.parse_args()
    corpus = Corpus(args.corpus)
    seen = {key for shard in range(len(corpus.shard_sizes)) for key in corpus.shard(shard)["prompt_key"].to_pylist()}
    target = PretrainedTarget(SMOLLM2_135M, threads=1)
    requests = short_questions(target, args.validation, count=16, seed=77, exclude=seen)
    outputs = target.engine(batch_size=96).generate(requests)
    rows = []
    counts = {}
    for name in CHANGES:
        folder = args.out / "".join(filter(str.isalnum, name))
        counts_file = folder / "counts.json"
        if name in ("base", *args.only) and not counts_file.exists():
            overrides = BASE | CHANGES[name] | {"runtime.threads": 1}
            num_shards = overrides.pop("shards", 1)
            small_corpus = first_shards(corpus, num_shards, args.out / f"corpus-{num_shards}")
            draftsmith.train_drafter("eagle3", corpus=small_corpus, out=folder, overrides=overrides)
            replayed = replay(target, outputs, load_drafter(str(folder / "drafter"), target.model), POLICY)
            counts_file.write_text(json.dumps([asdict(prompt) for prompt in counts_of(replayed)]))
        if counts_file.exists():
            counts[name] = [PromptCounts(**prompt) for prompt in json.loads(counts_file.read_text())]
            stage = json.loads((folder / "stages/draft/stage.json").read_text())["result"]
            length = acceptance_figures(counts[name]).accepted_length
            gain = with_interval(length_gain(counts[name], counts["base"]), "accepted_length_gain", "+")
            rows.append([name, stage["steps"], f"{stage['seconds']:.0f}", f"{length:.2f}", gain])
    print_heading(target.hardware, f"{len(requests)} validation prompts, {POLICY}")
    print_table(["Change", "Steps", "Seconds", "Accepted length", "Gain over the base"], rows)


if __name__ == "__main__":
    main()
