"""The manual's commands, links and steps work as they are written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer
from helpers import tiny

from draftsmith import api
from draftsmith.cli.app import app, main
from draftsmith.config.loader import load_recipe
from draftsmith.config.yaml_file import parse_value
from draftsmith.drafters.record import read_record
from draftsmith.engine.policy import parse_schedule

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {"train/distill.py": "run", "data/build.py": "corpus", "eval/benchmark.py": "eval"}
VERDICTS = {
    "worth it": "**Worth it: train",
    "only with long training": "**Worth it only with long training.**",
    "not worth it": "**Not worth it here.**",
}


def blocks(page, language):
    return [textwrap.dedent(block) for block in re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", page.read_text())]


def commands(page):
    joined = re.sub(r"\\\n|(?<=,)\n(?=    )", " ", "".join(blocks(page, "console")))
    return [shlex.split(line[2:], comments=True) for line in joined.splitlines() if line.startswith("$ ")]


def check_draftsmith(name, *words):
    command = typer.main.get_command(app).commands[name]
    given = command.make_context(name, [word for word in words if word != "..."]).params
    if given.get("recipe"):
        settings = (setting.split("=", 1) for setting in given["overrides"] or ())
        load_recipe(given["recipe"], {key: parse_value(value) for key, value in settings})
    if given.get("policy"):
        parse_schedule(given["policy"])


def check_flags_of(script, words):
    declaration = r'add_argument\(\s*"(--[\w-]+)"' if script.endswith(".py") else r"(?<![\w-])(--[\w-]+)(?=\s*[|)])"
    declared = set(re.findall(declaration, (ROOT / script).read_text()))
    assert {word for word in words if re.fullmatch(r"--[\w-]+", word)} <= declared, script


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_has_real_flags_recipes_and_keys(page):
    for program, *words in commands(page):
        if program == "draftsmith":
            check_draftsmith(*(words[: words.index("|")] if "|" in words else words))
        elif program == "accelerate":
            script = next(word for word in words if word in SCRIPTS)
            assert all((ROOT / word).is_file() for word in words if word.endswith(".yaml"))
            check_draftsmith(SCRIPTS[script], *words[words.index(script) + 1 :])
        elif program == "slurm/submit.sh":
            check_flags_of(program, words[: words.index("--")])
            check_draftsmith("run", *words[words.index("--") + 1 :])
        elif program == "taskset":
            check_flags_of(words[3], words[4:])
        elif program == "python":
            check_flags_of(words[0], words[1:])
        elif program == "tests/cuda_sim/run":
            assert (ROOT / words[1]).is_file()
            check_flags_of(words[1], words[2:])
        elif program == "make":
            assert re.search(rf"(?m)^{words[0]}:", (ROOT / "Makefile").read_text())
        else:
            assert program in ("export", "source"), program


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', re.sub(r"(?s)```.*?```", "", page.read_text())):
        file, _, anchor = link.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), link
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], link


def test_the_walk_throughs_commands_run_in_order_on_a_tiny_model(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "traffic.jsonl", [{"prompt": f"q{n}"} for n in range(12)])
    short = ["--max-new-tokens=8", "--rows=2"]
    smaller = {
        "plan": [*short, "--batch-sizes=1"],
        "run": ["--set=train.max_steps=2", "--set=corpus.max_new_tokens=8", "--set=eval={rows: 2, max_new_tokens: 8}"],
        "tune": [*short, "--batch-sizes=1", "--timed-rows=2"],
        "compare": short,
    }
    plans = []
    monkeypatch.setattr(api, "plan", lambda plan=api.plan, **options: plans.append(plan(**options)) or plans[0])
    printed = {}
    named = {"Qwen/Qwen3-8B": "MODEL"}
    steps = [[named.get(word, word) for word in command] for command in commands(ROOT / "docs/walk-through.md")]
    assert commands(PAGES[0])[0] in steps
    for _, name, *words in (command for command in steps if command[0] == "draftsmith"):
        if "--server" in words:  # tests/eval/test_running_server.py has the doubles
            continue
        words = [models["target"] if word == "MODEL" else word for word in words]
        monkeypatch.setattr("sys.argv", ["draftsmith", name, *words, *smaller.get(name, [])])
        with pytest.raises(SystemExit) as ended:
            main()
        printed[name], errors = capsys.readouterr()
        assert ended.value.code == 0, errors
    assert [name for name, words in VERDICTS.items() if words in printed["plan"]] == [plans[0]["decision"]]
    assert printed["run"].splitlines()[-1].startswith("vllm serve")
    (tuned,) = read_record("runs/auto/earlier-1/drafter").tuned
    assert tuned.engine == "vllm" and ("stored with the drafter" in printed["tune"]) == (tuned.policy != "none")
    assert printed["export"].startswith("vllm serve") and "model.safetensors" in printed["publish"]
    assert all((tmp_path / run / "report/report.html").exists() for run in ("runs/auto", "runs/auto/earlier-1"))


def test_the_researchers_sweep_runs_on_a_tiny_model(models, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "dev"):
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {n}"} for n in range(6)])
    small = {"target": models["target"], "train.max_steps": 2, "corpus.max_new_tokens": 8, "eval.max_new_tokens": 4}
    (script,) = blocks(ROOT / "docs/research.md", "python")
    exec(script.replace('"corpus.rows": 2000', "**small"), {"small": small})
    assert "lr-0.0015" in capsys.readouterr().out
    assert len(list(tmp_path.glob("runs/*/report"))) == 3 and len(list(tmp_path.glob("runs/*/corpus"))) == 1


def test_a_family_added_by_the_manuals_steps_passes_the_contract_test(tmp_path):
    for folder in ("src", "recipes", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (module,), (recipe,) = (blocks(ROOT / "docs/architecture.md", language) for language in ("python", "yaml"))
    (tmp_path / "src/draftsmith/drafters/families/offsets.py").write_text(module)
    table = tmp_path / "src/draftsmith/drafters/families/__init__.py"
    with table.open("a") as file:
        file.write('from draftsmith.drafters.families.offsets import Offsets\nFAMILIES["offsets"] = Offsets\n')
    (tmp_path / "recipes/offsets.yaml").write_text(recipe)
    contract = [sys.executable, "-m", "pytest", "-q", "tests/train/test_family_contract.py", "-k", "offsets"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run(contract, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and int(re.search(r"(\d+) passed", done.stdout)[1]) >= 10, done.stdout[-3000:]
