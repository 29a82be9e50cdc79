"""What the trainer wraps: a drafter and a target that it does not own, turned into a loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftsmith.config.recipe import TrainSettings
from draftsmith.drafters.base import Prediction, TrainableDrafter, TrainingBatch
from draftsmith.drafters.tree import batched_index
from draftsmith.engine.sampling import CounterRNG
from draftsmith.models.buckets import length_bucket
from draftsmith.models.language_model import LanguageModel
from draftsmith.train.loss import HiddenAndHead


class LossInputs(NamedTuple):
    """The positions of a prediction that count, flattened."""

    student: HiddenAndHead
    teacher: HiddenAndHead
    labels: Tensor
    mask: Tensor  # [rows, positions]: which those are

    def where(self, kept: Tensor) -> "LossInputs":
        return LossInputs(self.student.where(kept), self.teacher.where(kept), self.labels[kept], self.mask)


class Task(nn.Module, ABC):
    """Its `forward` takes a collated batch, and returns the loss summed over the batch's tokens."""

    def __init__(self, drafter: TrainableDrafter, target: LanguageModel, settings: TrainSettings) -> None:
        super().__init__()
        self.drafter, self.target, self.settings = drafter, target, settings

    @abstractmethod
    def summarise(self, batches: Iterable[dict[str, Any]]) -> dict[str, float]:
        """Figures on held-out rows."""

    def autocast(self) -> torch.autocast:
        return self.target.hardware.autocast()

    def read(self, tokens: Tensor, reply_mask: Tensor, seeds: Tensor, states: Tensor | None = None) -> TrainingBatch:
        """The rows with the original target's states: those that were kept, or else new ones."""
        if padding := self._padding(tokens.shape[1]):
            tokens = F.pad(tokens, (0, padding))
            reply_mask = F.pad(reply_mask, (0, padding))
            states = None if states is None else F.pad(states, (0, 0, 0, padding))
        if self.settings.text:  # plain text has no teacher
            hidden = features = tokens.new_zeros(*tokens.shape, 0)
        elif states is not None and not self.drafter.tuned_target:  # their rounding would pass for its drift
            width = self.target.width
            features, hidden = states.to(self.target.hardware.dtype).tensor_split([-width], -1)
        else:
            # The target runs in its own dtype, as it does when it verifies.
            with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
                hidden, features = self.target.read(tokens, self.drafter.feature_layers)
        noise = CounterRNG(seeds, torch.zeros_like(seeds)).for_target(tokens.shape[1])
        return TrainingBatch(tokens, reply_mask, hidden, features, noise)

    def lesson(self, prediction: Prediction, text: TrainingBatch) -> LossInputs:
        # A position counts if the token it predicts is in a reply. Past the row's end nothing is.
        rows = prediction.teacher_rows.clamp(max=text.tokens.shape[1] - 1)
        mask = F.pad(text.reply_mask, (0, 1)).gather(1, rows + 1)
        return LossInputs(
            HiddenAndHead(prediction.hidden[mask], prediction.head),
            HiddenAndHead(batched_index(text.hidden, rows)[mask], self.target.head),
            text.ahead(1).gather(1, rows)[mask],
            mask,
        )

    def _padding(self, length: int) -> int:
        """A GPU trains on a few sequence lengths. None passes the context, where learnt positions end."""
        if not self.target.hardware.static:
            return 0
        return max(0, min(length_bucket(length), self.target.context) - length)
