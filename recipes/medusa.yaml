# Medusa (arXiv 2401.10774): a residual head for each draft position reads the frozen target's last hidden state.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: A residual head for each draft position, on the frozen target.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: medusa
  depth: 3               # heads
  vocab_size: 8192       # the corpus's commonest tokens; a whole LM head would be a fifth of this target

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  objective: forward_kl  # or hard_labels, as in the paper
  depth_decay: 0.8       # each head's loss weight is this fraction of the one before
  epochs: 2
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: searched:5     # search held-out prompts for the best tree of 5 draft tokens; on a GPU, try searched:63
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
