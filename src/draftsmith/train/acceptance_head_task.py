"""Teaches an acceptance head which of a frozen drafter's drafts the target accepts (SpecDec++, arXiv 2405.19715).

A draft Y is drawn at each position of a reply, and labelled min(1, p(Y) / q(Y)). The drafter then reads a mix of the
reply and those drafts. The state that has just read Y predicts Y's own label.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftsmith.drafters.base import TrainingBatch
from draftsmith.drafters.tree import batched_index
from draftsmith.engine.sampling import CounterRNG, sample
from draftsmith.train.loss import chunks
from draftsmith.train.task import LossInputs, Task


class AcceptanceHeadTask(Task):
    def forward(self, first_depth_only: bool = False, **batch: Tensor) -> Tensor:
        return self._losses(batch).sum()

    @torch.no_grad()
    def summarise(self, batches: Iterable[dict[str, Any]]) -> dict[str, float]:
        return {"loss": float(torch.cat([self._losses(batch) for batch in batches]).mean())}

    def _losses(self, batch: dict[str, Tensor]) -> Tensor:
        assert self.drafter.acceptance_head
        return self.drafter.acceptance_head.loss(*self.examples(**batch))

    @torch.no_grad()
    def examples(self, **batch: Tensor) -> tuple[Tensor, Tensor]:
        """States that have just read a draft, and the chance that each draft is accepted."""
        drafter, text = self.drafter.eval(), self.read(**batch)
        first = drafter(replace(text, first_depth_only=True))[0]
        lesson = self.lesson(first, text)
        # Where each draft would stand in its row.
        rows, places = lesson.mask.nonzero()[:, 0], first.teacher_rows[lesson.mask] + 1
        uniforms = CounterRNG(batch["seeds"], torch.zeros_like(batch["seeds"])).for_drafts(text.tokens.shape[1])
        drafts, chances = self._draw(lesson, uniforms[rows, places])
        is_mixed = text.noise[rows, places] >= self.settings.true_tokens
        where = rows[is_mixed], places[is_mixed]
        labels = torch.full_like(text.noise, -1, dtype=torch.float32).index_put(where, chances[is_mixed])

        predictions = drafter(self._reread(text, text.tokens.index_put(where, drafts[is_mixed])))
        states, targets = [], []
        # The first of several depths has read only the root, which is never in doubt.
        for prediction in predictions[1:] or predictions:
            read = prediction.teacher_rows
            label = torch.where(read < labels.shape[1], batched_index(labels, read.clamp(max=labels.shape[1] - 1)), -1)
            states.append(prediction.hidden[label >= 0])
            targets.append(label[label >= 0])
        return torch.cat(states), torch.cat(targets)

    def _draw(self, lesson: LossInputs, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        student, teacher = lesson.student, lesson.teacher
        drafts, chances = [], []
        for chunk in chunks(lesson.labels, teacher.head):
            q = student.head(student.hidden[chunk]).softmax(-1)
            q = student.head.vocabulary.widen(q) if student.head.vocabulary else q
            p = teacher.head(teacher.hidden[chunk]).softmax(-1).to(q.device)
            if self.settings.forecast == "greedy":
                drafts.append(q.argmax(-1))
                chances.append((drafts[-1] == p.argmax(-1)).float())
            else:
                drafts.append(sample(q, uniforms[chunk]))
                chances.append((batched_index(p, drafts[-1]) / batched_index(q, drafts[-1])).clamp(max=1))
        return torch.cat(drafts), torch.cat(chances)

    def _reread(self, text: TrainingBatch, tokens: Tensor) -> TrainingBatch:
        """The target's states stay those of the true text, but for layers that the drafter itself runs on drafts."""
        if not self.drafter.shared_layers:
            return replace(text, tokens=tokens)
        return replace(text, tokens=tokens, features=self.target.read(tokens, self.drafter.feature_layers)[1])
