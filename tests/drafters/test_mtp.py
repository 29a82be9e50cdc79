"""The MTP head that a target ships with: reading it, decoding with it, tuning it, and writing it back."""

import errno
import json
import os
import shlex
from pathlib import Path

import pytest
import torch
from helpers import exported, mtp_targets, tiny
from helpers.mtp_targets import SHARDS, TARGETS, read_tensors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.modeling_layers import MtpModel

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.commands.plan import plan_text
from draftsmith.engine.request import Request
from draftsmith.eval.statistics import length_gain
from draftsmith.export.loading import load_drafter
from draftsmith.models import fp8
from draftsmith.report.files import read_report

CPU = {"device": "cpu", "dtype": "float32"}
QUICK = {"max_new_tokens": 6, "rows": 3, "batch_sizes": [], **CPU}


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return {name: mtp_targets.save(tmp_path_factory.mktemp("target"), name) for name in TARGETS}


@pytest.fixture
def tune(job):
    def tuned(target, command=draftsmith.train_drafter, **keys):
        keys = {"train__learning_rate": 0.01, "train__warmup": 0, "train__batch_rows": 4} | keys
        return command("mtp", **job(target=target, draft=None, **keys))

    return tuned


@pytest.mark.parametrize("name", ["deepseek-v3", "glm-4.5", "qwen3-next", "qwen3.5"])
@torch.no_grad()
def test_its_first_step_gives_the_logits_of_transformers_own_module(targets, name, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(targets[name])
    if name.startswith("qwen"):  # transformers builds their heads only when it is told of them.
        model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    else:  # It knows the head by the number of layers in the published checkpoints.
        monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    theirs = MtpModel.from_pretrained(model)
    target = exported.loaded(targets[name])
    batch = exported.training_batch(target, ())
    embeddings = theirs.embed_tokens(batch.shifted(1))
    if not name.startswith("qwen"):
        embeddings[:, 0] = 0  # as vLLM does, and transformers does not
    hidden_states = theirs.forward_layer(0, batch.hidden_states.last, batch.positions(), None, inputs_embeds=embeddings)
    exported.assert_same(exported.logits("mtp", targets[name])[0], model.lm_head(hidden_states)[0])


@pytest.mark.parametrize("name", TARGETS)
def test_decoding_is_exact_and_drafts_what_the_unrolled_steps_predict(targets, name, without_cpu_graphs):
    target = exported.loaded(targets[name])
    drafter = load_drafter("mtp", target)
    (prompt,) = tiny.ragged_prompts([20])
    drafted = []
    drafter.lm_head.register_forward_hook(lambda module, inputs, output: drafted.append(output.scores[0, 0].clone()))
    (output,) = tiny.engine(target, drafter, "chain:3").generate([Request(prompt, 12)])
    assert output.token_ids == tiny.reference_greedy(target.model, prompt, 12)
    first_round = torch.stack(drafted[:3])
    batch = exported.training_batch(target, (), [*prompt, output.token_ids[0], *first_round.argmax(-1).tolist()])
    unrolled = [each.lm_head(each.hidden_states[0, len(prompt) - 1]) for each in drafter(batch)]
    exported.assert_same(first_round, torch.stack(unrolled))


@pytest.mark.parametrize("name", ["deepseek-v3", "mimo-v2"])
def test_cpu_graphs_replay_its_experts_and_its_sinks(targets, name):
    target = exported.loaded(targets[name])
    requests = [Request(prompt, 25) for prompt in tiny.ragged_prompts((3, 14))]
    engine = tiny.engine(target, load_drafter("mtp", target), "tree:5", batch_size=2)
    expected = [tiny.reference_greedy(target.model, *request[:2]) for request in requests]
    assert [output.token_ids for output in engine.generate(requests)] == expected
    assert "cpu_graphs" in engine.execution.used


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3.5-moe", "mimo-v2"])
def test_the_export_is_the_target_with_only_the_heads_tensors_replaced(tune, name, tmp_path, caplog):
    caplog.set_level("INFO", "draftsmith")
    target = Path(mtp_targets.save(tmp_path / "target", name, torch.bfloat16))
    (target / "LICENSE").write_text("terms")
    for path in target.iterdir():
        path.chmod(0o400)
    before = snapshot(target)
    run = tune(target, engine="vllm")
    export = run / "export-vllm"
    assert snapshot(target) == before

    old, new = read_tensors(target), read_tensors(export)
    assert {key: (each.shape, each.dtype) for key, each in old.items()} == {
        key: (each.shape, each.dtype) for key, each in new.items()
    }
    layer = TARGETS[name][2][0].removesuffix("layers.0") if name.startswith("qwen") else TARGETS[name][2][0]
    untrained = ("embed_tokens", "head.head", "correction_bias")
    trained = {key for key in old if key.startswith(layer) and not any(part in key for part in untrained)}
    assert {key for key in old if not torch.equal(old[key], new[key])} == trained
    linked = {path.name for path in export.iterdir() if path.name in before and path.samefile(target / path.name)}
    assert linked == {SHARDS[0]}
    assert all((export / name).read_bytes() == before[name][0] for name in before.keys() - SHARDS)

    tuned = exported.logits(run / "drafter", str(target))
    exported.assert_same(exported.logits("mtp", str(export)), tuned)  # as the target, with its own head
    exported.assert_same(exported.logits(export, str(target)), tuned)  # and as a drafter
    vllm = shlex.split((export / "serve.sh").read_text(), comments=True)
    assert vllm[:3] == ["vllm", "serve", str(export)]
    assert json.loads(vllm[4]) == {"method": "mtp", "num_speculative_tokens": 3}
    sglang = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    assert f"--model-path {export} --speculative-algorithm EAGLE {sglang}" in caplog.text
    with pytest.raises(DraftsmithError, match="is a whole model"):
        draftsmith.publish(export, repo="some/name", dry_run=True)


def test_frozen_experts_stay_linked_and_another_file_system_gets_copies(tune, targets, tmp_path, monkeypatch):
    target = Path(targets["qwen3-next"])
    monkeypatch.setattr("draftsmith.drafters.families.mtp._MAX_TRAINED_EXPERT_PARAMETERS", 1000)
    run = tune(target)
    export = exported.export(run / "drafter", "vllm")
    assert [(export / shard).samefile(target / shard) for shard in SHARDS] == [True, False, True]

    def link(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(os, "link", link)
    copy = exported.export(run / "drafter", "sglang")
    assert all((copy / shard).read_bytes() == (export / shard).read_bytes() for shard in SHARDS)
    with pytest.raises(DraftsmithError, match="never written to"):
        draftsmith.export_drafter(run / "drafter", format="vllm", out=target / "tuned")
    assert not [*target.glob("*tuned*")]


def test_experts_that_the_checkpoint_stacks_stay_stacked(tune, targets, tmp_path):
    tensors = read_tensors(targets["qwen3.5-moe"])
    experts = "mtp.layers.0.mlp.experts"

    def stacked(*projections):
        parts = [[tensors[f"{experts}.{index}.{name}_proj.weight"] for name in projections] for index in range(4)]
        return torch.stack(list(map(torch.cat, parts)))

    stacks = {f"{experts}.gate_up_proj": stacked("gate", "up"), f"{experts}.down_proj": stacked("down")}
    target = mtp_targets.edited(targets["qwen3.5-moe"], tmp_path / "t", *(k for k in tensors if experts in k), **stacks)
    exported.assert_same(exported.logits("mtp", target), exported.logits("mtp", targets["qwen3.5-moe"]))
    new = read_tensors(exported.export(tune(target) / "drafter", "vllm"))
    assert new.keys() == read_tensors(target).keys() and not any(torch.equal(new[key], stacks[key]) for key in stacks)


def test_a_multimodal_checkpoint_in_the_hubs_cache_is_exported_whole(tune, targets, tmp_path):
    """Qwen3.5 is published with a vision encoder, and the cache holds each file as a link to a blob."""
    text = AutoConfig.from_pretrained(targets["qwen3.5"])
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=text.to_dict(), vision_config=vision, tie_word_embeddings=False
    )
    target = tmp_path / "models--some--name/snapshots" / ("a" * 40)
    AutoModelForImageTextToText.from_config(config).save_pretrained(target)
    tiny.tokenizer().save_pretrained(target)
    head = {key: each for key, each in read_tensors(targets["qwen3.5"]).items() if key.startswith("mtp.")}
    mtp_targets.write_tensors(target, read_tensors(target) | head)
    (target / "model.safetensors").unlink()
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": ["model", "lm_head"]}
    exported.edit_config(target, quantization_config=settings)
    for path in list(target.iterdir()):
        path.symlink_to(path.rename(target.parents[1] / path.name))

    run = tune(target, engine="vllm")
    export = run / "export-vllm"
    assert read_tensors(export).keys() == read_tensors(target).keys()
    assert (export / SHARDS[0]).samefile(target / SHARDS[0]) and not any(map(Path.is_symlink, export.iterdir()))
    exported.assert_same(exported.logits("mtp", str(export)), exported.logits(run / "drafter", str(target)))


def test_an_assistant_that_reads_the_targets_kv_cache_is_refused(models, tmp_path):
    config = {"model_type": "gemma4_assistant", "architectures": ["Gemma4AssistantForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(DraftsmithError, match="a method that Draftsmith lacks"):
        draftsmith.generate(target=models["target"], drafter=tmp_path, prompt="a", **CPU)


def test_fp8_blocks_keep_their_scales_until_a_weight_outgrows_them():
    weight = torch.tensor([[896.0, -2, 1], [0.5, 4, 0], [7, 0, -3600]])
    codes, scales = fp8.quantize(weight, torch.tensor([[2.0, 0.5], [0.25, 1]]), (2, 2))
    assert scales.tolist() == [[2, 0.5], [0.25, 8]]
    assert codes.float().tolist() == [[448, -1, 2], [0.25, 2, 0], [28, 0, -448]]
    assert fp8.dequantize(codes, scales, (2, 2)).tolist() == [[896, -2, 1], [0.5, 4, 0], [7, 0, -3584]]


def test_an_fp8_head_is_read_measured_and_exported_as_fp8(tune, targets, tmp_path):
    plain = targets["deepseek-v3"]
    quantized, dequantized = {}, {}
    for key, weight in read_tensors(plain).items():
        if key.startswith("model.layers.2.") and "_proj" in key and "eh_proj" not in key:
            scales = torch.rand(-(-weight.shape[0] // 16), weight.shape[1] // 16) / 100 + 0.002
            factors = torch.kron(scales, torch.ones(16, 16))[: len(weight)]
            quantized |= {key: (weight / factors).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
            dequantized[key] = quantized[key].float() * factors
    target = mtp_targets.edited(plain, tmp_path / "fp8", **quantized)
    untouched = [f"model.layers.{layer}" for layer in (0, 1)]
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": [*untouched, "lm_head"]}
    exported.edit_config(Path(target), quantization_config=settings)
    reference = mtp_targets.edited(plain, tmp_path / "dequantized", **dequantized)
    exported.assert_same(exported.logits("mtp", target), exported.logits("mtp", reference))

    run = tune(target, engine="vllm", drafter__train_experts=False)
    export = run / "export-vllm"
    new = read_tensors(export)
    assert {key: new[key].dtype for key in quantized} == {key: each.dtype for key, each in quantized.items()}
    assert (export / SHARDS[2]).samefile(Path(target, SHARDS[2]))
    tuned = exported.logits(run / "drafter", target)
    exported.assert_same(exported.logits("mtp", str(export)), tuned)
    assert not torch.allclose(tuned, exported.logits("mtp", target), atol=0.1)


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        (["mtp.fc.weight"], [], "lacks the tensor mtp.fc.weight"),
        ([], ["mtp.layers.1.input_layernorm.weight"], "has the tensor mtp.layers.1"),
        (["mtp.fc.weight"], ["mtp.fc.qweight"], "has the tensor mtp.fc.qweight"),
    ],
)
def test_an_unknown_layout_is_refused_at_once(tune, targets, tmp_path, monkeypatch, removed, added, message):
    target = mtp_targets.edited(targets["qwen3.5"], tmp_path / "t", *removed, **{key: torch.ones(2) for key in added})
    tiny.forbid_loading(monkeypatch)
    with pytest.raises(DraftsmithError, match=f"layout that Draftsmith does not know: it {message}"):
        tune(target)
    assert not (tmp_path / "run").exists()


def test_the_head_of_an_unknown_family_is_refused_and_other_drafters_still_get_reports(tune, models, tmp_path, caplog):
    target = mtp_targets.edited(models["target"], tmp_path / "t", **{"mtp.0.markov_head.weight": torch.ones(2)})
    (tmp_path / "t/model.safetensors").unlink()
    with pytest.raises(DraftsmithError, match="does not know its layout for llama"):
        tune(target)
    report = draftsmith.evaluate(target=target, drafter="lookup", out=tmp_path / "report", timed_rows=0, **QUICK)
    assert not report["rivals"] and "own MTP head is not measured" in caplog.text


def test_a_new_head_is_for_our_engine_alone(tune, models):
    with pytest.raises(DraftsmithError, match="comes with no MTP head"):
        tune(models["target"], engine="vllm")
    with pytest.raises(DraftsmithError, match="has no MTP head"):
        draftsmith.generate(target=models["target"], drafter="mtp", prompt="a", **CPU)


def test_the_shipped_head_is_the_baseline_of_every_report_and_of_the_plan(tune, targets, job, tmp_path, few_timings):
    target = targets["glm-4.5"]
    prompts = job()["eval_prompts"]
    options = {"target": target, "prompts": prompts, "timed_rows": 1, **QUICK, "rows": None}
    alone = draftsmith.evaluate(drafter="mtp", out=tmp_path / "alone", **options)
    assert (alone["family"], alone["served_chain"], list(alone["rivals"])) == ("mtp", 3, ["lookup"])
    run = tune(target, draftsmith.run)
    draftsmith.evaluate(drafter="lookup", out=tmp_path / "lookup", **options)
    for folder in (run / "report", tmp_path / "lookup"):
        shipped = json.loads((folder / "report.json").read_text())["rivals"]["shipped"]
        assert shipped["overall"]["rounds"] == alone["overall"]["rounds"] and shipped["overall"]["speedup"]
        assert "The gain over the target's own MTP head" in (folder / "report.md").read_text()

    plan = draftsmith.plan(target, prompts=prompts, engine="sglang", **QUICK)
    assert "mtp" in plan["untrained"] and "--recipe=mtp" in plan["families"]["mtp"]["command"]
    assert "| mtp |" in plan_text(plan).partition("## What a trained")[0]


def test_a_head_trained_for_one_step_is_accepted_further_after_unrolled_tuning(job, tmp_path):
    """The control trains as long on one step, so the gain is that of unrolling and not of more training."""
    random_head = mtp_targets.save(tmp_path / "target", "glm-4.5", initializer_range=0.1, hidden_size=64)
    prompts = tiny.write_rows(tmp_path / "many.jsonl", [{"prompt": f"{n * 7919:x}"} for n in range(800)])
    unseen = tiny.write_rows(tmp_path / "unseen.jsonl", [{"prompt": f"{n * 104729:x}?"} for n in range(120)])
    keys = {"corpus__temperature": 0, "corpus__max_new_tokens": 32, "corpus__keep_states_gb": 1, "engine": "vllm"}
    keys |= {"train__batch_rows": 8, "train__micro_batch_rows": 8, "train__objective": "hard_labels"}
    keys |= {"eval__max_new_tokens": 32, "eval__timed_rows": 0, "prompts": prompts, "eval_prompts": unseen}

    def train(command, target, depth, steps, learning_rate):
        own = {"drafter__depth": depth, "train__max_steps": steps, "train__learning_rate": learning_rate}
        return command("mtp", **job(target=target, draft=None, out=tmp_path / f"{depth}-{steps}", **keys | own))

    shipped = train(draftsmith.train_drafter, random_head, 1, 200, 0.01) / "export-vllm"
    control, unrolled = (read_report(train(draftsmith.run, shipped, depth, 150, 0.005)) for depth in (1, 3))
    assert unrolled.rivals["shipped"].accepted_length_gain_ci[0] > 0
    assert length_gain(unrolled.by_prompt, control.by_prompt).accepted_length_gain_ci[0] > 0
