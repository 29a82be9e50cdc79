"""Writes v1.tar.xz: what commit 1e0595e stored and offered. It must run on that commit's code, and never on newer.

    git worktree add /tmp/released 1e0595e
    PYTHONPATH=/tmp/released/src:/tmp/released/tests python tests/released/write_fixtures.py

The archive is a record, so never write it again to make a test pass. A new format version gets an archive of its own.
"""

import contextlib
import inspect
import json
import os
import shutil
import signal
import subprocess
import tarfile
import typing
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import llama_cpp
import tiny
import typer
from draftsmith.corpus.answering import Answering
from draftsmith.recipe_book import built_in_recipes, load_recipe
from draftsmith.train.trainer import DistillationTrainer

import draftsmith
from draftsmith.cli import app
from draftsmith.drafters import FAMILIES

ARCHIVE = Path(__file__).resolve().with_name("v1.tar.xz")
FOLDER = Path("/tmp/draftsmith-v1")  # drafters record their target's absolute path
CPU = {"device": "cpu", "dtype": "float32", "threads": 1}
SMALL = {f"runtime.{key}": value for key, value in CPU.items()} | {
    "corpus.max_new_tokens": 12,
    "corpus.temperature": 0,
    "eval.max_new_tokens": 12,
    "eval.timed_rows": 2,
    "eval.batch_sizes": [],
}
DRAFTERS = ["distillspec", "fastdraft", "medusa", "medusa2", "hydra++", "kangaroo", "eagle3", "dflash", "dspark"]
EXPORTS = {
    "eagle3": ["draftsmith", "vllm", "sglang", "speculators"],
    "dflash": ["transformers", "vllm", "sglang", "speculators"],
    "dspark": ["vllm", "speculators"],
    "medusa": ["vllm"],
    "distillspec": ["transformers", "vllm", "gguf"],
}


def write_inputs():
    tokenizer = llama_cpp.tokenizer()
    for name, seed, layers in (("target", 0, 4), ("draft", 1, 1)):
        sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        tiny.model(seed=seed, num_hidden_layers=layers, **sizes).save_pretrained(name)
        tokenizer.save_pretrained(name)
    tiny.write_rows(Path("prompts.jsonl"), [{"prompt": f"q{n}" + "?" * (n % 7)} for n in range(30)])
    tiny.write_rows(Path("learnt.jsonl"), [{"prompt": text} for text in ("one", "two?", "three!")])
    tiny.write_rows(Path("eval.jsonl"), [{"prompt": f"e{n}", "category": "ab"[n % 2]} for n in range(4)])


def arguments_for(recipe, out, prompts="prompts.jsonl", **keys):
    draft = load_recipe(recipe, {}).draft and "draft"
    inputs = {"target": "target", "draft": draft, "prompts": prompts, "eval_prompts": "eval.jsonl"}
    return inputs | {"out": out, "overrides": SMALL | {key.replace("__", "."): value for key, value in keys.items()}}


def decoded(drafter):
    replies = draftsmith.generate("target", drafter, prompts="learnt.jsonl", max_new_tokens=12, **CPU)
    return [{"token_ids": reply.token_ids, "rounds": reply.rounds} for reply in replies]


def write_drafters():
    """Each knows three replies by heart, so that a weight which is lost or misread costs rounds."""
    for name in DRAFTERS:
        recipe = load_recipe(name, {})
        sizes = {"vocab_size": 80, "width": 64, "layers": 1, "mlp_width": 32, "markov_rank": 4, "depth": 3}
        keys = {f"drafter.{k}": v for k, v in sizes.items() if k in FAMILIES[recipe.drafter.family].options}
        for stage in recipe.stages:
            is_main = recipe.stage(stage).part == "drafter" and not recipe.stage(stage).text
            steps = {"max_steps": 200, "learning_rate": 0.015} if is_main else {"max_steps": 2, "learning_rate": 1e-4}
            text = {"text": recipe.stage(stage).text and "prompts.jsonl", "text_column": "prompt"}
            keys |= {f"stages.{stage}.{k}": v for k, v in (steps | text | {"objective": "hard_labels"}).items()}
        keys |= {"train.unroll_after": 0, "train.save_steps": 1000}
        run = draftsmith.train_drafter(name, **arguments_for(name, f"scratch/{name}", "learnt.jsonl", **keys))
        shutil.copytree(run / "drafter", f"drafters/{name}")
    keys = {"train.max_steps": 60, "train.learning_rate": 0.01, "eval.policy": "chain:5,risk=0.5", "eval.rivals": {}}
    arguments = arguments_for("specdec++", "scratch/specdec++", "learnt.jsonl", **keys) | {"draft": "drafters/eagle3"}
    shutil.copytree(draftsmith.train_drafter("specdec++", **arguments) / "drafter", "drafters/specdec++")
    for name, formats in EXPORTS.items():
        for format in formats:
            draftsmith.export_drafter(f"drafters/{name}", format=format, out=f"exports/{name}-{format}", device="cpu")
    return {str(path): decoded(path) for folder in ("drafters", "exports") for path in sorted(Path(folder).iterdir())}


