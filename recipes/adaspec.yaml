# AdaSPEC (arXiv 2510.19779): a small model cannot match the target everywhere, so spend it where it can.
# A reference copy is distilled first. The draft then starts again from its initial weights, and learns
# only the tokens on which it trails that reference most.
#
# Budget: 96 prompts and one pass over them in each stage, about 28,000 tokens. That is sized for a laptop;
# on a GPU raise corpus.rows to tens of thousands, with train.batch_rows at 32.
description: Distil a reference, then the draft on the tokens where it trails that reference most.
target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: standalone

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own
  rows: 96
  max_new_tokens: 96
  temperature: 1.0

train:                   # what the stages share
  objective: forward_kl  # the paper's selection works poorly with reverse_kl and tvd
  epochs: 1
  batch_rows: 4
  learning_rate: 3e-5    # with batches this small, 1e-4 and above undo what the draft knew
  warmup: 0.1
  heldout_rows: 8

stages:
  reference: {}
  draft:
    reference: reference
    keep: 0.4            # of each micro-batch's reply tokens

eval:
  policy: chain:4
  rows: 24
  max_new_tokens: 48
  timed_rows: 6
