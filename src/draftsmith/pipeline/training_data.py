"""A run trains on a corpus that it writes, on finished ones from `--corpus`, or online on prompts that it decodes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.builder import CorpusBuilder
from draftsmith.corpus.merging import CorpusMerger
from draftsmith.corpus.reader import Corpus
from draftsmith.corpus.shards import Manifest
from draftsmith.errors import DraftsmithError
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.model_spec import ModelSpec
from draftsmith.pipeline.run_prompts import RunPrompts
from draftsmith.utils.files import fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    fingerprint: str
    num_examples: int  # until the corpus is written, the most prompts that it will have
    corpus_folder: Path | None = None
    builder: CorpusBuilder | None = None
    num_turns: int = 0  # of those prompts, if they have been counted
    merger: CorpusMerger | None = None

    @property
    def most_examples(self) -> int:
        return self.num_examples if self.is_ready else max(self.num_examples, self.num_turns)

    @property
    def most_tokens(self) -> int:
        """Return a bound on the size of a corpus that is still to be written."""
        if self.merger:
            return self.merger.manifest.counts["tokens"]
        assert self.builder
        return self.builder.most_tokens(self.num_examples)

    @property
    def is_ready(self) -> bool:
        return all(writer.is_finished for writer in (self.builder, self.merger) if writer)


def open_training_data(
    recipe: Recipe,
    out: Path,
    given: Sequence[Corpus],
    prompts: RunPrompts,
    spec: ModelSpec,
    earlier: Corpus | None,
    spent_rows: int,
) -> TrainingData:
    """A corpus that is written adds to `earlier`, of which `spent_rows` count towards `corpus.rows`."""
    chat = prompts.chat
    if recipe.is_online:
        inputs = {
            "prompts": [(prompt.portable_messages, prompt.tools, *prompt.template_inputs) for prompt in prompts.online],
            "template": chat.digest,
            "policy": recipe.eval.policy,
            **recipe.corpus.model_dump(include={"temperature", "top_p", "top_k", "max_new_tokens"}),
        }
        return TrainingData(fingerprint(inputs), len(prompts.online))
    if given:
        for corpus in given:
            _check_given_corpus(corpus, spec, chat)
        if recipe.corpus.prompts:
            logger.warning("--corpus is given, so the prompts for a new corpus are not read.")
        if len(given) == 1:
            return TrainingData(_fingerprint_of(given[0].manifest), len(given[0]), given[0].folder)
        merger = CorpusMerger(out / "corpus", given)
        return TrainingData(_fingerprint_of(merger.manifest), sum(map(len, given)), merger.folder, merger=merger)
    builder = CorpusBuilder(out / "corpus", recipe, spec, chat, prompts.corpus, prompts.excluded, earlier, spent_rows)
    num_prompts = recipe.corpus.rows - spent_rows
    if prompts.corpus is not None and not recipe.corpus.more_prompts:
        num_prompts = min(num_prompts, len(prompts.corpus))
    num_examples = sum(builder.manifest.shard_sizes or ()) or num_prompts
    num_turns = prompts.corpus.counts.get("turns", 0) if prompts.corpus else 0
    return TrainingData(_fingerprint_of(builder.manifest), num_examples, out / "corpus", builder, num_turns)


def _fingerprint_of(manifest: Manifest) -> str:
    return fingerprint(manifest.inputs | {"excluded": manifest.excluded})


def _check_given_corpus(corpus: Corpus, spec: ModelSpec, chat: ChatTokenizer) -> None:
    manifest = corpus.manifest
    for name, digest in (("tokenizer", spec.tokenizer_digest), ("template", chat.digest)):
        if manifest.inputs.get(name) != digest:
            raise DraftsmithError(
                f"The corpus in {corpus.folder} was written with another {name} than this run's. "
                "Leave out --corpus to write a new one."
            )
    if manifest.inputs["target"] != spec.revision:
        logger.warning(
            "%s holds the responses of %s, not of this target. It is used as it is.", corpus.folder, manifest.target
        )
