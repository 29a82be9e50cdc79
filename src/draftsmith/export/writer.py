"""An export is written, read back, and kept only if it then gives the logits of the drafter that it was made from."""

import logging
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftsmith.config.recipe import ENGINE_NAMES, ExportFormat
from draftsmith.drafters.families.draft_model import fit_vocabulary
from draftsmith.drafters.families.mtp import checkpoint_of
from draftsmith.drafters.feature_drafter import FeatureDrafter
from draftsmith.drafters.record import RECORD_FILE, DrafterRecord, Export, weight_checksums
from draftsmith.drafters.trainable import TrainingBatch
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.errors import DraftsmithError
from draftsmith.export.converter import ExportJob
from draftsmith.export.converters import converter_for
from draftsmith.export.converters.draft_model import write_draft_model
from draftsmith.export.engine_folder import write_engine_folder
from draftsmith.export.engine_support import EngineSupport
from draftsmith.export.loading import family_of, read_draft_model, read_weights, required_file, weights_digest
from draftsmith.export.model_card import find_measured, write_card
from draftsmith.export.saving import drop_acceptance_head, save_acceptance_head
from draftsmith.export.target_copy import write_target_copy
from draftsmith.export.tensors import share_target_weights, sort_aux_layers
from draftsmith.models.embeddings_and_head import EmbeddingsAndHead
from draftsmith.models.hidden_states import HiddenStates
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import atomic_write

logger = logging.getLogger(__name__)

_PROBE_LEN = 24


def write_export(
    source: str, record: DrafterRecord, format: ExportFormat, target: ModelSpec, out: Path
) -> EngineSupport:
    """Write the drafter that is stored at `source` to the folder `out`, whole or not at all."""
    if converter_for(family_of(source)).replaces_target and out.resolve().is_relative_to(Path(target.name).resolve()):
        raise DraftsmithError(f"{out} is inside the target's folder, which is never written to. Pass another --out.")
    # stdout is for the serving command alone, and DeepSpeed prints to it when transformers saves a model.
    with redirect_stdout(sys.stderr), atomic_write(out) as folder:
        support = ExportWriter(source, record.model_copy(deep=True), format, target, folder).write()
    if caveat := support.caveat(format):
        logger.warning("%s", caveat)
    if record.tuned and format != "draftsmith" and not any(tuned.is_for(format) for tuned in record.tuned):
        logger.info("The drafter was tuned for another engine. `draftsmith tune --engine %s` sets its chain.", format)
    logger.info("The export is in %s. It was read back, and gives the drafter's logits.", out)
    for other in support.formats_sharing(format):
        command = support.command(other, target.location, str(out.resolve()))
        logger.info("%s serves the same folder: %s", ENGINE_NAMES[other], command)
    return support


