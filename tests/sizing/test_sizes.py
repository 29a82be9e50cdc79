"""A budget, an engine and some hardware give a method and its sizes, from configs alone."""

import json

import pytest
from helpers import exported, mtp_targets, shapes, tiny
from transformers import AutoModelForCausalLM

import draftsmith
from draftsmith import DraftsmithError
from draftsmith.cli.app import main
from draftsmith.config.budget import budget_seconds
from draftsmith.models.model_spec import ModelSpec
from draftsmith.sizing.devices import named_devices
from draftsmith.sizing.projection import TargetCosts
from draftsmith.sizing.work import Rates, best_work


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """These folders hold no weights."""
    folders = {name: tmp_path_factory.mktemp("config") for name in shapes.SHAPES}
    for name, folder in folders.items():
        shapes.config(name).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture
def plan(configs, tmp_path, monkeypatch):
    monkeypatch.setattr("draftsmith.pipeline.run_sizes.free_disk", lambda path: 500e9)

    def planned(shape="8B", **options):
        defaults = {"target": configs[shape], "budget": "4h", "hardware": "1xH100", "engine": "vllm"}
        return draftsmith.estimate(**defaults | options, out=tmp_path / "run")

    return planned


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("20m", 1200), ("2h", 7200), ("1h30m", 5400), ("1.5d", 129600), (" 2 Hours 5 min", 7500)],
)
def test_budgets_as_people_write_them(text, seconds):
    assert budget_seconds(text) == seconds


@pytest.mark.parametrize("budget", ["4", "1,5h", "-2h", "0m", "soon", "2h!"])
def test_a_budget_that_does_not_parse_gets_the_forms_that_do(plan, budget):
    with pytest.raises(DraftsmithError, match="Write it like 90s, 20m, 2h"):
        plan(budget=budget)


@pytest.mark.parametrize("hardware", ["", "0xH100", "8xV100", "H100x8"])
def test_hardware_that_does_not_parse_gets_the_forms_that_do(plan, hardware):
    with pytest.raises(DraftsmithError, match="such as 8xH100, with one of: B200"):
        plan(hardware=hardware)


def test_hardware_that_is_not_there_is_only_for_a_dry_run():
    with pytest.raises(DraftsmithError, match="Pass --dry-run too"):
        draftsmith.run(hardware="8xH100")


def test_four_hours_on_an_h100_train_the_papers_drafter_for_an_8b_target(configs, tmp_path, monkeypatch, capsys):
    flags = (
        f"--target {configs['8B']} --engine vllm --budget 4h --dry-run --hardware 1xH100 --json --out {tmp_path}/run"
    )
    monkeypatch.setattr("sys.argv", ["draftsmith", "run", *flags.split()])
    with pytest.raises(SystemExit, match="0"):
        main()
    recipe, estimate = json.loads(capsys.readouterr().out).values()
    sizes = {key: recipe["drafter"][key] for key in ("family", "mlp_width", "key_value_heads", "vocab_size")}
    assert sizes == {"family": "eagle3", "mlp_width": 12288, "key_value_heads": 8, "vocab_size": 32000}
    assert recipe["corpus"]["max_new_tokens"] >= 512 and recipe["corpus"]["rows"] == estimate["prompts"]
    assert recipe["stages"]["draft"]["max_steps"] == estimate["steps"]
    assert estimate["seconds"] == pytest.approx(4 * 3600, rel=0.01)
    assert 16.4 < estimate["peak_memory_gb"] < 77 and not estimate["problems"] and not (tmp_path / "run").exists()


def test_the_printed_plan_counts_the_prompts_that_the_target_will_add(configs, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "draftsmith")
    monkeypatch.setattr("draftsmith.pipeline.run_sizes.free_disk", lambda path: 100e9)  # too little for a cache
    prompts = tiny.write_rows(tmp_path / "few.jsonl", [{"prompt": f"q{n}"} for n in range(200)])
    options = {"target": configs["8B"], "prompts": prompts, "budget": "4h", "hardware": "1xH100", "out": tmp_path / "r"}
    draftsmith.run(**options, engine="vllm", dry_run=True)
    disk_gb = draftsmith.estimate(**options, engine="vllm")["estimate"]["disk_gb"]
    assert f"about {disk_gb:.1f} GB more" in caplog.text and " parameters, 4h, " in caplog.text


