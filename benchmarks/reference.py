"""The reference results: every family on one corpus and one budget, on the same prompts, greedy and sampled.

    python benchmarks/reference.py --train dolly gsm8k_train.jsonl gpteacher_codegen.json oasst_prompts.jsonl \\
        --eval spec_bench_question.jsonl gsm8k_test.jsonl HumanEval.jsonl.gz

It skips whatever is already in `--out`. Only the last of its `--steps` needs an idle machine.
"""

import argparse
import json
import logging
import statistics
from collections import defaultdict
from pathlib import Path

import harness  # noqa: F401 (it makes a fallback an error)
from questions import with_interval
from reference_speed import speeds
from reference_training import GROWN, STANDALONE, train, write_corpus

import draftsmith
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.prompts import PromptSource, select_prompts

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAINING_WEIGHTS = (67, 19, 9, 5)
FROM_EACH_CATEGORY, FROM_EACH_OTHER_SET = 6, 21  # Spec-Bench has 13 categories, so this makes 120
TEMPERATURES, REPLY_TOKENS = (0, 1), 128
# Ranked drafts for all, so that the figures differ only by the drafter. Six nodes make a cheap pass on a CPU.
POLICIES = {SMALL: "tree:5,depth=3", LARGE: "chain:3,verifier=match"}


def sample_prompts(files: list[str], path: Path) -> None:
    """First turns, in a seeded order."""
    groups = defaultdict(list)
    for file, name in zip(files, (None, "gsm8k", "humaneval"), strict=True):
        for prompt in select_prompts([PromptSource(path=file)], None, seed=9):
            if len(group := groups[name or prompt.category]) < (FROM_EACH_OTHER_SET if name else FROM_EACH_CATEGORY):
                group.append({"messages": first_prompt_messages(prompt), "category": name or prompt.category})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for group in groups.values() for row in group))


def print_table(out: Path, target: str, drafters: dict[str, str]) -> None:
    print(f"\n{target}\n| Drafter | Tokens read | CPU minutes | Length, T=0 | T=1 | Speedup, T=0 | T=1 | Projected |")
    lengths, timed = (
        [json.loads((out / f"{kind}-{target[-13:-9]}-{t}" / f"{file}.json").read_text()) for t in TEMPERATURES]
        for kind, file in (("lengths", "comparison"), ("speeds", "timings"))
    )
    for name in [*drafters, "assisted"]:
        stages = [json.loads(path.read_text())["result"] for path in (out / name).glob("stages/*/stage.json")]
        cells = [name, "", ""]
        if stages:
            minutes = float((out / name / "cpu_seconds.txt").read_text()) / 60
            cells[1:] = f"{sum(stage['tokens'] for stage in stages):,}", f"{minutes:.0f}"
        figures = [one["drafters"].get(drafters.get(name)) for one in lengths]
        cells += [with_interval(found["overall"], "accepted_length") if found else "" for found in figures]
        cells += [with_interval(one["figures"][name], "speedup") for one in timed]
        cells.append(", ".join(f"{one['projected'][name]:.2f}" for one in timed if name in one["projected"]))
        print("| " + " | ".join(cells) + " |")
    plain = (one["figures"]["lookup"]["baseline_tokens_per_second"] for one in timed)
    print("Plain:", *(f"{speed:.1f}" for speed in plain), "tokens a second")
    errors = [speedup / one["figures"][n]["speedup"] - 1 for one in timed for n, speedup in one["projected"].items()]
    typical = statistics.median(map(abs, errors))
    print(f"The projections are off by {min(errors):+.1%} to {max(errors):+.1%}, and by {typical:.1%} at the median")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs=4, required=True)
    parser.add_argument("--eval", nargs=3, required=True)
    parser.add_argument("--corpus", type=Path, help="a finished corpus of the smaller target's, to use instead")
    parser.add_argument("--out", type=Path, default=Path("runs/reference"))
    parser.add_argument("--targets", nargs="+", default=[SMALL, LARGE], choices=[SMALL, LARGE])
    parser.add_argument("--temperatures", nargs="+", type=int, default=TEMPERATURES, choices=TEMPERATURES)
    parser.add_argument("--steps", nargs="+", default=["train", "count", "time"], choices=["train", "count", "time"])
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("draftsmith").setLevel(logging.INFO)
    out, prompts = args.out, args.out / "prompts.jsonl"
    if not prompts.exists():
        sample_prompts(args.eval, prompts)
    sources = [{"path": path, "weight": weight} for path, weight in zip(args.train, TRAINING_WEIGHTS, strict=True)]
    for target in args.targets:
        recipes, rows = (GROWN, 3456) if target == SMALL else (STANDALONE, 160)
        if "train" in args.steps:
            given = args.corpus if target == SMALL else None
            corpus = given or write_corpus(out / f"corpus-{target[-13:-9]}", recipes[0], sources, rows)
            for recipe in recipes:
                train(out / recipe, recipe, target, corpus, args.train[0])
        drafters = {recipe: str(out / recipe / "drafter") for recipe in recipes}
        drafters |= {"undistilled": SMALL, "lookup": "lookup"} if target == LARGE else {"lookup": "lookup"}
        for temperature in args.temperatures:
            options = {"policy": POLICIES[target], "temperature": temperature, "max_new_tokens": REPLY_TOKENS}
            lengths, timings = (out / f"{kind}-{target[-13:-9]}-{temperature}" for kind in ("lengths", "speeds"))
            if "count" in args.steps and not (lengths / "comparison.json").exists():
                where = {"target": target, "prompts": prompts, "out": lengths, "threads": args.threads}
                draftsmith.compare(list(drafters.values()), timed_rows=0, **where, **options)
            if "time" in args.steps and not timings.exists():
                shorter = {"max_new_tokens": 48} if target == LARGE else {}
                measured = speeds(target, drafters, prompts, options | shorter, args.threads)
                timings.mkdir()
                (timings / "timings.json").write_text(json.dumps(measured))
        if "time" in args.steps and len(args.temperatures) == len(TEMPERATURES):
            print_table(out, target, drafters)


if __name__ == "__main__":
    main()
