"""Tiny drafters on disk, their exports, and the logits that our own modules give for them."""

import json

import torch
from safetensors.torch import load_file, save_file

import draftsmith
from draftsmith.config.recipe import TemplateSettings
from draftsmith.drafters.record import DrafterRecord
from draftsmith.drafters.trainable import TrainingBatch
from draftsmith.export.loading import load_drafter
from draftsmith.export.saving import save_drafter
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec
from helpers import llama_cpp, tiny

LAYERS = [4, 1, 2, 5]  # they are no engine's default, and are out of order
DEPTH = 3
SEQ_LEN = 40  # more than the original length of the scaled RoPEs
REDUCED = {"vocab_size": 60}


def target(folder, architecture="llama", **settings):
    model_type, defaults = tiny.ARCHITECTURES[architecture]
    tiny.model(model_type, **{"num_hidden_layers": 6} | defaults | settings).save_pretrained(folder)
    llama_cpp.tokenizer().save_pretrained(folder)
    return str(folder)


def loaded(name):
    return LanguageModel.load(ModelSpec(name, tiny.hardware(trust_remote_code=True)))


def drafter(folder, target, family, foreign=None, **settings):
    """Save a drafter with random weights and a scattered draft vocabulary, as a run would.

    `foreign` holds fields of its config that only other tools set.
    """
    spec = ModelSpec(target, tiny.hardware(trust_remote_code=True))
    model = LanguageModel.load(spec)
    if family == "standalone":
        made = tiny.draft_model(tiny.noisy_copy(model.model))
    else:
        made = tiny.feature_drafter(family, model, **{"depth": DEPTH, "feature_layers": LAYERS} | settings)
    if foreign:
        made = type(made)(made.config.model_copy(update=foreign))
        for weight in made.parameters():
            weight.data += 0.1 * torch.randn(weight.shape)
        if made.embeddings is not None:
            made.embeddings = torch.randn(made.embeddings.shape)
    if getattr(made, "vocabulary", None) is not None:
        made.vocabulary = torch.randperm(tiny.VOCAB)[: len(made.vocabulary)].sort().values
    record = DrafterRecord(
        family=family,
        target=target,
        target_revision=spec.revision,
        target_shape=spec.signature,
        template=TemplateSettings(),
        policy=None,
        recipe=family,
        fingerprint="",
    )
    save_drafter(made, folder, record, spec, DEPTH)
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


def training_batch(model, aux_layer_ids, token_ids=None):
    """Return one sequence, by default a random one, with the model's hidden states."""
    token_ids = torch.tensor([token_ids] if token_ids else tiny.ragged_prompts([SEQ_LEN]))
    loss_mask = torch.ones_like(token_ids).bool()
    return TrainingBatch(token_ids, loss_mask, model.forward(token_ids, aux_layer_ids), torch.zeros(token_ids.shape))


@torch.no_grad()
def logits(folder, target):
    """Return [depth, position, target vocabulary], with -inf outside the draft vocabulary."""
    model = loaded(target)
    made = load_drafter(str(folder), model)
    if made.family == "eagle3":
        made.config = made.config.model_copy(update={"depth": DEPTH})
    predictions = made(training_batch(model, made.aux_layer_ids))
    draft_logits = torch.cat([prediction.lm_head(prediction.hidden_states) for prediction in predictions])
    draft_vocab = predictions[0].lm_head.draft_vocab
    if not draft_vocab:
        return draft_logits
    whole = torch.full((*draft_logits.shape[:2], model.vocab_size), -torch.inf)
    return whole.index_copy(2, draft_vocab.token_ids, draft_logits)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