def test_less_time_gives_a_narrower_drafter_and_more_ranks_a_batch_for_each(plan):
    short, long, wide = plan(budget="20m"), plan(), plan(hardware="8 x h100")
    assert short["recipe"]["drafter"]["mlp_width"] < 12288
    assert short["estimate"]["prompts"] < long["estimate"]["prompts"] < wide["estimate"]["prompts"]
    assert wide["recipe"]["train"]["batch_rows"] % 8 == 0
    assert wide["recipe"]["train"]["learning_rate"] > long["recipe"]["train"]["learning_rate"]


def test_the_users_keys_always_win(plan, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: dflash\ndrafter: {layers: 2}\ncorpus: {max_new_tokens: 300}\n")
    keys = {"train": {"batch_rows": 6, "learning_rate": 0.003}, "corpus.rows": 1234, "eval.policy": "chain:2"}
    recipe = plan(recipe=tmp_path / "mine.yaml", overrides=keys)["recipe"]
    assert (recipe["drafter"]["layers"], recipe["corpus"]["max_new_tokens"], recipe["corpus"]["rows"]) == (2, 300, 1234)
    assert (recipe["train"]["batch_rows"], recipe["train"]["learning_rate"]) == (6, 0.003)


def test_with_a_fixed_number_of_steps_the_corpus_is_no_larger_than_they_read(plan):
    keys = {"train.max_steps": 10, "train.batch_rows": 8, "train.heldout_rows": 4}
    assert plan(overrides=keys)["estimate"]["prompts"] == 10 * 8 + 4


def test_with_a_fixed_number_of_epochs_the_corpus_leaves_time_for_them(plan):
    few, many = (plan(overrides={"train.epochs": epochs})["estimate"] for epochs in (1, 20))
    assert many["prompts"] < few["prompts"] / 2
    assert [few["seconds"], many["seconds"]] == pytest.approx([4 * 3600] * 2, rel=0.02)


def test_a_corpus_of_very_few_minutes_is_the_users_choice(plan):
    result = plan(overrides={"corpus.rows": 100_000, "corpus.minutes": 0.01})
    assert result["estimate"]["prompts"] * result["recipe"]["corpus"]["max_new_tokens"] < 10_000  # too few for a gain


def test_a_server_writes_the_corpus_at_its_own_concurrency(plan, tmp_path):
    def prompts(concurrency):
        server = {"url": "http://127.0.0.1:1", "shared_storage_path": str(tmp_path), "concurrency": concurrency}
        overrides = {"corpus.server": server, "corpus.max_new_tokens": 256}
        return plan("70B", overrides=overrides)["estimate"]["prompts"]

    assert prompts(64) > 10 * prompts(1)


def test_hydra_plus_plus_takes_its_papers_sizes(plan):
    drafter = plan(recipe="hydra++", engine=None)["recipe"]["drafter"]
    assert (drafter["depth"], drafter["layers"], drafter["prefix_attention"]) == (4, 4, True)


@pytest.mark.parametrize("family", ["eagle3", "hydra"])
def test_a_trained_drafter_goes_on_at_half_the_learning_rate(plan, tmp_path, family):
    target = exported.target(tmp_path / "target")
    options = {"recipe": family, "target": target, "engine": None, "overrides": {"train.batch_rows": 8}}
    drafts = (None, exported.drafter(tmp_path / "draft", target, family))
    new, trained = (plan(**options, draft=draft)["recipe"]["train"]["learning_rate"] for draft in drafts)
    assert trained == pytest.approx(new / 2, rel=0.06)


def test_a_draft_model_is_counted_with_the_targets_vocabulary(plan, tmp_path):
    draft = exported.target(tmp_path / "draft")
    model = AutoModelForCausalLM.from_pretrained(draft)
    model.resize_token_embeddings(shapes.config("8B").vocab_size, mean_resizing=False)
    assert plan(draft=draft)["estimate"]["drafter_parameters"] == model.num_parameters()


def test_without_a_budget_a_large_recipe_keeps_its_papers(plan):
    result = plan(recipe="large/eagle3", budget=None, engine=None)
    assert (result["recipe"]["corpus"]["rows"], result["recipe"]["train"]["epochs"]) == (532_000, 40)
    assert result["estimate"]["seconds"] > 100 * 3600
    assert plan(recipe="large/eagle3")["estimate"]["seconds"] == pytest.approx(4 * 3600, rel=0.01)


@pytest.mark.parametrize("recipe", ["eagle3", "dflash2", "quickstart"])
def test_without_a_budget_a_built_in_recipe_sizes_itself_for_its_default(plan, recipe):
    result = plan(recipe=recipe, budget=None, engine=None)
    assert result["estimate"]["seconds"] == pytest.approx(600 if recipe == "quickstart" else 3600, rel=0.01)
    assert result["recipe"]["drafter"]["mlp_width"] > 5000


def test_a_users_file_keeps_the_sizes_of_the_recipe_that_it_extends(plan, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: eagle3\n")
    for options in ({"recipe": tmp_path / "mine.yaml"}, {"recipe": "eagle3", "overrides": {"budget": None}}):
        recipe = plan(budget=None, **options)["recipe"]
        assert (recipe["budget"], recipe["corpus"]["rows"], recipe["drafter"]["mlp_width"]) == (None, 512, 768)


def test_a_default_budget_gives_way_to_a_corpus_that_the_user_has_sized(plan):
    result = plan(recipe="eagle3", budget=None, overrides={"corpus.rows": 400_000})
    recipe = result["recipe"]
    assert (recipe["budget"], recipe["corpus"]["rows"], recipe["train"]["epochs"]) == (None, 400_000, 3)
    assert result["estimate"]["seconds"] > 10 * 3600 and recipe["drafter"]["mlp_width"] == 12288


def test_a_default_budget_that_is_too_small_grows(plan, monkeypatch, caplog):
    slow = named_devices("H100")._replace(flops=1e11, bytes_per_second=1e10)
    monkeypatch.setattr("draftsmith.sizing.devices.named_devices", lambda text: slow)
    result = plan(recipe="eagle3", budget=None)
    assert budget_seconds(result["recipe"]["budget"]) > 3600
    assert f"The run takes {result['recipe']['budget']}," in caplog.text


def test_lengths_and_sampling_follow_the_traffic(plan, tmp_path):
    def entry(number):
        request = {"model": "m", "messages": [{"role": "user", "content": f"q{number}"}], "temperature": 0.3}
        message = {"role": "assistant", "content": "x" * (200 if number % 20 else 900)}
        return {"request": request, "response": {"choices": [{"message": message, "finish_reason": "stop"}]}}

    log = tiny.write_rows(tmp_path / "log.jsonl", map(entry, range(6000)))
    result = plan(prompts=log)
    corpus = result["recipe"]["corpus"]
    assert (corpus["max_new_tokens"], corpus["temperature"], result["recipe"]["eval"]["temperature"]) == (224, 0.3, 0.3)
    assert result["estimate"]["prompts"] > 6000
    assert plan(prompts=log, overrides={"corpus.more_prompts": False})["estimate"]["prompts"] == 6000 - 64  # held out


def test_a_max_tokens_of_minus_one_is_no_limit(plan, tmp_path):
    def response_length(**limit):
        rows = [{"request": {"messages": [{"role": "user", "content": f"q{n}"}], **limit}} for n in range(200)]
        return plan(prompts=tiny.write_rows(tmp_path / "log.jsonl", rows))["recipe"]["corpus"]["max_new_tokens"]

    assert response_length(max_tokens=-1) == response_length() > response_length(max_tokens=40) == 40


@pytest.mark.parametrize("prompt", [lambda n: f"q{n}", lambda n: [5, n]], ids=["text", "token_ids"])
def test_a_chat_model_writes_no_prompts_for_a_log_of_completions(plan, tmp_path, prompt):
    rows = [{"url": "/v1/completions", "body": {"prompt": prompt(n)}} for n in range(200)]
    result = plan(prompts=tiny.write_rows(tmp_path / "log.jsonl", rows))
    assert not result["recipe"]["corpus"]["more_prompts"] and result["estimate"]["prompts"] < 200


def test_only_a_small_corpus_of_the_targets_own_prompts_has_follow_up_turns(plan, tmp_path):
    small = plan(budget="6m")
    plain = plan(budget="6m", overrides={"corpus.varied_prompts": False})
    assert small["recipe"]["corpus"]["varied_prompts"]
    assert small["estimate"]["prompts"] < plain["estimate"]["prompts"] / 2  # Each has three responses.
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"q{n}"} for n in range(50)])
    for other in (plan(), plan(budget="6m", prompts=prompts), plan(budget="6m", overrides={"corpus.rows": 500})):
        assert not other["recipe"]["corpus"]["varied_prompts"]