class ExportWriter:
    """The drafter that is stored at `source` is written to `folder`, and `record` becomes the export's."""

    def __init__(
        self, source: str, record: DrafterRecord, format: ExportFormat, target: ModelSpec, folder: Path
    ) -> None:
        self.source = source
        self.record = record
        self.format = format
        self.target = target
        self.folder = folder
        self.family = family_of(source)
        self.converter = converter_for(self.family)
        self.drafts_like_source = True  # while this holds, what was measured for the source holds for the export
        generator = torch.Generator().manual_seed(0)
        self.probe_token_ids = torch.randint(target.config.vocab_size, (1, _PROBE_LEN), generator=generator)

    @torch.no_grad()
    def write(self) -> EngineSupport:
        support = self._write_feature_drafter() if self.family.needs_hidden_states else self._write_draft_model()
        for filename in self.record.extra_files:
            path = self.folder / filename
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                shutil.copyfile(required_file(self.source, filename), path)
        support.serving(self.format).write_schedule(self.format, self.folder)
        export = self.record.export
        assert export
        self.record.checksums = weight_checksums(self.folder, export.shards)
        export.weights = weights_digest(str(self.folder))
        if self.drafts_like_source:
            export.source_weights = weights_digest(self.source)
            export.measured = find_measured(self.source, self.record.target_revision)
        self.record.write(self.folder / RECORD_FILE)
        write_card(self.folder, self.record, self.target)
        # safetensors makes its files private, and a server may run as another user.
        for path in self.folder.rglob("*.safetensors"):
            if path.stat().st_nlink == 1:  # A hard link shares its mode with the target's file.
                shutil.copymode(self.folder / RECORD_FILE, path)
        return support

    def _begin(self, config: Any) -> EngineSupport:
        """Refuse what the format cannot hold, and write the record by which the folder is read back."""
        record = self.record
        changes_target = record.target_change is not None
        support = EngineSupport(self.family, config, self.target, changes_target, record.policy, record.tuned)
        support.check(self.format)
        if record.has_acceptance_head and not self.family.has_confidence_head and self.format != "draftsmith":
            logger.warning("Only Draftsmith's own engine can use an acceptance head, so it is left out.")
            drop_acceptance_head(record)
            self.drafts_like_source = False
        if record.has_datastore and self.format == "draftsmith":
            logger.warning("The datastore holds the corpus's text, so it is left out. `suffix=` starts without one.")
        record.has_datastore = False
        record.has_draft_vocab &= self.format == "draftsmith"
        record.export = Export(format=self.format)
        if self.family.needs_hidden_states:
            record.export.sizes = config.model_dump(include={"train_head", "own_embeddings"})
        record.write(self.folder / RECORD_FILE)
        return support

    def _write_draft_model(self) -> EngineSupport:
        spec = ModelSpec(self.source, self.target.hardware)
        support = self._begin(spec.config)
        model = fit_vocabulary(read_draft_model(spec), self.target.config.vocab_size)
        expected = model(self.probe_token_ids).logits
        write_draft_model(model, self.format, self.folder, self.target, support.serving(self.format).length)
        del model  # so that only one copy is in memory at a time
        copy = read_draft_model(ModelSpec(str(self.folder), self.target.hardware))
        self._check_same(expected, copy(self.probe_token_ids).logits, copy.dtype)
        return support

    def _write_feature_drafter(self) -> EngineSupport:
        target_model = self.target.load_embeddings_and_head()
        shared = EmbeddingsAndHead(target_model, self.target.hardware, self.target.name)
        source = read_weights(self.source, self.target.config, self.target.hardware.runtime.allow_pickle)
        source = share_target_weights(source, target_model)
        if source.confidence:
            self.record.has_acceptance_head = True
        support = self._begin(source.config)
        weights = self.converter.as_served(source, self.format, self.target)
        if weights is not source:
            self.drafts_like_source = False

        if self.format == "draftsmith":
            weights.write(self.folder)
            if weights.confidence and (head := self._restore(weights, shared).acceptance_head):
                save_acceptance_head(head, self.folder)
        elif self.converter.replaces_target:
            self._write_into_target_copy(weights)
        else:
            num_tokens = support.serving(self.format).length
            job = ExportJob(sort_aux_layers(weights), self.format, self.target, target_model, num_tokens)
            write_engine_folder(self.converter, job, self.folder)

        copy = read_weights(str(self.folder), self.target.config, allow_pickle=False)
        copy = share_target_weights(copy, target_model)
        # In half precision, the LM head would round a tiny difference in its input up to a large one.
        for weight in target_model.get_output_embeddings().parameters():
            weight.data = weight.data.float()
        self._check_same(self._probe(weights, shared), self._probe(copy, shared), weights.dtype)
        return support

    def _write_into_target_copy(self, weights: DrafterWeights) -> None:
        checkpoint = checkpoint_of(self.target)
        write_target_copy(self.target.name, checkpoint.changed_tensors(weights.tensors), self.folder)
        assert self.record.export
        self.record.export.shards = sorted(set(checkpoint.shard_of.values()))  # The others may take a terabyte.
        self.record.write(self.folder / RECORD_FILE)

    def _restore(self, weights: DrafterWeights, shared: EmbeddingsAndHead) -> FeatureDrafter:
        assert issubclass(self.family, FeatureDrafter)
        return self.family.restore(shared, weights)

    def _probe(self, weights: DrafterWeights, shared: EmbeddingsAndHead) -> Tensor:
        """Return a drafter's logits and confidences, given random hidden states that differ for each target layer."""
        token_ids = self.probe_token_ids
        shape = (self.target.config.num_hidden_layers + 1, *token_ids.shape, weights.config.hidden_size)
        by_layer = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        hidden_states = HiddenStates.of_layers(by_layer[-1], [by_layer[k] for k in weights.config.aux_layer_ids])
        loss_mask = torch.ones_like(token_ids, dtype=torch.bool)
        batch = TrainingBatch(token_ids, loss_mask, hidden_states, noise=torch.zeros(token_ids.shape))
        if not self.converter.stores_depth:  # the source and the copy must be unrolled equally far
            weights = weights.replace(weights.tensors, depth=2)
        drafter = self._restore(weights, shared)
        outputs = []
        for prediction in drafter(batch):
            logits = prediction.lm_head(prediction.hidden_states)
            draft_vocab = prediction.lm_head.draft_vocab
            outputs.append(draft_vocab.to_target(logits) if draft_vocab else logits)
            if drafter.acceptance_head:
                outputs.append(drafter.acceptance_head(prediction.hidden_states))
        return torch.cat([output.flatten() for output in outputs])

    def _check_same(self, expected: Tensor, found: Tensor, dtype: torch.dtype) -> None:
        tolerance = max(1e-4, 4 * torch.finfo(dtype).eps) * expected.float().norm()
        is_same = found.shape == expected.shape and (found - expected).float().norm() <= tolerance
        if not is_same:
            raise DraftsmithError(
                f"The {self.format} export of {self.source} gave different logits when it was read back, so it was "
                "not kept. Use --format draftsmith, which holds every drafter."
            )
