"""What every trained family must do. It runs over the table of families, with no code for any one of them."""

import pytest
import tiny

import draftsmith
from draftsmith.config import TrainSettings
from draftsmith.decode.engine import Request
from draftsmith.drafters import FAMILIES
from draftsmith.formats.corpus import Row
from draftsmith.formats.drafter import load_drafter
from draftsmith.target.checkpoint import Checkpoint
from draftsmith.target.model import LanguageModel
from draftsmith.train.batches import collate
from draftsmith.train.distillation import Distillation

DEPTH, CPU = 3, {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module", params=FAMILIES)
def trained(request, models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfit")
    prompts = tiny.write_rows(folder / "prompts.jsonl", [{"prompt": text} for text in ("one", "two?", "and three")])
    overrides = {
        "drafter.family": request.param,
        "corpus.temperature": 0,
        "corpus.max_new_tokens": 21,
        "train.max_steps": 250,
        "train.learning_rate": 0.02,
        **{f"runtime.{key}": value for key, value in CPU.items()},
    }
    return draftsmith.train_drafter(
        "distillspec", **models, prompts=prompts, out=folder / "run", overrides=overrides
    ), prompts


def test_overfitted_exported_and_reloaded_it_has_nearly_every_draft_accepted(trained, tmp_path):
    run, prompts = trained
    report = draftsmith.evaluate(
        drafter=run / "drafter",
        prompts=prompts,
        out=tmp_path,
        max_new_tokens=21,
        policy=f"chain:{DEPTH}",
        timed_rows=0,
        **CPU,
    )
    assert report["overall"]["acceptance_rate"] > 0.9
    assert report["lossless"]["identical"] == 3


def test_the_training_forward_replays_the_engines_rounds_on_unseen_prompts(trained, models):
    target = LanguageModel.load(Checkpoint(models["target"], tiny.hardware()))
    drafter = load_drafter(str(trained[0] / "drafter"), target)
    requests = [Request(prompt, 60) for prompt in tiny.ragged_prompts(range(2, 14))]
    replies = tiny.engine(target, drafter, f"chain:{DEPTH}", batch_size=5).generate(requests)
    for reply in replies:
        prompt, count = reply.request.prompt, len(reply.token_ids)
        row = Row(prompt + reply.token_ids, [False] * len(prompt) + [True] * count)
        scores = Distillation(drafter, target, TrainSettings()).score(**collate([row]))
        # Each depth's scores end at the reply's last token. A family with one depth uses it at every step.
        agrees = [scores[min(depth, len(scores) - 1)].agreement.tolist() for depth in range(DEPTH)]
        emitted, replayed = 1, []
        while emitted < count:
            run = 0
            while run < DEPTH and emitted + run < count and agrees[run][emitted + run - count]:
                run += 1
            replayed.append(run)
            emitted += run + 1
        assert [counts.accepted for counts in reply.rounds] == replayed
    assert {0, 1} <= {counts.accepted for reply in replies for counts in reply.rounds}
