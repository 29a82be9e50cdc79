"""Trains EAGLE-3 for the real SmolVLM on pictures that this script draws, and measures it on other such pictures.

    python benchmarks/image_prompts.py --out runs/images

It then checks that the greedy responses are those of transformers' own processor and `generate`.
"""

import argparse
import json
import logging
import random
from pathlib import Path

import torch
from common.figures import print_table, with_interval
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import draftsmith

TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_NEW_TOKENS = 64
ONE_TILE = {"do_image_splitting": False}  # By default each image becomes 17 tiles, which takes a CPU about a minute.
COLOURS = ["red", "green", "blue", "yellow", "orange", "purple", "black", "pink"]
QUESTIONS = [
    "Describe this image in detail.",
    "Describe the shapes in this picture and where they are.",
    "Write a detailed description of this drawing.",
    "What do you see? Explain in a few sentences.",
]


def draw(rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (384, 384), rng.choice(["white", "lightgrey", "lightblue", "beige"]))
    pen = ImageDraw.Draw(image)
    for corner in rng.sample(range(4), rng.randint(1, 3)):
        centre = (96 + 192 * (corner % 2), 96 + 192 * (corner // 2))
        sides = rng.choice([3, 4, 6, 64])
        pen.regular_polygon((centre, rng.randint(40, 85)), sides, fill=rng.choice(COLOURS))
    return image


def write_prompts(path: Path, count: int, rng: random.Random) -> list[tuple[Image.Image, str]]:
    prompts = [(draw(rng), rng.choice(QUESTIONS)) for _ in range(count)]
    with path.open("w") as file:
        for index, (image, question) in enumerate(prompts):
            name = f"{path.stem}-{index}.png"
            image.save(path.with_name(name))
            parts = [{"type": "image_url", "image_url": {"url": name}}, {"type": "text", "text": question}]
            print(json.dumps({"messages": [{"role": "user", "content": parts}]}), file=file)
    return prompts


def stock_responses(prompts: list[tuple[Image.Image, str]]) -> list[list[int]]:
    model = AutoModelForImageTextToText.from_pretrained(TARGET, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(TARGET)
    responses = []
    for image, question in prompts:
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(images=[image], text=text, return_tensors="pt", **ONE_TILE)
        output = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        responses.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    return responses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--eval-rows", type=int, default=16)
    parser.add_argument("--compared-rows", type=int, default=6)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("draftsmith").setLevel(logging.INFO)
    data = args.out / "data"
    data.mkdir(parents=True, exist_ok=True)
    write_prompts(data / "train.jsonl", args.rows, random.Random(0))
    write_prompts(data / "eval.jsonl", args.eval_rows, random.Random(1))
    compared = write_prompts(data / "compared.jsonl", args.compared_rows, random.Random(2))

    runtime = {"device": "cpu", "dtype": "float32", "threads": args.threads}
    keys = {"template.mm_processor_kwargs": ONE_TILE, "corpus.max_new_tokens": MAX_NEW_TOKENS, "train.epochs": 6}
    keys |= {"eval.timed_rows": 0, "eval.batch_sizes": []}
    files = {"prompts": data / "train.jsonl", "eval_prompts": data / "eval.jsonl", "out": args.out / "run"}
    run = draftsmith.run("eagle3", target=TARGET, overrides=keys, **files, **runtime)
    report = json.loads((run / "report/report.json").read_text())
    rows = [["trained", with_interval(report["overall"], "accepted_length"), ""]]
    for name, rival in report["rivals"].items():
        rows.append(
            [
                name,
                with_interval(rival["overall"], "accepted_length"),
                with_interval(rival, "accepted_length_gain", "+"),
            ]
        )
    print_table(["Drafter", "Accepted length", "The trained drafter's gain"], rows)
    print("Against one forward pass of transformers: {identical} of {checked} identical.".format(**report["lossless"]))

    prompts = data / "compared.jsonl"
    ours = draftsmith.generate(drafter=run / "drafter", prompts=prompts, max_new_tokens=MAX_NEW_TOKENS, **runtime)
    equal = [one.token_ids == stock for one, stock in zip(ours, stock_responses(compared), strict=True)]
    print(f"Against transformers' generate: {sum(equal)} of {len(equal)} identical. The first is: {ours[0].text}")
    raise SystemExit(not all(equal))


if __name__ == "__main__":
    main()
