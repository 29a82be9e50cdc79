"""Writes a drafter in an engine's format. The folder gets its name only once it has been read back and compared."""

import logging
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from draftsmith.config.recipe import ExportFormat, RuntimeSettings
from draftsmith.drafters.base import TrainingBatch
from draftsmith.drafters.families import TRAINING_FREE
from draftsmith.drafters.families.draft_model import fit_vocabulary, save_assistant
from draftsmith.drafters.feature_drafter import FeatureDrafter
from draftsmith.drafters.weights import DrafterWeights
from draftsmith.errors import DraftsmithError
from draftsmith.export import loading as disk
from draftsmith.export.converters.base import write_engine_folder
from draftsmith.export.converters.gguf import GGUF, write_gguf
from draftsmith.export.converters.tensors import without_copies
from draftsmith.export.engines import FORMATS, EngineSupport
from draftsmith.export.model_card import find_measured, write_card
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from draftsmith.utils.files import atomic_write

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 24


def package(drafter: str, format: str, out: Path, target: str | None, runtime: RuntimeSettings) -> str:
    """Returns the command that serves it."""
    if format not in FORMATS:
        raise DraftsmithError(f"--format is {format!r}. Use one of: {', '.join(FORMATS)}.")
    if drafter in TRAINING_FREE:
        raise DraftsmithError(f"{drafter} has no weights to export. Pass --drafter {drafter} to `generate` or `eval`.")
    if runtime.dtype != "auto":
        raise DraftsmithError("An export keeps the drafter's dtype, and engines cast it. Leave out --dtype.")
    if (out := out.resolve()).exists() and (not out.is_dir() or any(out.iterdir())):
        raise DraftsmithError(f"{out} is not empty, and nothing is overwritten. Pass another --out.")
    if Path(drafter).resolve() in out.parents:
        raise DraftsmithError(f"{out} lies inside the drafter's own folder. Pass another --out.")
    disk.refuse_run_folder(drafter)
    source = disk.read_record(drafter)
    if not (name := target or (source.target if source else None)):
        raise DraftsmithError(f"{drafter} does not record its target. Pass --target MODEL.")
    checkpoint = ModelSpec(name, choose_hardware(runtime.model_copy(update={"device": "cpu", "dtype": "float32"})))
    disk.check_drafter(drafter, checkpoint)
    # With no other target named, it keeps the revision that it was trained and measured on.
    record = source if source and not target else _record_for(checkpoint, drafter, source)
    # stdout is for the command alone, and DeepSpeed greets it when transformers saves a model.
    with torch.no_grad(), redirect_stdout(sys.stderr), atomic_write(out) as folder:
        servable = _Packing(drafter, record, format, checkpoint, folder).write()
    if caveat := servable.caveat(format):
        logger.warning("%s", caveat)
    logger.info("The export is in %s. Read back, it gives the drafter's logits. Serve it with:", out)
    return servable.command(format, checkpoint.location, str(out))


def _record_for(target: ModelSpec, drafter: str, source: disk.DrafterRecord | None) -> disk.DrafterRecord:
    imported: dict[str, Any] = {
        "family": disk.family_of(drafter).family,
        "template": {},
        "policy": None,
        "recipe": None,
    }
    about = {"target": target.location, "target_revision": target.revision, "target_shape": target.shape}
    return disk.DrafterRecord.model_validate(
        (source.model_dump() if source else imported | {"fingerprint": ""}) | about
    )


