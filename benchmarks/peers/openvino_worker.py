"""Decodes greedily with OpenVINO GenAI, with or without a drafter. Its first job is to find its fastest settings."""

import itertools
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai

FOLDER, THREADS, *DRAFTING = sys.argv[1:]  # the last are a drafter's folder and its number of draft tokens
HAS_BFLOAT16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
BACKENDS = ("PA",) if DRAFTING else ("PA", "SDPA")
SETTINGS = [
    {"ATTENTION_BACKEND": backend, "INFERENCE_PRECISION_HINT": dtype, "KV_CACHE_PRECISION": kv_dtype}
    for backend, dtype in itertools.product(BACKENDS, ("f32", "bf16") if HAS_BFLOAT16 else ("f32",))
    for kv_dtype in ("u8", "f16", dtype)
]


def load(settings: dict[str, str]) -> openvino_genai.LLMPipeline:
    properties = settings | {"INFERENCE_NUM_THREADS": int(THREADS)}
    if DRAFTING:
        del properties["ATTENTION_BACKEND"]
        drafter = openvino_genai.draft_model(DRAFTING[0], "CPU", **properties)
        properties |= {"draft_model": drafter, "scheduler_config": openvino_genai.SchedulerConfig()}
    return openvino_genai.LLMPipeline(FOLDER, "CPU", **properties)


def decode(pipeline: openvino_genai.LLMPipeline, prompt: list[int], max_new_tokens: int) -> dict[str, object]:
    options = {"max_new_tokens": max_new_tokens, "do_sample": False}
    options |= {"num_assistant_tokens": int(DRAFTING[1])} if DRAFTING else {}
    began = time.perf_counter()
    result = pipeline.generate(openvino.Tensor(np.array([prompt])), **options)
    seconds = time.perf_counter() - began
    token_ids = result.tokens[0]
    passes = result.extended_perf_metrics.main_model_metrics.raw_metrics.m_durations if DRAFTING else token_ids
    return {"seconds": seconds, "tokens": len(token_ids), "token_ids": token_ids, "rounds": len(passes) - 1}


def fastest(
    prompts: list[list[int]], max_new_tokens: int, float32_only: bool = False
) -> tuple[dict[str, str], openvino_genai.LLMPipeline]:
    candidates = [one for one in SETTINGS if not float32_only or one["KV_CACHE_PRECISION"] == "f32"]
    pipelines = list(map(load, candidates))
    _, *timed = [[decode(pipeline, prompt, max_new_tokens) for pipeline in pipelines] for prompt in prompts]
    speeds = [
        sum(one["tokens"] for one in runs) / sum(one["seconds"] for one in runs) for runs in zip(*timed, strict=True)
    ]
    best = speeds.index(max(speeds))
    return candidates[best], pipelines[best]


settings, chosen = fastest(**json.loads(sys.stdin.readline()))
print(json.dumps({"version": openvino_genai.__version__, **settings}), flush=True)
for line in sys.stdin:
    print(json.dumps(decode(chosen, **json.loads(line))), flush=True)
