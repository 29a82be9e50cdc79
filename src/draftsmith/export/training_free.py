"""The drafters that need no training go by name: `lookup`, `recycling`, `suffix[:FOLDER]`, `skip[:LAYERS]`, `mtp`."""

import logging
import re
from pathlib import Path

from draftsmith.corpus.reader import Corpus
from draftsmith.drafters.base import Drafter
from draftsmith.drafters.datastore import DATASTORE_FILE, Datastore
from draftsmith.drafters.families import TRAINING_FREE
from draftsmith.drafters.families.mtp import MTP, checkpoint_of
from draftsmith.drafters.families.skip import Skip
from draftsmith.drafters.families.suffix import Suffix
from draftsmith.drafters.record import read_record
from draftsmith.errors import DraftsmithError
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.model_files import find_file
from draftsmith.models.model_spec import ModelSpec
from draftsmith.train.dataset import CorpusDataset
from draftsmith.train.datastore_fit import build_datastore

logger = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE = 64


def check_training_free(name: str, target: ModelSpec) -> None:
    method, colon, argument = name.partition(":")
    if method == MTP.family:
        MTP.check_shipped(checkpoint_of(target), target.config)
    elif method == Skip.family and colon:
        _skipped_layers(argument, target.config.num_hidden_layers)
    elif colon:
        if record := read_record(argument):
            if not find_file(argument, DATASTORE_FILE):
                raise DraftsmithError(f"{argument} has no datastore. Give a corpus, or the run that holds one.")
            has_same_tokenizer = record.target_shape.get("tokenizer") == target.signature["tokenizer"]
        else:
            has_same_tokenizer = Corpus(Path(argument)).manifest.inputs.get("tokenizer") == target.tokenizer_digest
        if not has_same_tokenizer:
            raise DraftsmithError(f"{argument} was written with another tokenizer than that of {target.name}.")


def load_training_free(name: str, target: EmbeddingsAndHead) -> Drafter:
    method, colon, argument = name.partition(":")
    if method == MTP.family:
        assert target.spec
        weights = MTP.read_shipped(checkpoint_of(target.spec), target.config, target.hardware.dtype)
        return MTP.restore(target, weights).prepare_for_inference()
    if not colon:
        return TRAINING_FREE[method](target)
    if method == Skip.family:
        return Skip(target, _skipped_layers(argument, target.config.num_hidden_layers))
    if path := find_file(argument, DATASTORE_FILE):
        return Suffix(Datastore.read(path, target.device, target.vocab_size))
    dataset = CorpusDataset(Corpus(Path(argument)), _EXAMPLES_AT_ONCE, heldout_size=0, seed=0)
    return Suffix(build_datastore(dataset, target.lm_head, target.device))


def shipped_head(target: EmbeddingsAndHead) -> Drafter | None:
    """Return the target's own MTP head, as a baseline. One that cannot be loaded is only named in a warning."""
    try:
        if target.spec and checkpoint_of(target.spec).shard_of:
            return load_training_free(MTP.family, target)
    except DraftsmithError as error:
        logger.warning("The target's own MTP head is not measured. %s.", str(error).rpartition(". ")[0] or error)
    return None


def _skipped_layers(listed: str, num_layers: int) -> list[int]:
    layer_ids = list(map(int, listed.split(","))) if re.fullmatch(r"[0-9]{1,6}(, ?[0-9]{1,6})*", listed) else []
    if not layer_ids or max(layer_ids) >= num_layers:
        raise DraftsmithError(f"Cannot read skip:{listed}. List layers from 0 to {num_layers - 1}, as in skip:1,3.")
    return layer_ids