class _Packing:
    def __init__(
        self, name: str, record: disk.DrafterRecord, format: ExportFormat, target: ModelSpec, folder: Path
    ) -> None:
        self.name, self.record, self.format, self.target, self.folder = name, record, format, target, folder
        self.family = disk.family_of(name)
        self.is_same = True  # it drafts just as its source does, so that what was measured holds for it

    def write(self) -> EngineSupport:
        record, folder = self.record, self.folder
        servable = self._write_grown() if self.family.reads_target else self._write_standalone()
        for file in record.side_files:
            if not (folder / file).exists():
                (folder / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(disk.required_file(self.name, file), folder / file)
        assert record.export
        record.export.weights = disk.weights_digest(str(folder))
        if self.is_same:
            record.export.source_weights = disk.weights_digest(self.name)
            record.export.measured = find_measured(self.name, record.target_revision)
        record.write(folder / disk.RECORD)
        write_card(folder, record, self.target)
        for path in folder.rglob("*.safetensors"):
            shutil.copymode(folder / disk.RECORD, path)  # they start private, and a server may run as another user
        return servable

    def _begin(self, sizes: Any) -> EngineSupport:
        """Refuses what the format cannot hold, and writes the record by which the folder is read back."""
        record = self.record
        servable = EngineSupport(self.family, sizes, self.target, record.target_change is not None, record.policy)
        servable.check(self.format)
        if record.has_acceptance_head and not self.family.forecasts and self.format != "draftsmith":
            logger.warning("Only Draftsmith's loop can stop on an acceptance head, so it is left out.")
            record.drop_acceptance_head()
            self.is_same = False
        owned = sizes.model_dump(include={"train_head", "own_embeddings"}) if self.family.reads_target else {}
        record.export = disk.Export(format=self.format, sizes=owned)
        record.write(self.folder / disk.RECORD)
        return servable

    def _write_standalone(self) -> EngineSupport:
        folder, target, draft = self.folder, self.target, ModelSpec(self.name, self.target.hardware)
        servable = self._begin(draft.config)
        model = fit_vocabulary(disk.read_model(draft), target.config.vocab_size)
        tokens = _probe_tokens(target)
        expected = model(tokens).logits
        _extend_context(model.config, target.config)
        if self.format == "gguf":
            write_gguf(model, target.tokenizer, folder / GGUF)
            for part in (model.config, target.tokenizer):  # for our own loop
                part.save_pretrained(folder)
        else:
            save_assistant(model, folder, target, servable.drafts)
        del model
        copy = disk.read_model(ModelSpec(str(folder), target.hardware))
        self._compare(expected, copy(tokens).logits, copy.dtype)
        return servable

    def _write_grown(self) -> EngineSupport:
        ends, pickles = self.target.load_ends(), self.target.hardware.runtime.allow_pickle
        stored = without_copies(disk.read_stored(self.name, self.target.config, pickles), ends)
        self.record.has_acceptance_head |= bool(stored.confidence)
        servable = self._begin(stored.sizes)
        if servable.loses_vocabulary(self.format):
            tensors = {name: tensor for name, tensor in stored.tensors.items() if name != "vocabulary"}
            stored, self.is_same = stored.changed(tensors, vocab_size=stored.sizes.target_vocab_size), False
        target = LanguageModel(ends, self.target.hardware, self.target.name, frozen=False)
        if self.format != "draftsmith":
            write_engine_folder(stored, self.format, self.folder, self.target, ends, servable.drafts)
        else:
            stored.write(self.folder)
            if stored.confidence and (head := self._restore(stored, target).acceptance_head):
                disk.save_head(head, self.folder)
        copy = without_copies(disk.read_stored(str(self.folder), self.target.config, False), ends)
        self._compare(self._outputs(stored, target), self._outputs(copy, target), stored.dtype)
        return servable

    def _restore(self, stored: DrafterWeights, target: LanguageModel) -> FeatureDrafter:
        assert issubclass(self.family, FeatureDrafter)
        return self.family.restore(target, stored)

    def _outputs(self, stored: DrafterWeights, target: LanguageModel) -> torch.Tensor:
        """Its logits at each target token and its forecasts, given random states that differ for each target layer."""
        tokens, layers = _probe_tokens(self.target), self.target.config.num_hidden_layers
        states = torch.randn(layers + 1, *tokens.shape, target.width, generator=torch.Generator().manual_seed(0))
        features = states[list(stored.sizes.feature_layers)].permute(1, 2, 0, 3).flatten(2)
        text = TrainingBatch(tokens, tokens >= 0, states[-1], features, torch.zeros(tokens.shape))
        # EAGLE-3's depth is a matter of training, which engines' files do not record.
        stored = stored.changed(stored.tensors, depth=2) if stored.family == "eagle3" else stored
        drafter, outputs = self._restore(stored, target), []
        for prediction in drafter(text):
            logits, vocabulary = prediction.head(prediction.hidden), prediction.head.vocabulary
            outputs.append(vocabulary.widen(logits) if vocabulary else logits)
            outputs += [drafter.acceptance_head(prediction.hidden)] if drafter.acceptance_head else []
        return torch.cat([output.flatten() for output in outputs])

    def _compare(self, expected: torch.Tensor, found: torch.Tensor, dtype: torch.dtype) -> None:
        limit = max(1e-4, 4 * torch.finfo(dtype).eps) * expected.float().norm()
        if found.shape != expected.shape or not (found - expected).float().norm() <= limit:
            raise DraftsmithError(
                f"Read back, the {self.format} export of {self.name} gives other logits, so it was not kept. "
                "The format draftsmith holds every drafter."
            )


def _probe_tokens(target: ModelSpec) -> torch.Tensor:
    return torch.randint(target.config.vocab_size, (1, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))


def _extend_context(draft: Any, target: Any) -> None:
    """Engines stop drafting at the draft's own limit, or refuse to start."""
    ours, theirs = (getattr(config, "max_position_embeddings", None) for config in (draft, target))
    if not (ours and theirs and ours < theirs):
        return
    if (getattr(draft, "rope_parameters", None) or {}).get("rope_type") in ("default", "linear", "llama3"):
        draft.max_position_embeddings = theirs  # these rotations do not depend on it
    else:
        logger.warning("The draft's context is %d tokens, and the target's %d.", ours, theirs)
