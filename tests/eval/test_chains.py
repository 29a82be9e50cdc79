"""A report's chain figures are replayed, and must equal what decoding with each chain gives."""

import json

import pytest
from helpers import exported, tiny

import draftsmith
from draftsmith.config.recipe import EvalSettings
from draftsmith.engine.policy import PolicySpec, chain_policy
from draftsmith.engine.speculative_config import speculative_config
from draftsmith.eval.evaluation import Evaluation
from draftsmith.eval.statistics import acceptance_figures, count_prompt
from draftsmith.export.loading import load_drafter
from draftsmith.prompts import Conversation
from draftsmith.report.files import read_report
from draftsmith.report.schema import ProjectedSpeed
from draftsmith.report.text import for_serving

PROMPTS = ["abab", "What is 2+2?", "Go on"]
MAX_NEW_TOKENS = 20


@pytest.mark.parametrize(
    ("recipe", "temperature"),
    [
        *((name, 0) for name in ("eagle3", "dflash", "dspark", "hydra", "kangaroo", "distillspec", "lookup")),
        ("eagle3", 0.2),
    ],
)
def test_each_length_has_the_rounds_of_the_engine_itself(job, models, tmp_path, endless_chat, recipe, temperature):
    name = recipe
    if recipe != "lookup":
        keys = {"corpus.temperature": 0, "corpus.max_new_tokens": MAX_NEW_TOKENS, "train.heldout_rows": 0}
        keys |= {"train.max_steps": 25, "train.learning_rate": 0.01, "train.on_policy": 0, "eval.policy": "chain:2"}
        arguments = job(overrides=keys, prompts=tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": p} for p in PROMPTS]))
        arguments["draft"] = arguments["draft"] if recipe == "distillspec" else None
        name = str(draftsmith.train_drafter(recipe, **arguments) / "drafter")
    target = exported.loaded(models["target"])
    drafter = load_drafter(name, target)
    settings = EvalSettings(max_new_tokens=3 * MAX_NEW_TOKENS, temperature=temperature)
    conversations = [Conversation([{"role": "user", "content": text}]) for text in PROMPTS]
    evaluation = Evaluation(target, endless_chat, conversations, settings, seed=0)
    for length in (1, 3):
        config = speculative_config(PolicySpec.parse(chain_policy(length, settings.greedy)), drafter, settings)
        decoded = evaluation.decode("", config, drafter)
        expected = acceptance_figures([count_prompt(outputs) for outputs in decoded])
        # Each policy samples other responses from one seed.
        reference = decoded if temperature else evaluation.decode_baseline()
        assert 0 < expected.accepted < expected.drafted
        assert evaluation.chains(drafter, reference, 4)[str(length)] == expected


def test_a_card_quotes_the_chain_that_its_command_runs_and_an_ignored_penalty(job, tmp_path):
    target = tiny.save(tmp_path / "target")
    (tmp_path / "target/generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    run = draftsmith.run(
        "distillspec", **job(target=target, draft=target, eval__policy="tree:2,depth=1", eval__max_new_tokens=9)
    )
    report = read_report(run)
    assert report.overall.accepted_length <= 2 < report.chain["3"].accepted_length
    card = (exported.export(run / "drafter", "vllm") / "README.md").read_text()
    assert '"num_speculative_tokens": 3' in card and "tree:2" not in card and "Speedup" not in card
    assert f"chain of 3 that vLLM drafts: {report.chain['3'].accepted_length:.2f}" in card
    for text in (card, (run / "report/report.html").read_text()):
        assert "repetition_penalty" in text.replace("\\", "")

    def last_words(**speedups):
        speeds = [
            ProjectedSpeed.model_construct(batch_size=int(size[1:]), speedup=each) for size, each in speedups.items()
        ]
        return for_serving(report.model_copy(update={"by_batch_size": speeds}))[1]

    assert last_words(b1=1.5, b4=1.1, b16=0.9, b64=0.5).endswith(
        "size 4 (1.10x), and stops paying from batch size 16 (0.90x)."
    )
    assert "still pays at batch size 4" in last_words(b1=0.9, b4=1.2)
    assert "none of the batch sizes tried (1, 4)" in last_words(b1=0.9, b4=0.8)
