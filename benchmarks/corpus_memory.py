"""Peak memory as a corpus grows: a tiny random model answers synthetic prompts, and a draft trains on them.

    python benchmarks/corpus_memory.py

Each size runs `draftsmith train` in a process of its own: reading, deduplication, generation, 20 steps, export.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common.figures import print_heading
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from draftsmith.config.recipe import RuntimeSettings
from draftsmith.models.hardware import choose_hardware

SETTINGS = [
    "budget=null",
    "corpus.max_new_tokens=2",
    "corpus.batch_size=1024",
    "corpus.shard_rows=4096",
    "train.max_steps=20",
]


def save_tiny_model(folder: Path) -> None:
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(["</s>", *"0123456789"])}, "</s>"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1)
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=11, eos_token_id=0, **sizes)).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args = parser.parse_args()
    print_heading(
        choose_hardware(RuntimeSettings(device="cpu", dtype="float32", threads=1)), "A one-layer random model"
    )
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        save_tiny_model(model)
        for rows in args.rows:
            prompts = Path(name) / f"{rows}.jsonl"
            out = Path(name) / str(rows)
            with prompts.open("w") as file:
                file.writelines(f'{{"prompt": "{row:012d}"}}\n' for row in range(rows))
            command = [sys.executable, "-m", "draftsmith", "train", "--recipe=distillspec", f"--out={out}"]
            command += [f"--target={model}", f"--draft={model}", f"--prompts={prompts}", f"--set=corpus.rows={rows}"]
            command += ["--device=cpu", "--dtype=float32", "--threads=1", *(f"--set={key}" for key in SETTINGS)]
            _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
            assert status == 0 and json.loads((out / "corpus/manifest.json").read_text())["counts"]["rows"] == rows
            peaks.append(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
            print(f"{rows:>9,} rows: peak {peaks[-1]:.0f} MiB, {usage.ru_utime + usage.ru_stime:.0f} CPU seconds")
    print(f"Growth: {peaks[-1] / peaks[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
