import json

import torch

import draftsmith
from draftsmith.config.recipe import SamplingParams
from draftsmith.drafters.families.medusa import Medusa
from draftsmith.drafters.tree import Tree
from draftsmith.engine.policy import PolicySpec
from draftsmith.engine.proposal import DraftSampling, Proposal, StepContext
from draftsmith.engine.sampling import CounterRNG
from draftsmith.engine.speculative_config import speculative_config
from draftsmith.engine.verifiers import typical
from draftsmith.report.schema import Report
from draftsmith.report.text import verdict

WARM = SamplingParams(temperature=1)
WRONG = {"mismatches": 1, "differences": [{"reply": 0, "position": 0, "logit_gap": 2.0}]}
PEAKED = [0.85, 0.1, 0.05] + [0.0] * 7  # entropy 0.52, so the threshold is the cap, 0.09
FLAT = [0.02, 0.04] + [0.1175] * 8  # entropy 2.22, so it is 0.3 exp(-2.22) = 0.033


def last_accepted(tokens, parents, distributions):
    tree = Tree.from_roots(torch.tensor([0]))
    for token, parent in zip(tokens, parents, strict=True):
        tree = tree.grow(torch.tensor([[token]]), torch.tensor([[parent]]), torch.tensor([[True]]))
    context = StepContext(None, WARM, CounterRNG(torch.tensor([0]), torch.tensor([0])), static_shapes=False)
    return int(typical(Proposal(tree, 2, DraftSampling.RANKED), torch.tensor([distributions]).log(), context).last_node)


def test_the_threshold_falls_as_the_entropy_rises():
    assert [last_accepted([token], [0], [PEAKED] * 2) for token in (0, 1, 2)] == [1, 1, 0]
    assert [last_accepted([token], [0], [FLAT] * 2) for token in (0, 1, 2)] == [0, 1, 1]


def test_the_longest_path_wins_and_then_the_likeliest():
    assert last_accepted([0, 1, 1], [0, 0, 2], [PEAKED] * 4) == 3
    assert last_accepted([1, 0, 0, 1], [0, 0, 1, 2], [PEAKED, FLAT, PEAKED, FLAT, FLAT]) == 4
    assert last_accepted([1, 0], [0, 0], [PEAKED] * 3) == 2
    assert last_accepted([2, 0], [0, 1], [PEAKED] * 3) == 0  # a good draft under a bad one


def test_it_is_never_the_default():
    for policy in ("paths:0/1/0.0", "tree:8", "chain:3"):
        assert not speculative_config(PolicySpec.parse(policy), Medusa, WARM).is_lossy


def test_its_figures_are_labelled_lossy_everywhere(job, caplog):
    run = draftsmith.run("medusa", **job(draft=None, eval__policy="tree:4,verifier=typical", eval__temperature=1))
    report = json.loads((run / "report/report.json").read_text())
    assert (report["verifier"], report["lossy"], report["rivals"]["lookup"]["lossy"]) == ("typical", True, False)
    assert all(sentence.startswith("LOSSY") for sentence in verdict(Report.model_validate(report)))
    changed = report | {"target_change": {}, "lossless": report["lossless"] | WRONG}
    both = verdict(Report.model_validate(changed))[2]
    assert "LOSSY" in both and "CHANGES THE TARGET" in both and "CHANGED in 1" in both
    rows = [line for line in (run / "report/report.md").read_text().splitlines() if line.startswith("| ")]
    assert {row.split(" | ")[0][2:] for row in rows if "(lossy)" in row} == {"**This drafter**", "Untrained", "a", "b"}
    assert "LOSSY" in (run / "drafter/README.md").read_text()
    draftsmith.generate(drafter=run / "drafter", prompt="hi", temperature=1, max_new_tokens=3)
    assert "LOSSY" in caplog.text
