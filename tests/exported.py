"""Tiny drafters on disk, their exports, and the logits that our own modules give for them."""

import json

import llama_cpp
import tiny
import torch
from safetensors.torch import load_file, save_file

import draftsmith
from draftsmith.config.recipe import TemplateSettings
from draftsmith.drafters.base import TrainingBatch
from draftsmith.export.loading import DrafterRecord, load_drafter, save_drafter
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec

# Not any engine's default, nor in order. The text is longer than the scaled RoPEs' original length.
LAYERS, DEPTH, LENGTH = [4, 1, 2, 5], 3, 40
REDUCED = {"vocab_size": 60}


def target(folder, architecture="llama", **settings):
    family, own = tiny.ARCHITECTURES[architecture]
    tiny.model(family, **{"num_hidden_layers": 6} | own | settings).save_pretrained(folder)
    llama_cpp.tokenizer().save_pretrained(folder)
    return str(folder)


def loaded(name):
    return LanguageModel.load(ModelSpec(name, tiny.hardware()))


def drafter(folder, target, family, foreign=None, **sizes):
    """As a run leaves it, with random weights and a scattered vocabulary. `foreign` has sizes that no recipe sets."""
    checkpoint, model = ModelSpec(target, tiny.hardware()), loaded(target)
    if family == "standalone":
        made = tiny.standalone(tiny.noisy_copy(model.model))
    else:
        made = tiny.grown(family, model, **{"depth": DEPTH, "feature_layers": LAYERS} | sizes)
    if foreign:
        made = type(made)(made.sizes.model_copy(update=foreign))
        for tensor in made.state_dict().values():
            tensor += 0.1 * torch.randn(tensor.shape) if tensor.is_floating_point() else 0
        made.embeddings = None if made.embeddings is None else torch.randn(made.embeddings.shape)
    if getattr(made, "vocabulary", None) is not None:
        made.vocabulary = torch.randperm(tiny.VOCAB)[: len(made.vocabulary)].sort().values
    about = {"target": target, "target_revision": checkpoint.revision, "target_shape": checkpoint.shape}
    record = DrafterRecord(
        family=family, template=TemplateSettings(), policy=None, recipe=family, fingerprint="", **about
    )
    save_drafter(made, folder, record, checkpoint, DEPTH)
    return folder


def export(source, format, **options):
    out = source.with_name(f"{source.name}-{format}")
    draftsmith.export_drafter(source, format=format, out=out, threads=1, **options)
    return out


def config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, *removed, **changes):
    kept = {key: value for key, value in config(folder).items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(kept | changes))


def edit_tensors(folder, *removed, **changes):
    kept = {name: tensor for name, tensor in load_file(folder / "model.safetensors").items() if name not in removed}
    save_file(kept | changes, folder / "model.safetensors")


def text(model, layers):
    tokens = torch.tensor(tiny.ragged_prompts([LENGTH]))
    return TrainingBatch(tokens, torch.ones_like(tokens).bool(), *model.read(tokens, layers), torch.zeros(1, LENGTH))


@torch.no_grad()
def logits(folder, target):
    """[depth, position, target token], with -inf outside the draft vocabulary."""
    model = loaded(target)
    made = load_drafter(str(folder), model)
    if made.family == "eagle3":
        made.sizes = made.sizes.model_copy(update={"depth": DEPTH})
    predictions = made(text(model, made.feature_layers))
    scores, vocabulary = torch.cat([p.head(p.hidden) for p in predictions]), predictions[0].head.vocabulary
    whole = torch.full((*scores.shape[:2], model.vocab_size), -torch.inf)
    return whole.index_copy(2, vocabulary.tokens, scores) if vocabulary else scores


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
