import math
from functools import partial

import pytest
import torch
from helpers.memory import PeakMemory
from torch._subclasses import FakeTensorMode

from draftsmith.models.lm_head import DraftVocab, LMHead
from draftsmith.train import loss, objectives
from draftsmith.train.distillation import largest_fraction
from draftsmith.train.loss import HiddenAndHead, distillation_loss, score_tokens

ALL = {
    "forward_kl": objectives.forward_kl,
    "reverse_kl": objectives.reverse_kl,
    "jsd": partial(objectives.jsd, weight=0.3),
    "tvd": objectives.tvd,
    "hard_labels": objectives.hard_labels,
    "lk_likelihood": objectives.lk_likelihood,
    "lk_hybrid": partial(objectives.lk_hybrid, decay=3.0),
}


def from_logits(logits):
    return HiddenAndHead(logits, LMHead(torch.eye(logits.shape[-1])))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("forward_kl", 0.8 * math.log(2) + 0.2 * math.log(1 / 3)),
        ("reverse_kl", 0.4 * math.log(1 / 2) + 0.6 * math.log(3)),
        # The mixture is 0.3 p + 0.7 q = (0.52, 0.48).
        (
            "jsd",
            0.3 * (0.8 * math.log(0.8 / 0.52) + 0.2 * math.log(0.2 / 0.48))
            + 0.7 * (0.4 * math.log(0.4 / 0.52) + 0.6 * math.log(0.6 / 0.48)),
        ),
        ("tvd", 0.4),
        ("hard_labels", -math.log(0.6)),
        ("lk_likelihood", -math.log(0.6)),
        ("lk_hybrid", math.exp(-1.8) * (0.8 * math.log(2) + 0.2 * math.log(1 / 3)) + (1 - math.exp(-1.8)) * 0.4),
    ],
)
def test_values_worked_out_by_hand(name, expected):
    target = from_logits(torch.tensor([[0.8, 0.2]]).log())
    draft = from_logits(torch.tensor([[0.4, 0.6]]).log())
    total, scores = distillation_loss(draft, target, torch.tensor([1]), ALL[name])
    assert total.item() == pytest.approx(expected, rel=1e-5)
    assert scores.acceptance.item() == pytest.approx(0.6)
    assert scores.agreement.item() == 0


@pytest.mark.parametrize(("name", "beta"), [("forward_kl", 0.0), ("reverse_kl", 1.0), ("jsd", 0.3)])
def test_values_and_gradients_equal_trls(name, beta):
    from trl.experimental.gkd import GKDTrainer

    torch.manual_seed(0)
    ours = torch.randn(9, 30, requires_grad=True)
    teacher = torch.randn(9, 30)
    theirs = ours.detach().clone().requires_grad_()
    total, _ = distillation_loss(from_logits(ours), from_logits(teacher), torch.zeros(9, dtype=torch.long), ALL[name])
    expected = GKDTrainer.generalized_jsd_loss(theirs[None], teacher[None], beta=beta, reduction="sum")
    (total + expected).backward()
    torch.testing.assert_close((total, ours.grad), (expected, theirs.grad))


def test_lks_blend_passes_no_gradient():
    logits = torch.tensor([[0.4, 0.6]]).log().requires_grad_()
    p = torch.tensor([[0.8, 0.2]])
    distillation_loss(from_logits(logits), from_logits(p.log()), torch.tensor([0]), ALL["lk_hybrid"])[0].backward()
    # On the first logit KL's gradient is q - p, and that of 1 - acceptance is -q (1 - q).
    assert logits.grad[0, 0].item() == pytest.approx(math.exp(-1.8) * -0.4 + (1 - math.exp(-1.8)) * -0.24)


def test_with_a_draft_vocabulary_kl_renormalises_the_target_and_acceptance_does_not():
    target = from_logits(torch.tensor([[0.3, 0.6, 0.1]]).log())
    draft = HiddenAndHead(
        torch.tensor([[0.8, 0.2]]).log(), LMHead(torch.eye(2), draft_vocab=DraftVocab(torch.tensor([0, 2]), 3))
    )

    def scores(name):
        return [score.item() for score in distillation_loss(draft, target, torch.tensor([2]), ALL[name])[1]]

    assert scores("forward_kl") == pytest.approx(
        [0.75 * math.log(0.75 / 0.8) + 0.25 * math.log(1.25), 0.4, 0], abs=1e-6
    )
    assert scores("lk_likelihood")[0] == pytest.approx(-math.log(0.4))
    assert scores("hard_labels")[0] == pytest.approx(-math.log(0.2))


