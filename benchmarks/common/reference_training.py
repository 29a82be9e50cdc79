"""Trains the drafters of the reference results, each in a process of its own on one core. It skips what is done."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

FEATURE_DRAFTER_RECIPES = ["eagle3", "dflash", "kangaroo", "hydra", "hydra++", "medusa", "dspark"]
DRAFT_MODEL_RECIPES = ["distillspec", "adaspec", "fastdraft"]
STEPS = 620  # of the same four examples for every family, which comes to over 400,000 tokens
_BLOCK_LAYERS = (
    "drafter.feature_layers=[2,8,15,21,28]"  # EAGLE-3's three are among them, so fewer hidden states are cached
)


def write_corpus(out: Path, recipe: str, sources: list[dict], rows: int) -> Path:
    sizes = [f"corpus.rows={rows}", "corpus.max_prompt_tokens=120", "corpus.max_new_tokens=128"]
    settings = [*sizes, "corpus.shard_rows=384", "corpus.temperature=0.6", f"corpus.prompts={json.dumps(sources)}"]
    _draftsmith("corpus", recipe, out, settings)
    return out / "corpus"


def train(out: Path, recipe: str, target: str, corpus: Path, dolly: str) -> None:
    """Leave the CPU seconds that it took in `cpu_seconds.txt`. Unlike the clock, other work hardly moves them."""
    stamp = out / "cpu_seconds.txt"
    if stamp.exists():
        return
    settings = ["train.eval_steps=10000", "train.heldout_rows=12"]
    if recipe in FEATURE_DRAFTER_RECIPES:
        settings.append(f"train.max_steps={STEPS}")
    if recipe in ("dflash", "dspark"):
        settings.append(_BLOCK_LAYERS)
    if recipe == "fastdraft":  # its plain text is the Wikipedia passages that some of Dolly's prompts come with
        pretraining = {"text": dolly, "text_column": "context", "text_tokens": 400_000}
        settings += [f"stages.pretrain.{key}={value}" for key, value in pretraining.items()]
    before = _children_seconds()
    if recipe == "adaspec":  # its reference is DistillSpec's drafter over again, which the run checks
        shutil.copytree(out.parent / "distillspec/stages/draft", out / "stages/reference", dirs_exist_ok=True)
        shutil.copy(out.parent / "distillspec/recipe.yaml", out)
        before -= float((out.parent / "distillspec" / stamp.name).read_text())
    _draftsmith("train", recipe, out, settings, "--target", target, "--corpus", str(corpus))
    stamp.write_text(f"{_children_seconds() - before:.0f}\n")


def _draftsmith(command: str, recipe: str, out: Path, settings: list[str], *flags: str) -> None:
    start = [sys.executable, "-m", "draftsmith", command, "--recipe", recipe, "--out", str(out), "--threads", "1"]
    subprocess.run([*start, *flags, *(f"--set={setting}" for setting in settings)], check=True)


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
