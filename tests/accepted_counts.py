"""How many drafts another engine accepts from an export, beside our own loop on the drafter itself.

    python tests/accepted_counts.py runs/fastdraft/drafter gguf transformers

Decoding is greedy, with a chain of one length. `gguf` needs llama-server on PATH. The engine tests use this too.
"""

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import tiny
import torch
from transformers import AutoModel, AutoModelForCausalLM

import draftsmith
from draftsmith.config.recipe import EvalSettings, TemplateSettings
from draftsmith.engine.engine import Request
from draftsmith.engine.multi_turn import first_prompt_messages
from draftsmith.eval.prompt_sets import evaluation_prompts
from draftsmith.export.engines import EngineSupport
from draftsmith.export.loading import load_drafter, read_record
from draftsmith.models.chat_tokenizer import ChatTokenizer
from draftsmith.models.language_model import LanguageModel
from draftsmith.models.model_spec import ModelSpec


class Counts(NamedTuple):
    replies: list[list[int]]
    plain: list[list[int]] | None  # the same engine's, without a drafter
    accepted: int


class Trial:
    def __init__(self, drafter, conversations, limit):
        self.name, self.limit, record = str(drafter), limit, read_record(str(drafter))
        self.checkpoint = ModelSpec(record.target, tiny.hardware())
        self.target, self.servable = (
            LanguageModel.load(self.checkpoint),
            EngineSupport.of(self.name, record, self.checkpoint),
        )
        chat, self.stops = ChatTokenizer(self.checkpoint, TemplateSettings()), sorted(self.checkpoint.stop_ids)
        self.prompts = [
            chat.encode(conversation, first_prompt_messages(conversation)) for conversation in conversations
        ]

    def draftsmith(self, folder):
        drafter, policy = load_drafter(self.name, self.target), f"chain:{self.servable.drafts}"
        engine = tiny.engine(self.target, drafter, policy, batch_size=len(self.prompts), stop_ids=self.stops)
        replies = engine.generate([Request(prompt, self.limit) for prompt in self.prompts])
        accepted = sum(counts.accepted for reply in replies for counts in reply.rounds)
        return Counts([reply.token_ids for reply in replies], None, accepted)

    def transformers(self, folder):
        draftsmith.export_drafter(self.name, format="transformers", out=folder, threads=1)
        model, is_dflash = self.target.model, self.servable.kind == "dflash"
        assistant = (AutoModel if is_dflash else AutoModelForCausalLM).from_pretrained(folder, dtype=model.dtype)
        if not is_dflash:
            assistant.generation_config.assistant_confidence_threshold = 0  # or it would cut chains short
        options = {"do_sample": False, "max_new_tokens": self.limit, "eos_token_id": self.stops}

        def generate(**more):
            outputs = [model.generate(torch.tensor([prompt]), **options, **more)[0] for prompt in self.prompts]
            return [output[len(prompt) :].tolist() for prompt, output in zip(self.prompts, outputs, strict=True)]

        passes = []
        with model.register_forward_hook(lambda *_: passes.append(1)):
            replies = generate(assistant_model=assistant, speculation_type="dflash" if is_dflash else None)
        # Each pass of the target gives one token of its own.
        return Counts(replies, generate(), sum(map(len, replies)) - len(passes))

    def gguf(self, folder):
        target = self.checkpoint.name
        draftsmith.export_drafter(target, format="gguf", out=folder / "target", target=target, threads=1)
        command = shlex.split(draftsmith.export_drafter(self.name, format="gguf", out=folder / "draft", threads=1))
        command[command.index("target.gguf")] = folder / "target/model.gguf"

        def complete(command):
            options = {"n_predict": self.limit, "temperature": 0, "return_tokens": True, "cache_prompt": False}
            with llama_cpp.serving(command) as address:
                return [llama_cpp.call(address, "/completion", prompt=prompt, **options) for prompt in self.prompts]

        answers, plain = complete([*command, "--spec-draft-p-min", 0]), complete(command[:3])
        accepted = sum(answer["timings"].get("draft_n_accepted", 0) for answer in answers)
        return Counts([answer["tokens"] for answer in answers], [answer["tokens"] for answer in plain], accepted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("formats", nargs="+", choices=["transformers", "gguf"])
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    trial = Trial(args.drafter, evaluation_prompts(EvalSettings(rows=args.rows), 0)[0], args.max_new_tokens)
    ours = trial.draftsmith(None)
    print(f"draftsmith, chain:{trial.servable.drafts}: {ours.accepted} of {sum(map(len, ours.replies))} tokens drafted")
    for format in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            replies, plain, accepted = getattr(trial, format)(Path(folder))
        same = [sum(map(list.__eq__, replies, others)) for others in (plain, ours.replies)]
        print(
            f"{format}: {accepted} of {sum(map(len, replies))} tokens drafted; "
            f"of {len(replies)} replies, {same[0]} equal its plain decoding and {same[1]} ours"
        )


if __name__ == "__main__":
    main()
