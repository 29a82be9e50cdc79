"""Keeps a server's requests ahead of training, so that a step seldom waits for its hidden states."""

import math

from draftsmith.config.recipe import TrainSettings
from draftsmith.corpus.hidden_states import ServerSource
from draftsmith.corpus.shards import Example
from draftsmith.distributed.process_group import ProcessGroup
from draftsmith.errors import DraftsmithError
from draftsmith.train.dataset import Dataset, ExamplesUnavailableError, micro_batches


class PrefetchingDataset(Dataset):
    """Each rank asks for its own part of the coming steps. The held-out examples are fetched once, and kept."""

    def __init__(self, dataset: Dataset, source: ServerSource, settings: TrainSettings, group: ProcessGroup) -> None:
        self.steps_per_epoch = dataset.steps_per_epoch
        self.tokens_per_step = dataset.tokens_per_step
        self._dataset = dataset
        self._source = source
        self._settings = settings
        self._group = group
        self._heldout = dataset.heldout()
        self._steps_ahead = math.ceil(source.target.concurrency * group.world_size / settings.batch_rows)
        self._steps: dict[int, list[Example]] = {}

    def heldout(self) -> list[Example]:
        return self._heldout

    def examples(self, step: int) -> list[Example]:
        """Return once their hidden states are here. A failure is raised on every rank, before the step has begun."""
        steps = range(step, step + self._steps_ahead + 1)
        self._steps = {each: self._steps.get(each) or self._dataset.examples(each) for each in steps}
        own = [self._own_part(examples) for examples in self._steps.values()]
        self._source.prefetch([*self._heldout, *(example for part in own for example in part)])
        failure = None
        try:
            self._source.wait_for([*self._heldout, *own[0]])
        except DraftsmithError as error:
            failure = str(error)
        if failure := next(filter(None, self._group.all_gather_object(failure)), None):
            raise ExamplesUnavailableError(failure)
        return self._steps[step]

    def stop(self) -> None:
        self._source.target.connection.close()

    def _own_part(self, examples: list[Example]) -> list[Example]:
        batches = micro_batches(examples, [], self._settings, self._group)
        return [example for micro_batch in batches for example in micro_batch.examples]
