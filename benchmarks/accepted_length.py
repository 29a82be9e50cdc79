"""The accepted length of runs' drafters for SmolLM2-135M on short questions, each beside its untrained self.

    python benchmarks/accepted_length.py --questions spec_bench_question.jsonl runs/medusa runs/hydra runs/eagle3

Greedy replies are the same with any drafter, so the target writes them once and each drafter's rounds are replayed
on them. The first two prompts are checked against the engine.
"""

import argparse
import json
from pathlib import Path

import torch
from harness import heading
from questions import Questions, counts_of, with_interval

from draftsmith.config.loader import load_recipe
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.eval.statistics import by_position, length_gain, rounds_of, summarise
from draftsmith.export.loading import load_drafter
from draftsmith.pipeline.drafter_init import DrafterInit

CHAIN, CHECKED = "chain:3", 2


def untrained_self(run: Path, trained: Drafter, questions: Questions) -> Drafter:
    counts = torch.zeros(questions.target.vocab_size)
    if (vocabulary := getattr(trained, "vocabulary", None)) is not None:
        counts[vocabulary.cpu()] = 1
    recipe = load_recipe(run / "recipe.yaml", {})
    torch.manual_seed(recipe.seed)
    return DrafterInit(recipe, questions.checkpoint, lambda: counts).create(questions.target).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--tree", default="tree:32")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    questions = Questions([args.questions], args.rows, args.threads)
    drafters = {run: load_drafter(str(run / "drafter"), questions.target) for run in args.runs}
    questions.transcribe({layer for drafter in drafters.values() for layer in drafter.feature_layers})
    heading(questions.target.hardware, f"{len(questions.prompts)} questions")

    def length(replies: list) -> str:
        return with_interval(summarise(counts_of(replies), [], []), "accepted_length")

    print(f"| Run | Tokens read | Seconds | {CHAIN} | Gain over untrained | 1st, 2nd draft accepted | {args.tree} |")
    print("|---" * 7 + "|")
    print("| lookup | | | {} | | | {} |".format(*(length(questions.replay(Lookup(), p)) for p in (CHAIN, args.tree))))
    for run, drafter in drafters.items():
        chains, trees = questions.replay(drafter, CHAIN), questions.replay(drafter, args.tree)
        for real in questions.engine(drafter, CHAIN, CHECKED).generate(questions.requests[:CHECKED]):
            assert [counts[:3] for counts in real.rounds] == [counts[:3] for counts in chains[real.index].rounds]
        gain = length_gain(
            counts_of(chains), counts_of(questions.replay(untrained_self(run, drafter, questions), CHAIN))
        )
        stages = [json.loads(path.read_text())["result"] for path in run.glob("stages/*/stage.json")]
        cells = [
            run.name,
            f"{sum(stage['tokens'] for stage in stages):,}",
            f"{sum(stage['seconds'] for stage in stages):.0f}",
            length(chains),
            with_interval(gain, "accepted_length_gain", "+"),
            ", ".join(f"{position['acceptance_rate']:.3f}" for position in by_position(rounds_of(chains))[:2]),
            length(trees),
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
