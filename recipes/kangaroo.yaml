# Kangaroo (arXiv 2404.18911): the drafter is the target's first layers, an attention adapter and the target's LM head.
# Verification reuses the output of those layers, and runs only the rest.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: The target's first layers with an attention adapter.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: kangaroo
  # exit_layer: 2        # how many of the target's layers it runs; by default a fourteenth
  vocab_size: 8192       # the draft vocabulary: the corpus's commonest tokens

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  epochs: 6
  batch_rows: 4
  learning_rate: 3e-3

eval:
  policy: chain:6,confidence=0.6  # the paper's
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