def problem():
    """It has two hidden sizes, a bias, scaling and soft-capping. Its 150 tokens make three chunks."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((150, 6), (40, 6), (40,))]
    teacher = HiddenAndHead(torch.randn(150, 10), LMHead(torch.randn(40, 10), softcap=4.0))
    student = HiddenAndHead(leaves[0], LMHead(*leaves[1:], scale=0.5, softcap=3.0))
    return leaves, student, teacher, torch.randint(40, (150,))


@pytest.mark.parametrize("name", ALL)
def test_chunks_give_the_gradients_of_whole_logits(name, monkeypatch):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 1)
    leaves, student, teacher, labels = problem()
    hidden, weight, bias = leaves
    log_q = (3 * torch.tanh((hidden @ weight.T + bias) * 0.5 / 3)).log_softmax(-1)
    log_p = (4 * torch.tanh(teacher.hidden_states @ teacher.lm_head.weight.T / 4)).log_softmax(-1)
    expected = ALL[name](objectives.LogProbs(log_p, log_q, labels))
    total, scores = distillation_loss(student, teacher, labels, ALL[name])
    torch.testing.assert_close(scores.loss, expected)
    torch.testing.assert_close(score_tokens([student], teacher, labels, ALL[name])[0], scores)
    torch.testing.assert_close(torch.autograd.grad(total / 7, leaves), torch.autograd.grad(expected.sum() / 7, leaves))


def test_mixed_precision_gives_float32_gradients_close_to_the_exact_ones():
    leaves, student, teacher, labels = problem()
    exact = torch.autograd.grad(distillation_loss(student, teacher, labels, objectives.forward_kl)[0], leaves)
    with torch.autocast("cpu", torch.bfloat16):
        total, _ = distillation_loss(student, teacher, labels, objectives.forward_kl)
    for mixed, expected in zip(torch.autograd.grad(total, leaves), exact, strict=True):
        assert mixed.dtype == torch.float32
        assert 0 < (mixed - expected).norm() / expected.norm() < 0.03


def test_the_chunk_compiles_to_one_graph(monkeypatch):
    """A GPU runs it compiled, and a break in the graph would cost a pass over the logits."""
    leaves, student, teacher, labels = problem()

    def gradients():
        return torch.autograd.grad(distillation_loss(student, teacher, labels, ALL["jsd"])[0], leaves)

    eager = gradients()
    monkeypatch.setattr(loss, "_compiled", lambda f, device: torch.compile(f, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(gradients(), eager)


def test_no_tokens_give_no_loss_and_no_gradient():
    leaves, student, teacher, labels = problem()
    none = torch.zeros(0, dtype=torch.long)
    total, _ = distillation_loss(student.select(none), teacher.select(none), labels[none], objectives.forward_kl)
    assert total == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(total, leaves))


def test_adaspec_keeps_the_largest_gaps_and_their_ties():
    assert largest_fraction(torch.tensor([0.1, 3.0, -2.0, 0.5, 0.2]), 0.4).tolist() == [False, True, False, True, False]
    assert largest_fraction(torch.tensor([1.0, 1.0, 1.0, 0.0, 0.0]), 0.4).tolist() == [True, True, True, False, False]


def test_memory_at_a_vocabulary_of_152k_does_not_grow_with_the_logits():
    """Shapes alone decide memory, so this runs on tensors that have no data."""

    def peak(tokens):
        with FakeTensorMode(), PeakMemory() as tracker:
            student = HiddenAndHead(
                torch.empty(tokens, 64, requires_grad=True), LMHead(torch.empty(152_000, 64).requires_grad_())
            )
            teacher = HiddenAndHead(torch.empty(tokens, 64), LMHead(torch.empty(152_000, 64)))
            total, _ = distillation_loss(student, teacher, torch.zeros(tokens, dtype=torch.long), objectives.forward_kl)
            total.backward()
        return tracker.peak

    small = peak(2048)
    large = peak(16384)
    assert 64 * 152_000 * 4 < small < large < 1.1 * small < 2048 * 152_000 * 4