def test_a_budget_that_is_too_small_is_refused_with_one_that_would_do(plan):
    with pytest.raises(DraftsmithError, match=r"too small for any gain .* --budget \d+m") as refusal:
        plan(budget="90s")
    assert plan(budget=str(refusal.value).split()[-1].rstrip("."))["estimate"]["prompts"] > 50


def test_it_says_what_will_not_fit_and_what_to_do(plan):
    (problem,) = plan("70B")["estimate"]["problems"]
    assert "weights take 141.1 GB" in problem and "Use 4 GPUs" in problem
    assert not plan("70B", hardware="4xH100")["estimate"]["problems"]


def test_flops_and_cache_sizes_against_the_models_published_figures(configs):
    costs = {
        name: TargetCosts(ModelSpec(str(configs[name]), tiny.hardware()), named_devices("H100")) for name in configs
    }
    assert costs["8B"].cache_bytes(1000) == 1000 * 36 * 2 * 8 * 128 * 2
    assert costs["hybrid"].cache_bytes(2000) - costs["hybrid"].cache_bytes(1000) == 1000 * 8 * 2 * 4 * 256 * 2
    moe = costs["30B MoE"]  # Qwen3-30B-A3B has 3.3B active parameters, with its embeddings.
    assert moe.active_parameters() + moe.table_parameters == pytest.approx(3.3e9, rel=0.02)
    assert moe.active_parameters(1000) + moe.table_parameters == pytest.approx(30.5e9, rel=0.01)


