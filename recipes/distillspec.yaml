# DistillSpec (arXiv 2310.08461): distil a small model of the target's family on the target's own answers.
#
# Budget: 96 prompts and one pass over them, about 14,000 tokens. That is sized for a laptop; acceptance
# keeps rising with corpus.rows, so on a GPU raise it to tens of thousands, with train.batch_rows at 32.
description: Distil a small sibling of the target on the target's own answers.
target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: standalone
  # lora: {rank: 16}     # train adapters instead of every weight; they are merged on export

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own
  rows: 96
  max_new_tokens: 96
  temperature: 1.0
  given_answers: 0.0     # the share of rows that keep the file's own answers: 1 is a fixed set

train:
  objective: forward_kl  # or reverse_kl, jsd, tvd; the paper finds no winner across tasks
  on_policy: 0.0         # the share of rows whose reply the draft rewrites as it trains
  epochs: 1
  batch_rows: 4
  learning_rate: 3e-5    # with batches this small, 1e-4 and above undo what the draft knew
  warmup: 0.1
  heldout_rows: 8

eval:
  policy: chain:4
  rows: 24
  max_new_tokens: 48
  timed_rows: 6
