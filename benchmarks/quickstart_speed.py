"""Is the quickstart's drafter faster than plain decoding by itself, and with lookup faster than lookup alone?

    make quickstart && python benchmarks/quickstart_speed.py --questions spec_bench_question.jsonl

Each of the three takes its fastest policy on the built-in tuning prompts, and is then timed on the questions.
"""

import argparse
from collections.abc import Iterator, Sequence

from harness import heading
from questions import REPLY_TOKENS, Questions, counts_of, with_interval

from draftsmith.config.recipe import DecodingSettings
from draftsmith.drafters.families.lookup import Lookup
from draftsmith.engine.engine import Engine, RequestOutput
from draftsmith.eval.statistics import speed_figures, summarise
from draftsmith.eval.timing import time_engines
from draftsmith.export.loading import load_drafter, read_record
from draftsmith.tune.calibration import CalibrationSet

LOOKUP_POLICIES = [
    "chain:2",
    "chain:3",
    "chain:5",
    "chain:8",
    "chain:5,confidence=0.3",
    "tree:5",
    "tree:5,confidence=0.1",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", required=True)
    parser.add_argument("--drafter", default="runs/quickstart/drafter")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    questions, lookup = Questions([args.questions], args.rows, seed=args.seed), Lookup()
    drafter, tuned = load_drafter(args.drafter, questions.target), read_record(args.drafter).tuning["tokens_per_second"]
    lookups = CalibrationSet(questions.target, questions.chat, DecodingSettings(), rows=24).speeds(
        lookup, LOOKUP_POLICIES
    )
    entrants = {
        "none": (None, ""),
        "the drafter by itself": (drafter, max((p for p in tuned if "lookup" not in p), key=tuned.get)),
        "the drafter with lookup": (drafter, max((p for p in tuned if "lookup" in p), key=tuned.get)),
        "lookup alone": (lookup, max(lookups, key=lookups.get)),
    }
    engines = {name: questions.engine(*entrant) for name, entrant in entrants.items()}

    def decode(engine: Engine, rows: Sequence[int], limit: int) -> Iterator[RequestOutput]:
        return engine.stream([questions.requests[rows[0]]._replace(max_new_tokens=limit)])

    batches = [(None, [row]) for row in range(len(questions.requests))]
    timings, _, replies, _ = time_engines(engines, batches, decode, REPLY_TOKENS)
    heading(questions.target.hardware, f"{len(questions.requests)} questions, greedy, batch 1")
    print("| Drafter | Policy | Accepted length | Tokens a second | Speedup | Identical replies |\n" + "|---" * 6 + "|")
    for name in engines:
        figures = summarise(counts_of(replies[name]), timings[name], timings["none"])
        same = sum(a.token_ids == b.token_ids for a, b in zip(replies[name], replies["none"], strict=True))
        print(
            f"| {name} | {entrants[name][1]} | {figures['accepted_length']:.2f} | {figures['tokens_per_second']:.1f} "
            f"| {with_interval(figures, 'speedup')} | {same} |"
        )
    merged = speed_figures(timings["the drafter with lookup"], timings["lookup alone"])
    print("With lookup, over lookup alone:", with_interval(merged, "speedup"))


if __name__ == "__main__":
    main()
