# Hydra (arXiv 2402.05109): Medusa's heads, each of which also reads the draft tokens before its own.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: Medusa-like heads that also read the earlier draft tokens.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: hydra
  depth: 3               # heads
  vocab_size: 8192       # the corpus's commonest tokens

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  objective: forward_kl  # the paper's first form has hard_labels
  epochs: 2
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: searched:5     # search held-out prompts for the best tree of 5 draft tokens; on a GPU, try searched:63
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
