"""The module that the trainer wraps: a drafter, taught by a target that it does not own."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.config import TrainSettings
from draftsmith.drafters.base import Prediction, TrainedDrafter
from draftsmith.drafters.tree import pick
from draftsmith.target.model import LanguageModel
from draftsmith.train.loss import States, TokenScores, distillation_loss, score_tokens
from draftsmith.train.objectives import choose_objective


class _Teachers(NamedTuple):
    """A tuple keeps them out of the module's parameters, and so out of the optimizer and checkpoints."""

    target: LanguageModel
    reference: TrainedDrafter | None


class _Lesson(NamedTuple):
    student: States
    teacher: States
    labels: Tensor
    mask: Tensor  # [rows, positions]: which of the prediction's positions these are


class Distillation(nn.Module):
    def __init__(
        self,
        drafter: TrainedDrafter,
        target: LanguageModel,
        settings: TrainSettings,
        reference: TrainedDrafter | None = None,
    ) -> None:
        super().__init__()
        self.drafter, self.objective = drafter, choose_objective(settings)
        self.teachers = _Teachers(target, reference.eval() if reference else None)
        self.keep = settings.keep if reference else 1.0

    def forward(self, tokens: Tensor, reply_mask: Tensor) -> Tensor:
        """The loss summed over reply tokens. With a reference, over those kept, divided by the share kept."""
        hidden, features = self._read_target(tokens)
        predictions = self.drafter(tokens, hidden, features)
        with torch.no_grad():
            references = self.teachers.reference(tokens, hidden, features) if self.teachers.reference else None
        losses = []
        for depth, prediction in enumerate(predictions):
            student, teacher, labels, mask = self._lesson(prediction, tokens, reply_mask, hidden)
            if references:
                reference = States(references[depth].hidden[mask], references[depth].head)
                ours, theirs = score_tokens([student, reference], teacher, labels, self.objective)
                kept = largest_share(ours.loss - theirs.loss, self.keep)
                student, teacher, labels = student.where(kept), teacher.where(kept), labels[kept]
            losses.append(prediction.weight * distillation_loss(student, teacher, labels, self.objective)[0])
        return torch.stack(losses).sum() / self.keep

    @torch.no_grad()
    def score(self, tokens: Tensor, reply_mask: Tensor) -> list[TokenScores]:
        """For each depth, the scores of every reply token, in order."""
        hidden, features = self._read_target(tokens)
        lessons = [self._lesson(p, tokens, reply_mask, hidden) for p in self.drafter(tokens, hidden, features)]
        return [score_tokens([one.student], one.teacher, one.labels, self.objective)[0] for one in lessons]

    def _read_target(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # The target runs in its own dtype, as it does when it verifies.
        with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
            return self.teachers.target.read(tokens, self.drafter.feature_layers)

    def _lesson(self, prediction: Prediction, tokens: Tensor, reply_mask: Tensor, hidden: Tensor) -> _Lesson:
        # A position counts if the token it predicts is in a reply. Past the row's end nothing is.
        rows = prediction.teacher_rows.clamp(max=tokens.shape[1] - 1)
        mask = F.pad(reply_mask, (0, 1)).gather(1, rows + 1)
        return _Lesson(
            States(prediction.hidden[mask], prediction.head),
            States(pick(hidden, rows)[mask], self.teachers.target.head),
            F.pad(tokens, (0, 1)).gather(1, rows + 1)[mask],
            mask,
        )


def largest_share(gaps: Tensor, share: float) -> Tensor:
    """AdaSPEC's choice (arXiv 2510.19779): the tokens where the drafter trails the reference most, ties included."""
    if not len(gaps):
        return gaps.bool()
    # Written so that a NaN is kept, and the step is then skipped and counted instead of passing unseen.
    return ~(gaps < gaps.quantile(1 - share))
