# Online speculative decoding (arXiv 2310.07177): decodes your prompts in order, and at intervals updates the drafter
# on the tokens where the target corrected it. The report plots accepted length as the prompts go by.
#
# It needs --prompts, and writes no corpus. --draft is a trained drafter of any family, or a small model.
description: Adapt a drafter to your traffic while decoding it.
target: HuggingFaceTB/SmolLM2-135M-Instruct
draft: runs/quickstart/drafter

corpus:                  # no corpus is written: these keys describe the prompts that are decoded
  rows: 256
  max_new_tokens: 128
  temperature: 0.0

train:
  online: true
  batch_rows: 4          # prompts between updates
  learning_rate: 5e-4    # for a small pretrained model, 3e-5
  schedule: constant
  warmup: 0.05

eval:
  policy: chain:2        # for decoding in training too
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
