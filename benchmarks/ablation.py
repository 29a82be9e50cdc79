"""What each choice in the EAGLE-3 recipe is worth, one change at a time, for the same minutes of training.

    python benchmarks/ablation.py --corpus runs/shared --validation mtbench101.jsonl dolly_test.json gsm8k_train.jsonl

It trains on the corpus's first shard, and measures on validation prompts that the corpus lacks. Finished rows are
kept, so it can be stopped, or split over processes with `--only`.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from first_shards import first_shards
from harness import heading
from questions import Questions, counts_of, with_interval

import draftsmith
from draftsmith.corpus.reader import Corpus
from draftsmith.eval.statistics import PromptCounts, length_gain, summarise
from draftsmith.export.loading import load_drafter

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
    "attention not wired": {"drafter.wired": False},
    "the paper's shape": {
        "drafter.feature_layers": [2, 15, 27],
        "drafter.key_value_heads": 3,
        "drafter.mlp_width": 1536,
    },
    "head trained": {"drafter.train_head": True},
    "vocabulary 8192": {"drafter.vocab_size": 8192},
    "Muon, 8 rows": {"train.optimizer": "muon", "train.batch_rows": 8, "train.learning_rate": 3e-3},
    "hard labels": {"train.objective": "hard_labels"},
    "LK hybrid": {"train.objective": "lk_hybrid"},
    "3 steps": {"drafter.depth": 3},
    "3 steps, in the last fifth": {"drafter.depth": 3, "train.unroll_after": 0.8},
    "states not kept": {"corpus.keep_states_gb": 0},
    "twice the corpus": {"shards": 2},
    "twice the training": {"train.minutes": 2},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--validation", nargs="+", required=True)
    parser.add_argument("--only", nargs="+", choices=CHANGES, default=CHANGES)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    args = parser.parse_args()
    corpus = Corpus(args.corpus)
    seen = {key for shard in range(len(corpus.shard_sizes)) for key in corpus.shard(shard)["prompt_key"].to_pylist()}
    questions = Questions(args.validation, 16, threads=1, seen=seen)
    folders = {name: args.out / "".join(filter(str.isalnum, name)) for name in CHANGES}
    for name in (name for name in args.only if not (folders[name] / "counts.json").exists()):
        overrides = BASE | CHANGES[name] | {"runtime.threads": 1}
        part = first_shards(corpus, shards := overrides.pop("shards", 1), args.out / f"corpus-{shards}")
        draftsmith.train_drafter("eagle3", corpus=part, out=folders[name], overrides=overrides)
        drafter = load_drafter(str(folders[name] / "drafter"), questions.target)
        questions.transcribe(drafter.feature_layers)
        counts = counts_of(questions.replay(drafter, POLICY))
        (folders[name] / "counts.json").write_text(json.dumps([asdict(prompt) for prompt in counts]))

    done = {name: folder for name, folder in folders.items() if (folder / "counts.json").exists()}
    results = {n: [PromptCounts(**p) for p in json.loads((f / "counts.json").read_text())] for n, f in done.items()}
    heading(questions.target.hardware, f"{len(questions.prompts)} validation prompts, {POLICY}")
    print("| Change | Steps | Seconds | Accepted length | Gain over the base |\n" + "|---" * 5 + "|")
    for name, counts in results.items() if "base" in results else ():
        stage = json.loads((done[name] / "stages/draft/stage.json").read_text())["result"]
        gain = with_interval(length_gain(counts, results["base"]), "accepted_length_gain", "+")
        length = summarise(counts, [], [])["accepted_length"]
        print(f"| {name} | {stage['steps']} | {stage['seconds']:.0f} | {length:.2f} | {gain} |")


if __name__ == "__main__":
    main()
