"""Times OpenVINO GenAI with and without a run's drafter, on Spec-Bench.

    make .venv/engines/openvino
    draftsmith run --target HuggingFaceTB/SmolLM2-360M-Instruct --engine openvino --budget 60m
    python benchmarks/openvino_speedup.py runs/auto --questions spec_bench_question.jsonl

The models are converted by the commands that the run printed, and the drafter drafts the chain that the run chose.
The engines take turns, a response at a time, and every time includes the prefill.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peers
import torch
from common.figures import print_table, with_interval
from common.questions import MAX_NEW_TOKENS

from draftsmith.config.recipe import RuntimeSettings, TemplateSettings
from draftsmith.corpus.reader import Corpus
from draftsmith.drafters.record import read_record
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.eval.prompt_sets import calibration_prompts
from draftsmith.eval.statistics import speed_figures
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.hardware import choose_hardware
from draftsmith.models.model_spec import ModelSpec
from draftsmith.prompts import Conversation, PromptSource, select_prompts
from draftsmith.report.schema import BatchTiming

PACKAGES = Path(sys.prefix, "engines/openvino")
WORKER = Path(peers.__file__).with_name("openvino_worker.py")
TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # Every other category is MT-Bench's.
PRECISIONS = {"float32": True, "its fastest": False}
WARM_UP_TOKENS = 48

Answers = Sequence[dict[str, Any]]


def sample_questions(file: str, per_task: int, seed: int) -> dict[str, list[Conversation]]:
    by_task = defaultdict(list)
    for question in select_prompts([PromptSource(path=file)], None, seed):
        by_task[question.category if question.category in TASKS else "mt_bench"].append(question)
    return {task: questions[:per_task] for task, questions in sorted(by_task.items())}


def convert(script: str, folder: str) -> None:
    path = os.pathsep.join([str(PACKAGES / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(PACKAGES)}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, check=True, stdout=sys.stderr)


def figures(ours: Answers, plain: Answers) -> list[str]:
    timings = [[BatchTiming(None, 1, one["tokens"], one["seconds"]) for one in each] for each in (ours, plain)]
    speed = speed_figures(*timings)
    length = sum(one["tokens"] - 1 for one in ours) / sum(one["rounds"] for one in ours)
    same = sum(a["token_ids"] == b["token_ids"] for a, b in zip(ours, plain, strict=True))
    rates = f"{speed.tokens_per_second:.1f} against {speed.baseline_tokens_per_second:.1f}"
    return [f"{length:.2f}", rates, with_interval(speed, "speedup"), f"{same} of {len(ours)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--questions", required=True, help="Spec-Bench's question.jsonl.")
    parser.add_argument("--per-task", type=int, default=5, help="The number of questions from each of its six tasks.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    spec = ModelSpec(read_record(str(args.run / "drafter")).target, choose_hardware(RuntimeSettings(device="cpu")))
    chat = ChatTokenizer(spec, TemplateSettings())
    by_task = sample_questions(args.questions, args.per_task, args.seed)
    assert not any(map(Corpus(args.run).find_prompts, by_task.values())), "The corpus holds some of the questions."

    def encode(question: Conversation) -> list[int]:
        return chat.encode(question, first_prompt_messages(question)).token_ids

    script = (args.run / "export-openvino/serve.sh").read_text()
    length = re.search(r"num_assistant_tokens=(\d+)", script)[1]
    # The attention backends differ most in a long prefill, so settings are also chosen on questions that have one.
    first, last = sample_questions(args.questions, args.per_task + 2, args.seed)["summarization"][-2:]
    warm_ups = list(map(encode, [first, *calibration_prompts()[:2], last]))
    answers: dict[tuple[str, bool], dict[str, list]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        convert(script, scratch)
        workers = {}
        for precision, float32_only in PRECISIONS.items():
            for drafting in ([], [f"{scratch}/drafter-ov", length]):
                command = [sys.executable, WORKER, f"{scratch}/target-ov", torch.get_num_threads(), *drafting]
                worker = stack.enter_context(peers.Peer(command, PYTHONPATH=str(PACKAGES)))
                settings = worker.ask(prompts=warm_ups, max_new_tokens=WARM_UP_TOKENS, float32_only=float32_only)
                print(f"In {precision}, {f'with a chain of {length}' if drafting else 'without a drafter'}:", settings)
                workers[precision, bool(drafting)] = worker
        order = list(workers)
        for task, questions in by_task.items():
            for question in questions:
                for name in order:
                    answer = workers[name].ask(prompt=encode(question), max_new_tokens=MAX_NEW_TOKENS)
                    answers[name][task].append(answer)
                    answers[name]["all"].append(answer)
                order.append(order.pop(0))

    rows = [
        [precision, task, *figures(answers[precision, True][task], answers[precision, False][task])]
        for precision in PRECISIONS
        for task in ("all", *by_task)
    ]
    print_table(["Precision", "Questions", "Accepted length", "Tokens a second", "Speedup", "Same responses"], rows)


if __name__ == "__main__":
    main()
