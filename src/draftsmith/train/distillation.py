"""Teaches a drafter the target's distribution at every depth."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from draftsmith.config.recipe import TrainSettings
from draftsmith.drafters.base import Prediction, TrainableDrafter, TrainingBatch
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.lm_head import LMHead
from draftsmith.train.loss import HiddenAndHead, TokenScores, distillation_loss, score_tokens
from draftsmith.train.objectives import choose_objective, forward_kl
from draftsmith.train.task import LossInputs, Task


class DistillationTask(Task):
    def __init__(
        self,
        drafter: TrainableDrafter,
        target: LanguageModel,
        settings: TrainSettings,
        reference: TrainableDrafter | None = None,
    ) -> None:
        super().__init__(drafter, target, settings)
        self.objective = choose_objective(settings)
        # A list keeps it out of the module's parameters, and so out of the optimizer and checkpoints.
        self._references = [reference.eval()] if reference else []
        self._teacher: LMHead | None = None

    def forward(self, first_depth_only: bool = False, **batch: Tensor) -> Tensor:
        """With a reference, the loss is summed over the tokens kept, and divided by the share kept."""
        text = replace(self.read(**batch), may_sample=True, first_depth_only=first_depth_only)
        seen = self._as_the_drafter_sees_it(text)
        lessons = [self.lesson(prediction, text) for prediction in self.drafter(seen)]
        for reference in self._references:
            with torch.no_grad():
                theirs = [self.lesson(prediction, text).student for prediction in reference(text)]
            lessons = [self._where_it_trails(*pair) for pair in zip(lessons, theirs, strict=True)]
        # Depths that share a head go through the loss together, which forms that head's gradient once.
        groups = itertools.groupby(enumerate(lessons), lambda entry: id(entry[1].student.head))
        loss = torch.stack([self._loss(dict(group)) for _, group in groups]).sum()
        if self._references:
            loss = loss / self.settings.keep
        if self.drafter.tuned_target:
            student, teacher, labels, _ = self._self_distillation(seen, text)
            loss = loss + self.settings.self_distillation * distillation_loss(student, teacher, labels, forward_kl)[0]
        return loss

    @torch.no_grad()
    def score(self, **batch: Tensor) -> list[TokenScores]:
        """For each depth, the scores of every reply token, in order."""
        text = self.read(**batch)
        return [self._scores(self.lesson(one, text)) for one in self.drafter(self._as_the_drafter_sees_it(text))]

    @torch.no_grad()
    def summarise(self, batches: Iterable[dict[str, Any]]) -> dict[str, float]:
        """Of the first draft position; and how far a tuned target has moved."""
        drafts, drift = [], []
        for batch in batches:
            text = replace(self.read(**batch), may_sample=True, first_depth_only=True)
            seen = self._as_the_drafter_sees_it(text)
            drafts.append(torch.stack(self._scores(self.lesson(self.drafter(seen)[0], text))))
            if self.drafter.tuned_target:
                student, teacher, labels, _ = self._self_distillation(seen, text)
                drift.append(torch.stack(score_tokens([student], teacher, labels, forward_kl)[0]))
        figures = dict(zip(("loss", "acceptance", "agreement"), torch.cat(drafts, 1).mean(1).tolist(), strict=True))
        if drift:
            figures["target_divergence"], _, figures["target_agreement"] = torch.cat(drift, 1).mean(1).tolist()
        return figures

    def _as_the_drafter_sees_it(self, text: TrainingBatch) -> TrainingBatch:
        if not self.drafter.tuned_target:
            return text
        hidden, features = self.drafter.tuned_target(text.tokens, self.drafter.feature_layers)
        return replace(text, hidden=hidden, features=features)

    def _self_distillation(self, tuned: TrainingBatch, original: TrainingBatch) -> LossInputs:
        return self.lesson(Prediction(tuned.hidden, self.target.head, tuned.positions()), original)

    def _scores(self, lesson: LossInputs) -> TokenScores:
        teacher = None if self.settings.text else lesson.teacher
        return score_tokens([lesson.student], teacher, lesson.labels, self.objective)[0]

    def _where_it_trails(self, lesson: LossInputs, reference: HiddenAndHead) -> LossInputs:
        ours, theirs = score_tokens([lesson.student, reference], lesson.teacher, lesson.labels, self.objective)
        return lesson.where(largest_share(ours.loss - theirs.loss, self.settings.keep))

    def _loss(self, lessons: dict[int, LossInputs]) -> Tensor:
        """`lessons` are by depth, and share a head."""
        settings, head = self.settings, next(iter(lessons.values())).student.head
        hidden, states, labels = (
            torch.cat(parts)
            for parts in zip(*((x.student.hidden, x.teacher.hidden, x.labels) for x in lessons.values()), strict=True)
        )
        by_depth = torch.cat(
            [
                torch.full_like(x.labels, settings.depth_decay**depth, dtype=torch.float32)
                for depth, x in lessons.items()
            ]
        )
        # Where the text goes on with a token that the drafter cannot propose, it has nothing to learn.
        reachable = head.vocabulary.places(labels)[1] if head.vocabulary else torch.ones_like(labels)
        teacher = None if settings.text else HiddenAndHead(states, self._teacher_head(head))
        loss, scores = distillation_loss(
            HiddenAndHead(hidden, head), teacher, labels, self.objective, by_depth * reachable
        )
        if (forecaster := self.drafter.acceptance_head) and forecaster.looks_ahead:
            accepted = scores.agreement if settings.forecast == "greedy" else scores.acceptance
            loss = loss + (by_depth * forecaster.loss(hidden, accepted * reachable)).sum()
        return loss

    def _teacher_head(self, student: LMHead) -> LMHead:
        """Only the draft vocabulary's rows, unless the objective counts what lies outside: that is much cheaper."""
        if not self._teacher:
            objectives = (
                [self.settings.objective] if isinstance(self.settings.objective, str) else self.settings.objective
            )
            head = self.target.head
            is_whole = not student.vocabulary or any(name.startswith("lk_") for name in objectives)
            self._teacher = head if is_whole else head.over(student.vocabulary, self.target.device)
        return self._teacher


def largest_share(gaps: Tensor, share: float) -> Tensor:
    """AdaSPEC's choice (arXiv 2510.19779): the tokens where the drafter trails the reference most, ties included."""
    if not len(gaps):
        return gaps.bool()
    # Written so that a NaN is kept, and the step is then skipped and counted instead of passing unseen.
    return ~(gaps < gaps.quantile(1 - share))
