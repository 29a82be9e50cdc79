import pytest
import torch
from helpers import tiny

from draftsmith.engine.request import Request, RequestOutput
from draftsmith.eval.exactness import check_exactness


@pytest.mark.parametrize(
    ("dtype", "gap", "kind"),
    [(torch.float32, 0.001, "mismatches"), (torch.bfloat16, 0.25, "ties"), (torch.bfloat16, 2.0, "mismatches")],
)
def test_ties_are_told_from_bugs_by_the_logit_gap(dtype, gap, kind):
    target = tiny.wrap(tiny.model().to(dtype))
    target.reference_logit_chunks = lambda _, positions, images: [torch.tensor([[20.0, 20 - gap, 0]] * len(positions))]
    outputs = [RequestOutput(0, Request([5], 3), token_ids) for token_ids in ([0, 0, 0], [0, 1, 0], [1, 0, 2])]
    result = check_exactness(target, outputs).to_dict()
    expected = {"checked": 3, "identical": 1, "ties": 0, "mismatches": 1}
    expected[kind] += 1
    assert expected.items() <= result.items()
    assert result["differences"][0] == {"reply": 1, "position": 1, "logit_gap": pytest.approx(gap, abs=1e-5)}
