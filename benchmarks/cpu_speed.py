"""Times decoding and corpus writing on a CPU, beside the released Draftsmith, OpenVINO GenAI and the roofline.

    draftsmith run --recipe quickstart --set budget=null
    python benchmarks/cpu_speed.py --questions spec_bench_question.jsonl --corpus-prompts oasst_prompts.jsonl

OpenVINO is installed under --peers, apart from this environment. The engines take turns, a response at a time.
Each has 16-bit weights, and every time includes the prefill.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from common.engines import SMOLLM2_135M, SMOLLM2_360M, PretrainedTarget
from common.figures import alternate, print_heading, print_table, with_interval
from common.questions import MAX_NEW_TOKENS, short_questions

from draftsmith.config.recipe import Recipe
from draftsmith.corpus.builder import CorpusBuilder
from draftsmith.drafters.record import read_record
from draftsmith.engine.engine import Engine
from draftsmith.engine.policy import PolicySpec
from draftsmith.engine.request import Request
from draftsmith.eval.prompt_sets import calibration_prompts
from draftsmith.eval.statistics import speed_figures
from draftsmith.export.loading import load_drafter
from draftsmith.prompts import PromptSource, select_prompts
from draftsmith.report.schema import BatchTiming

Worker = Callable[..., dict[str, Any]]  # It takes a job, and returns its `tokens` and `seconds`.

CORPUS = {"rows": 96, "batch_size": 96, "max_new_tokens": 128, "temperature": 0.6}  # the quickstart's, but for `rows`
WARM_UP_PROMPTS = 4
WARM_UP_TOKENS = 48


def timed(work: Callable[..., int], **job: Any) -> dict[str, Any]:
    began = time.perf_counter()
    tokens = work(**job)
    return {"seconds": time.perf_counter() - began, "tokens": tokens}


def decode(engine: Engine, prompt: list[int], max_new_tokens: int) -> int:
    return len(engine.generate([Request(prompt, max_new_tokens)])[0].token_ids)


def write_corpus(target: PretrainedTarget, file: str, corpus: dict[str, Any]) -> int:
    recipe = Recipe.model_validate({"name": "benchmark", "target": target.spec.name, "corpus": corpus})
    prompts = select_prompts([PromptSource(path=file)], corpus["rows"], seed=0)
    with tempfile.TemporaryDirectory() as folder:
        builder = CorpusBuilder(Path(folder), recipe, target.spec, target.chat, prompts, ())
        builder.run(lambda: target.model)
    return builder.manifest.counts["reply_tokens"]


def in_turns(workers: Mapping[str, Worker], jobs: Sequence[dict[str, Any]]) -> dict[str, list[BatchTiming]]:
    timings: dict[str, list[BatchTiming]] = {name: [] for name in workers}
    order = list(workers)
    for job in jobs:
        for name in order:
            result = workers[name](**job)
            timings[name].append(BatchTiming(None, 1, result["tokens"], result["seconds"]))
        order.append(order.pop(0))
    return timings


def speed(timings: Sequence[BatchTiming]) -> float:
    return sum(timing.new_tokens for timing in timings) / sum(timing.seconds for timing in timings)


def roofline(target: PretrainedTarget) -> float:
    """Return the tokens a second at which reading the 16-bit weights would take all the time."""
    memory = torch.ones(2**28)
    bandwidth = memory.nbytes / alternate({"read": memory.sum}, memory.device, 15)["read"]
    print(f"Memory is read at {bandwidth / 1e9:.1f} GB/s.")
    return bandwidth / (2 * sum(weight.numel() for weight in target.model.model.parameters()))


def measure(name: str, args: argparse.Namespace) -> None:
    target = PretrainedTarget(name, device="cpu")
    print_heading(target.hardware, name)
    engines = {"Draftsmith": target.engine()}
    if name == SMOLLM2_135M:
        speeds = read_record(args.drafter).tuning["tokens_per_second"]
        policy = max((policy for policy in speeds if not PolicySpec.parse(policy).adds_drafts), key=speeds.get)
        engines[f"Draftsmith with the drafter, `{policy}`"] = target.engine(
            load_drafter(args.drafter, target.model), policy
        )
    warm_ups = [target.encode(prompt) for prompt in calibration_prompts()[:WARM_UP_PROMPTS]]
    questions = short_questions(target, [args.questions], args.rows, args.seed)
    with (
        peers.released(name, args.peers) as released,
        peers.openvino(name, args.peers, torch.get_num_threads()) as openvino,
    ):
        released.ask(prompt=warm_ups[0], max_new_tokens=1)  # It must have loaded before anything is timed.
        print("OpenVINO is fastest with", openvino.ask(prompts=warm_ups, max_new_tokens=WARM_UP_TOKENS))
        workers = {"Released": released.ask, "OpenVINO GenAI": openvino.ask}
        workers |= {label: partial(timed, partial(decode, engine)) for label, engine in engines.items()}
        in_turns(workers, [{"prompt": prompt, "max_new_tokens": WARM_UP_TOKENS} for prompt in warm_ups])
        decoding = in_turns(workers, [{"prompt": one.prompt, "max_new_tokens": MAX_NEW_TOKENS} for one in questions])
        limit = roofline(target)
        writers = {"Released": released.ask, "Draftsmith": partial(timed, partial(write_corpus, target))}
        writing = in_turns(writers, [{"file": args.corpus_prompts, "corpus": CORPUS}] * args.corpora)

    rows = [["The roofline", f"{limit:.1f}", "", "", ""]]
    for label, timings in decoding.items():
        ratios = (speed_figures(timings, decoding[other]) for other in ("Released", "OpenVINO GenAI"))
        cells = [with_interval(ratio, "speedup") for ratio in ratios]
        rows.append([label, f"{speed(timings):.1f}", f"{speed(timings) / limit:.0%}", *cells])
    print_table(["Batch size 1", "Tokens a second", "Of the roofline", "Over the released", "Over OpenVINO"], rows)
    rows = [
        [label, f"{speed(ours):.0f}", f"{speed(ours) / speed(writing['Released']):.2f}"]
        for label, ours in writing.items()
    ]
    print_table(["The corpus", "Response tokens a second", "Over the released"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", required=True)
    parser.add_argument("--corpus-prompts", required=True)
    parser.add_argument("--drafter", default="runs/quickstart/drafter")
    parser.add_argument("--targets", nargs="+", default=[SMOLLM2_135M, SMOLLM2_360M])
    parser.add_argument("--peers", type=Path, default=Path("runs/peers"))
    parser.add_argument("--rows", type=int, default=12, help="the questions to time")
    parser.add_argument("--corpora", type=int, default=2, help="how often each engine writes the corpus")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for name in args.targets:
        measure(name, args)


if __name__ == "__main__":
    main()
