"""The commands, as a user runs them from a shell."""

import importlib.metadata
import json
import logging
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import tiny

import draftsmith
from draftsmith.cli import app as cli

ROOT = Path(__file__).parents[2]
CPU = ["--device", "cpu", "--dtype", "float32"]
SMALL = ["corpus.rows=12", "corpus.max_new_tokens=6", "train.max_steps=2", "eval.rows=2", "eval.max_new_tokens=4"]


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `draftsmith ...` in this process, and return its status, stdout and stderr."""
    logger = logging.getLogger("draftsmith")
    for name in ("handlers", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["draftsmith", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def flags(models, tmp_path):
    pair = ["--target", models["target"], "--draft", models["draft"]]
    return ["--recipe", "adaspec", *pair, "--out", str(tmp_path / "a run"), *CPU, *(f"--set={s}" for s in SMALL)]


def test_corpus_train_and_run_each_go_one_stage_further(command, flags, tmp_path):
    def made():
        return {path.name for path in (tmp_path / "a run").glob("[!.]*")}

    status, out, err = command("run", *flags, "--dry-run")
    assert (status, out, made()) == (0, "", set())
    assert "12 prompts from the target itself" in err and "reference: 2 steps of 4 examples" in err and "disk" in err
    inputs = {"recipe.yaml", "run.json", "selected-prompts"}
    assert command("corpus", *flags)[:2] == (0, "")
    assert made() == inputs | {"corpus"}
    assert command("train", *flags)[:2] == (0, "")
    assert made() == inputs | {"corpus", "stages", "drafter"}
    status, out, err = command("run", *flags)
    assert status == 0 and "report" in made() and "reference: done" in err
    assert "It has 12 examples" in err and "Responses cut off" in err and "dropped" not in err
    assert "Accepted length" in out and "Output: unchanged" in out and f"--drafter '{tmp_path}/a run/drafter'" in out


def test_generate_prints_a_line_for_each_prompt_in_order(command, models, tmp_path):
    texts = ["a longer prompt", "b", "a longer prompt"]
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": text} for text in texts])
    shared = ["generate", "--target", models["target"], "--prompts", prompts, "--json", "--max-new-tokens", 9, *CPU]
    greedy = [
        json.loads(line) for line in command(*shared, "--drafter", models["draft"], "--batch-size", 2)[1].splitlines()
    ]
    for text, line in zip(texts, greedy, strict=True):
        prompt = tiny.tokenizer().apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        assert line["token_ids"] == tiny.reference_greedy(tiny.model(), prompt["input_ids"], 9, tiny.END)
        assert line["text"] == tiny.tokenizer().decode(line["token_ids"], skip_special_tokens=True)
        assert 0 < line["rounds"] < len(line["token_ids"])
    sampled, again, other = (command(*shared, "--temperature", 1, "--seed", seed)[1].splitlines() for seed in (1, 1, 2))
    assert sampled == again != other and sampled[0] != sampled[2]


def test_generate_streams_one_prompt(command, models):
    pieces = []
    settings = {"prompt": "hi", "max_new_tokens": 9, "device": "cpu", "dtype": "float32"}
    (whole,) = draftsmith.generate(models["target"], "lookup", on_text=pieces.append, **settings)
    assert len(pieces) > 1 and "".join(pieces) == whole.text
    status, out, _ = command("generate", "--target", models["target"], "--prompt", "hi", "--max-new-tokens", 9, *CPU)
    assert (status, out) == (0, whole.text + "\n")


def test_eval_needs_no_prompt_file(command, models, tmp_path):
    arguments = ["--target", models["target"], "--drafter", "recycling", "--out", tmp_path, "--max-new-tokens", 3]
    status, out, _ = command("eval", *arguments, "--timed-rows", 1, *CPU)
    report = json.loads((tmp_path / "report.json").read_text())
    assert status == 0 and "on 36 built-in prompts" in out
    assert len(report["by_category"]) == 6 and "model-written" in (tmp_path / "report.md").read_text()


def test_recipes_lists_and_prints(command):
    assert [line.split()[0] for line in command("recipes")[1].splitlines()] == list(draftsmith.list_recipes())
    assert {"adaspec", "distillspec", "quickstart"} <= draftsmith.list_recipes().keys()
    assert command("recipes", "adaspec")[1] == (ROOT / "recipes/adaspec.yaml").read_text()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--set", "train.max_step=3"], "unknown key train.max_step. Did you mean train.max_steps?"),
        (["--set", "max_steps=3"], "Did you mean train.max_steps?"),
        (["--set", "corpsu.rows=3"], "unknown key corpsu. Did you mean corpus?"),
        (["--set", "stages.draft.kep=0.3"], "Did you mean stages.draft.keep?"),
        (["--set", "train.keep=1.5"], "train.keep is 1.5, but it should be less than or equal to 1"),
        (["--set", "train.objective=mse"], "'forward_kl'"),
        (["--set", "stages.draft.reference=later"], "not an earlier stage"),
        (["--set", "train.max_steps"], "write KEY=VALUE"),
        (["--set", "eval.policy=bush:3"], "Cannot read the policy"),
        (["--set", "eval.policy=tree:4,verifier=block", "--set", "eval.temperature=1"], "would change the output"),
        (["--set", "drafter.family=gorgon"], "Use one of: standalone"),
        (["--set", "train.trackers=[nowhere]"], "nowhere is not installed"),
        (["--set", "draft=null", "--set", "drafter.layers=99"], "drafter.layers is 99"),
        (["--set", "corpus.given_answers=1"], "Nothing to learn"),
        (["--recipe", "adaspek"], "Did you mean adaspec?"),
        (["--prompts", "{tmp}/absent.jsonl"], "absent.jsonl"),
        (["--prompts", "{tmp}/long.jsonl"], "long.jsonl:2: the prompt has 618 tokens"),
        (["--eval-prompts", "{tmp}/long.jsonl"], "long.jsonl:2: the prompt has 618 tokens"),
        (["--target", "{tmp}/absent"], "absent"),
        (["--recipe", "specdec++", "--draft", "{tmp}/other"], "different tokenizers. Distil it first"),
        (["--corpus", "{tmp}"], "holds no corpus"),
        (["--out", "{tmp}/long.jsonl"], "Cannot write"),
        (["--column", "text"], "--column applies to --prompts"),
        (["--set", "stages.draft.reference=null"], "stages.reference would go unused"),
        (["--dtype", "int3"], "'float32'"),
    ],
)
def test_a_mistake_gives_status_2_and_one_message_before_any_weights_load(
    command, flags, tmp_path, monkeypatch, extra, message
):
    tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "short"}, {"prompt": "x" * 600}])
    tiny.save(tmp_path / "other", reverse=True)
    tiny.forbid_loading(monkeypatch)
    status, out, err = command("run", *flags, *(argument.format(tmp=tmp_path) for argument in extra))
    assert (status, out, err.count("error:")) == (2, "", 1)
    assert message in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "hi"], "Pass --target"),
        (["--target", "{target}"], "either --prompt TEXT or --prompts FILE"),
        (["--target", "{target}", "--prompt", "hi", "--top-p", "0"], "top_p is 0.0"),
        (["--target", "{target}", "--prompt", "hi", "--policy", "chain:2"], "Pass --drafter"),
        (["--target", "{target}", "--prompt", "hi", "--drafter", "{other}"], "different tokenizers"),
        (["--target", "{target}", "--prompt", "x" * 600], "context of 512"),
    ],
)
def test_mistakes_in_generate(command, models, tmp_path, arguments, message):
    other = tiny.save(tmp_path / "other", reverse=True)
    status, out, err = command("generate", *(argument.format(other=other, **models) for argument in arguments))
    assert (status, out) == (2, "") and message in err


def test_several_processes_without_a_launcher_are_refused_rather_than_left_to_race(command, flags, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, _, err = command("run", *flags)
    assert status == 2 and "accelerate launch" in err


def test_the_launch_scripts(flags, tmp_path):
    def launch(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout

    run = tmp_path / "a run"
    launch("data/build.py", *flags)
    assert (run / "corpus/manifest.json").exists() and not (run / "drafter").exists()
    assert "Output: unchanged" in launch(
        "-m", "accelerate.commands.launch", "--num_processes=1", "train/distill.py", *flags, "--set=eval.policy=chain:3"
    )
    moved = shutil.move(run / "drafter", tmp_path / "moved")
    launch("eval/benchmark.py", "--drafter", moved, "--out", tmp_path / "eval", "--rows=2", "--max-new-tokens=3", *CPU)
    assert json.loads((tmp_path / "eval/report.json").read_text())["policy"] == "chain:3"


def test_help_and_prompts_import_no_torch(tmp_path):
    prompts = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "007"}])
    for arguments, expected in ((["--help"], "Usage"), (["prompts", prompts], '"content": "007"')):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "draftsmith", *arguments], capture_output=True, text=True
        )
        assert expected in done.stdout and "torch" not in done.stderr


def test_a_recipe_may_leave_a_section_empty(command, models, tmp_path):
    (tmp_path / "mine.yaml").write_text("description:\ntrain:\n  # epochs: 2\ndrafter:\n  lora:\nstages:\n  only:\n")
    pair = ["--target", models["target"], "--draft", models["draft"]]
    status, _, err = command("train", "--recipe", tmp_path / "mine.yaml", *pair, "--dry-run")
    assert status == 0 and "Run of mine" in err and "only: 124 steps of 8 examples" in err


def test_generate_ends_a_response_before_any_stop_string(command, models):
    generate = ["generate", "--target", models["target"], "--prompt", "hi", "--max-new-tokens", 20, *CPU]
    _, whole, _ = command(*generate)
    stop = whole[8:11]
    status, stopped, _ = command(*generate, "--stop", "never said", f"--stop={stop}")
    assert (status, stopped) == (0, whole.partition(stop)[0] + "\n")


def test_help_cuts_no_description_and_every_command_has_an_example(command):
    status, listing, _ = command("--help")
    names = [registered.name for registered in cli.app.registered_commands]
    assert (status, len(names)) == (0, 13) and "..." not in listing.partition("Commands:")[2]
    assert all(f"Examples:\n    draftsmith {name} " in command(name, "--help")[1] for name in names)
    assert command("--version")[:2] == (0, f"draftsmith {importlib.metadata.version('draftsmith')}\n")


def test_a_repeated_flag_is_named(command, flags):
    status, _, err = command("run", "--threads", 2, "--threads", 1, *flags, "--dry-run")
    assert status == 0 and err.count("is given more than once") == 1 and "warning: --threads is" in err


@pytest.mark.parametrize(
    "bad",
    [
        "--set=train.epochs=1e308",
        f"--set=corpus.max_new_tokens={10**400}",
        "--set=corpus.keep_states_gb=1e308",
        "--threads=1000000000",
        "--out=caf\udce9",
        "--prompts=caf\udce9.jsonl",
        "--set=template.system=caf\udce9",
    ],
    ids=lambda bad: ascii(bad[:30]),
)
def test_an_absurd_number_or_a_name_that_is_not_utf_8_gets_a_message(command, flags, bad):
    status, _, err = command("run", *flags, bad)
    assert status == 2 and err.splitlines()[-1].startswith("error: ")


def test_a_message_cannot_steer_the_terminal(command):
    assert command("prompts", "a\x1b[2J.jsonl")[2].startswith(r"error: a\x1b[2J.jsonl: There is no such file")


def test_a_log_shows_signs_of_life_and_the_training_loss(command, flags, monkeypatch):
    monkeypatch.setattr("draftsmith.utils.terminal._SECONDS_OF_SILENCE", 0.5)
    monkeypatch.setattr("draftsmith.utils.progress._SECONDS_BETWEEN_LINES", 0)
    assert re.search(r"Training draft: 2 of 2, loss \d", command("train", *flags)[2])
    monkeypatch.setattr(draftsmith.api, "run", lambda **keywords: time.sleep(3))
    assert "Still working" in command("run", *flags, "--dry-run")[2]
