"""A run trains on a corpus that it writes, on a finished one from `--corpus`, or online on prompts that it decodes."""

import logging
from dataclasses import dataclass
from pathlib import Path

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.builder import CorpusBuilder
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

    @property
    def most_examples(self) -> int:
        return self.num_examples if self.is_ready else max(self.num_examples, self.num_turns)

    @property
    def most_tokens(self) -> int:
        """Return a bound on the size of a corpus that is still to be written."""
        assert self.builder
        return self.builder.most_tokens(self.num_examples)

    @property
    def is_ready(self) -> bool:
        return self.builder is None or self.builder.is_finished


def open_training_data(
    recipe: Recipe, out: Path, given_corpus: Path | None, prompts: RunPrompts, spec: ModelSpec, chat: ChatTokenizer
) -> TrainingData:
    if recipe.is_online:
        inputs = {
            "prompts": [(prompt.portable_messages, prompt.tools, *prompt.template_inputs) for prompt in prompts.online],
            "template": chat.digest,
            "policy": recipe.eval.policy,
            **recipe.corpus.model_dump(include={"temperature", "top_p", "top_k", "max_new_tokens"}),
        }
        return TrainingData(fingerprint(inputs), len(prompts.online))
    if given_corpus:
        corpus = Corpus(given_corpus)
        _check_given_corpus(corpus, spec, chat)
        if recipe.corpus.prompts:
            logger.warning("--corpus is given, so the prompts for a new corpus are not read.")
        return TrainingData(_fingerprint_of(corpus.manifest), len(corpus), corpus.folder)
    builder = CorpusBuilder(out / "corpus", recipe, spec, chat, prompts.corpus, prompts.excluded)
    num_prompts = recipe.corpus.rows if prompts.corpus is None else len(prompts.corpus)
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
            "That corpus holds the responses of %s, not of this target. It is used as it is.", manifest.target
        )
