# DistillSpec at its smallest: every stage on real models, in about ten minutes on two CPU cores.
#
# Budget: 64 prompts and one pass over them, about 8,000 tokens. That shows the pipeline; it is too little
# to move acceptance far, and a 135M draft costs too much beside a 360M target to make it faster.
description: Every stage on real models, in about ten minutes on two CPU cores.
target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

corpus:
  rows: 64
  max_new_tokens: 80
  temperature: 0.0

train:
  batch_rows: 4
  learning_rate: 3e-5
  warmup: 0.1
  heldout_rows: 6

eval:
  policy: chain:3
  rows: 18
  max_new_tokens: 48
  timed_rows: 6
