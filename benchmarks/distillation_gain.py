"""Does distillation raise accepted length? DistillSpec and AdaSPEC at equal compute, beside the undistilled draft.

    python benchmarks/distillation_gain.py --train gsm8k_train.jsonl --test gsm8k_test.jsonl

Both train on one corpus. Compute is counted in matmul FLOPs, AdaSPEC's reference and scoring included.
A run that was cut off goes on where it stopped.
"""

import argparse
import logging
from pathlib import Path

import draftsmith
from draftsmith.config import EvalSettings, Runtime, Template
from draftsmith.corpus.reader import Corpus
from draftsmith.eval.measure import Evaluation, evaluation_prompts
from draftsmith.eval.report import write_report
from draftsmith.eval.statistics import PromptCounts, length_gain
from draftsmith.formats.drafter import load_drafter
from draftsmith.recipe_book import load_recipe
from draftsmith.target.chat import Chat
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.hardware import choose_hardware
from draftsmith.target.model import LanguageModel


def flops_per_token(target: Checkpoint, draft: Checkpoint, reply_share: float, keep: float) -> tuple[float, float]:
    """For plain distillation and for AdaSPEC's second stage. A weight costs 2 forward and 4 backward."""

    def body_and_head(model: Checkpoint) -> tuple[int, float]:
        head = model.config.vocab_size * model.config.hidden_size
        return model.parameter_count - head * (1 if model.config.tie_word_embeddings else 2), head * reply_share

    (target_body, target_head), (draft_body, draft_head) = body_and_head(target), body_and_head(draft)
    bodies, loss = 2 * target_body + 6 * draft_body, 2 * target_head + 6 * draft_head
    scoring = 2 * draft_body + 2 * target_head + 4 * draft_head
    return bodies + loss, bodies + scoring + keep * loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/distillation-gain"))
    parser.add_argument("--rows", type=int, default=320, help="in the corpus")
    parser.add_argument("--steps", type=int, default=36, help="in each of AdaSPEC's stages")
    parser.add_argument("--test-rows", type=int, default=64)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("draftsmith").setLevel(logging.INFO)

    shared = {"runtime.threads": args.threads}
    writing = {"corpus.rows": args.rows, "corpus.max_new_tokens": 160, "corpus.temperature": 0.0}
    corpus = draftsmith.build_corpus(
        "adaspec",
        prompts=args.train,
        eval_prompts=args.test,
        out=args.out / "corpus",
        overrides=shared | writing,
    )
    recipe, hardware = load_recipe("adaspec", {}), choose_hardware(Runtime(threads=args.threads))
    target, draft = Checkpoint(recipe.target, hardware), Checkpoint(str(recipe.draft), hardware)
    counts = Corpus(corpus).manifest.counts
    plain, selective = flops_per_token(
        target, draft, counts["reply_tokens"] / counts["tokens"], recipe.stage("draft").keep
    )
    steps = {"adaspec": args.steps, "distillspec": round(args.steps * (plain + selective) / plain)}
    for name, count in steps.items():
        draftsmith.train_drafter(
            name, corpus=corpus, out=args.out / name, overrides=shared | {"train.max_steps": count}
        )

    settings = EvalSettings(prompts=args.test, rows=args.test_rows, timed_rows=0, policy="chain:4")
    model = LanguageModel.load(target)
    evaluation = Evaluation(model, Chat(target, Template()), evaluation_prompts(settings, 0)[0], settings, 0)
    drafters = {name: load_drafter(str(args.out / name / "drafter"), model) for name in steps}
    content = evaluation.measure(load_drafter(draft.name, model), drafters)
    report = write_report(args.out / "report", {"target": target.name, "drafter": draft.name, **content})

    def per_prompt(result: dict) -> list[PromptCounts]:
        return [PromptCounts(**prompt) for prompt in result["by_prompt"]]

    def gain(ours: dict, theirs: dict) -> str:
        value, (low, high) = length_gain(per_prompt(ours), per_prompt(theirs)).values()
        return f"{value:+.2f} [{low:+.2f}, {high:+.2f}]"

    print(f"{hardware.describe()}; corpus of {counts['reply_tokens']:,} reply tokens; {args.test_rows} test prompts")
    print("| Draft | Steps | Accepted length | Gain over undistilled |\n|---|---|---|---|")
    print(f"| Undistilled | | {report['overall']['accepted_length']:.2f} | |")
    for name, shown in (("distillspec", steps["distillspec"]), ("adaspec", f"{args.steps} + {args.steps}")):
        result = report["rivals"][name]
        print(f"| {name} | {shown} | {result['overall']['accepted_length']:.2f} | {gain(result, report)} |")
    print("AdaSPEC minus DistillSpec:", gain(report["rivals"]["adaspec"], report["rivals"]["distillspec"]))


if __name__ == "__main__":
    main()
