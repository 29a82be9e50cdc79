"""Does distillation raise accepted length? DistillSpec and AdaSPEC at equal compute, beside the undistilled draft.

    python benchmarks/distillation_gain.py --train gsm8k_train.jsonl --test gsm8k_test.jsonl

Both train on one corpus. Compute is counted in matmul FLOPs, AdaSPEC's reference and scoring included.
Greedy replies are the same with any draft, so the target writes them once and each draft's rounds are replayed on
them; the first few are checked against the engine's. Training that was cut off goes on where it stopped.
"""

import argparse
import logging
from pathlib import Path

from harness import heading

import draftsmith
from draftsmith.config.loader import load_recipe
from draftsmith.config.recipe import EvalSettings, RuntimeSettings, SamplingParams, TemplateSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.engine.engine import Engine, Request
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.engine.replay import ReplayEngine, TargetTrace
from draftsmith.engine.speculative_config import PolicySpec, autoregressive_config, speculative_config
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.eval.statistics import PromptCounts, length_gain, summarise
from draftsmith.export.loading import load_drafter
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec

DEPTH, CHECKED = 4, 4


def flops_per_token(target: ModelSpec, draft: ModelSpec, reply_share: float, keep: float) -> tuple[float, float]:
    """For plain distillation and for AdaSPEC's second stage. A weight costs 2 forward and 4 backward."""

    def body_and_head(model: ModelSpec) -> tuple[int, float]:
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
    parser.add_argument("--steps", type=int, default=26, help="in each of AdaSPEC's stages")
    parser.add_argument("--test-rows", type=int, default=192)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("draftsmith").setLevel(logging.INFO)

    shared = {"runtime.threads": args.threads}
    writing = {"corpus.rows": args.rows, "corpus.max_new_tokens": 160, "corpus.temperature": 0.0}
    corpus = draftsmith.build_corpus(
        "adaspec", prompts=args.train, eval_prompts=args.test, out=args.out / "corpus", overrides=shared | writing
    )
    recipe, hardware = load_recipe("adaspec", {}), choose_hardware(RuntimeSettings(threads=args.threads))
    target, draft = ModelSpec(recipe.target, hardware), ModelSpec(str(recipe.draft), hardware)
    counts = Corpus(corpus).manifest.counts
    plain, selective = flops_per_token(
        target, draft, counts["reply_tokens"] / counts["tokens"], recipe.stage("draft").keep
    )
    steps = {"adaspec": args.steps, "distillspec": round(args.steps * (plain + selective) / plain)}
    for name, count in steps.items():
        draftsmith.train_drafter(
            name, corpus=corpus, out=args.out / name, overrides=shared | {"train.max_steps": count}
        )

    model, chat = LanguageModel.load(target), ChatTokenizer(target, TemplateSettings())
    prompts, _ = evaluation_prompts(EvalSettings(prompts=args.test, rows=args.test_rows), seed=0)
    requests = [Request(chat.encode(prompt, first_prompt_messages(prompt)), 128) for prompt in prompts]
    replies = Engine(model, chat.stop_ids, autoregressive_config(SamplingParams()), batch_size=96).generate(requests)
    results = {}
    for name, folder in ({"undistilled": draft.name} | {name: args.out / name / "drafter" for name in steps}).items():
        drafter = load_drafter(str(folder), model)
        strategy = speculative_config(PolicySpec.parse(f"chain:{DEPTH}"), drafter, SamplingParams())
        replays = ReplayEngine(model, TargetTrace(model, replies, None), strategy, drafter, 96).run()
        for real in Engine(model, chat.stop_ids, strategy, drafter, CHECKED).generate(requests[:CHECKED]):
            assert [counts[:2] for counts in real.rounds] == [counts[:2] for counts in replays[real.index].rounds]
        results[name] = [PromptCounts.of(reply.index, "", [reply]) for reply in replays]

    def gain(ours: str, theirs: str) -> str:
        value, (low, high) = length_gain(results[ours], results[theirs]).values()
        return f"{value:+.2f} [{low:+.2f}, {high:+.2f}]"

    heading(hardware, f"A corpus of {counts['reply_tokens']:,} reply tokens, {len(prompts)} test prompts")
    print("| Draft | Steps | Accepted length | Acceptance rate | Gain over undistilled |\n|---|---|---|---|---|")
    for name, shown in (("undistilled", 0), ("distillspec", steps["distillspec"]), ("adaspec", f"2 x {args.steps}")):
        figures = summarise(results[name], [], [])
        length, rate = figures["accepted_length"], figures["acceptance_rate"]
        print(f"| {name} | {shown} | {length:.2f} | {rate:.3f} | {gain(name, 'undistilled')} |")
    print("AdaSPEC minus DistillSpec:", gain("adaspec", "distillspec"))


if __name__ == "__main__":
    main()
