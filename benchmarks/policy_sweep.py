"""Is the policy that `tune` stored the best? Times it in turn with a sweep, on prompts that tuning did not see.

draftsmith tune --drafter runs/eagle3/drafter
python benchmarks/policy_sweep.py runs/eagle3/drafter --prompts gsm8k_test.jsonl
"""

import argparse

from harness import heading
from questions import with_interval

from draftsmith.config import EvalSettings, Runtime
from draftsmith.eval.comparison import compare_reports
from draftsmith.eval.measure import Evaluation, evaluation_prompts
from draftsmith.inference import Inference
from draftsmith.target.model import LanguageModel

SWEEP = ["chain:2", "tree:3,depth=2", "tree:5,depth=3", "tree:11,depth=4"]
SWEEP += [f"{policy},lookup=4" for policy in ("chain:1", "tree:3,depth=2", "tree:5,depth=3", "tree:7,depth=3")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("--prompts", nargs="*", default=[])
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    args = parser.parse_args()
    settings = EvalSettings(
        prompts=args.prompts, rows=args.rows, timed_rows=args.rows, max_new_tokens=args.max_new_tokens
    )
    pair = Inference(None, args.drafter, Runtime(), settings)
    target = LanguageModel.load(pair.checkpoint)
    drafters = {policy: pair.load_drafter(target) for policy in ["tuned", *SWEEP]}
    for policy in SWEEP:
        drafters[policy].policy = policy
    heading(target.hardware, f"{args.drafter}, tuned to {drafters['tuned'].policy}")
    evaluation = Evaluation(target, pair.chat, evaluation_prompts(settings, 0)[0], settings, 0)
    comparison = compare_reports({name: pair.identity | one for name, one in evaluation.side_by_side(drafters).items()})
    for name, figures in comparison["drafters"].items():
        print(f"{name:28}{with_interval(figures['overall'], 'speedup')}")
    closest = next(pair for pair in comparison["pairs"] if "tuned" in (pair["first"], pair["second"]))
    print(f"{closest['first']} over {closest['second']}: {with_interval(closest, 'speed_ratio')}")


if __name__ == "__main__":
    main()