def stop_at(owner, method, call):
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def stopped(*args):
        if next(calls) == call:
            signal.raise_signal(signal.SIGUSR1)
        return original(*args)

    return patch.object(owner, method, stopped)


def write_runs():
    """Each is cut off in runs/. whole/ has the drafter of the same run, not cut off."""
    steps = {"train__max_steps": 4, "corpus__rows": 20, "corpus__shard_rows": 8}
    runs = {
        "in-the-corpus": ("medusa", "prompts.jsonl", stop_at(Answering, "rows", 2)),
        "in-the-second-stage": ("adaspec", "prompts.jsonl", stop_at(DistillationTrainer, "finish_step", 6)),
        "with-own-prompts": ("eagle3", None, stop_at(DistillationTrainer, "finish_step", 2)),
        "finished": ("dflash", "prompts.jsonl", contextlib.nullcontext()),
    }
    calls = {}
    for name, (recipe, prompts, stop) in runs.items():
        keys = steps | ({} if recipe == "adaspec" else {"drafter__vocab_size": 80})
        keys |= {"drafter__mlp_width": 32} if recipe == "eagle3" else {}
        calls[name] = {"recipe": recipe, **arguments_for(recipe, f"runs/{name}", prompts, **keys)}
        whole = draftsmith.train_drafter(**calls[name] | {"out": f"scratch/{name}"})
        shutil.copytree(whole / "drafter", f"whole/{name}")
        with stop, contextlib.suppress(SystemExit):
            draftsmith.run(**calls[name])
    options = {"prompts": "eval.jsonl", "timed_rows": 2, "batch_sizes": [], "max_new_tokens": 12, **CPU}
    draftsmith.evaluate("target", "lookup", out="reports/lookup", **options)
    return calls


def keywords_of(function):
    """Each parameter in order, with its kind. Those that a TypedDict declares are keyword-only."""
    found = {}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            found |= dict.fromkeys(typing.get_type_hints(typing.get_args(parameter.annotation)[0]), "KEYWORD_ONLY")
        else:
            found[parameter.name] = parameter.kind.name
    return found


def interface():
    public = {name: getattr(draftsmith, name) for name in draftsmith.__all__}
    return {
        "names": list(public),
        "functions": {name: keywords_of(value) for name, value in public.items() if inspect.isfunction(value)},
        "generation": [field.name for field in fields(draftsmith.Generation)],
        "commands": {
            name: {one.opts[0]: {"kind": one.param_type_name, "required": one.required} for one in command.params}
            for name, command in typer.main.get_command(app).commands.items()
        },
        "recipes": {name: load_recipe(name, {}).model_dump(mode="json") for name in built_in_recipes()},
    }


def anonymous(entry):
    return None if entry.name.endswith(".lock") else entry.replace(mtime=0, uname="", gname="", deep=False)


def main():
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=Path(draftsmith.__file__).parent, text=True)
    assert head.startswith("1e0595e"), "see the docstring"
    FOLDER.mkdir()
    os.chdir(FOLDER)
    write_inputs()
    record = {"decoded": write_drafters(), "runs": write_runs(), "interface": interface()}
    Path("record.json").write_text(json.dumps(record, indent=1))
    shutil.rmtree("scratch")
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(".", filter=anonymous)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