def test_the_slower_the_corpus_is_to_write_the_more_often_it_is_repeated():
    cheap, costly = (best_work(Rates(prompt, 1, 0, 0, 0), seconds=1000) for prompt in (0.001, 10))
    assert cheap == (999, 1, 0, 0) and 5 < costly.epochs < 10
    assert costly.prompts * (10 + costly.epochs) + 20 > 990 and costly.prompts * (10 + costly.epochs) <= 1000
    assert best_work(Rates(1, 1, 0, 0, 0), seconds=1000, most_prompts=100) == (100, 9, 0, 0)
    assert best_work(Rates(1, 0.001, 0, 0, 0, writing=3), 1000, 250, own_prompts=100) == (250, 12, 150, 0)


@pytest.mark.parametrize(
    ("target", "engine", "draft", "family", "reason"),
    [
        ("llama", "vllm", None, "eagle3", "learns the most from scratch"),
        ("llama", "transformers", None, "dflash", "transformers does not run EAGLE-3"),
        ("gpt2", "vllm", None, "standalone", "gives a drafter none of this target's hidden states"),
        ("llama", "vllm", "medusa", "medusa", "it goes on from"),
        ("qwen3.5", "sglang", None, "mtp", "ships with an MTP head"),
        ("qwen3.5", "speculators", None, "eagle3", "learns the most from scratch"),
    ],
)
def test_auto_picks_the_method_and_says_why(plan, tmp_path, caplog, target, engine, draft, family, reason):
    caplog.set_level("INFO", "draftsmith")
    target = (mtp_targets.save if target in mtp_targets.TARGETS else exported.target)(tmp_path / "target", target)
    draft = draft and exported.drafter(tmp_path / "draft", target, draft)
    recipe = plan(target=target, engine=engine, draft=draft)["recipe"]
    assert (recipe["name"], recipe["drafter"]["family"]) == ("auto", family) and reason in caplog.text
