# Hydra (arXiv 2402.05109): a head for each depth, which also reads the tokens on its path.
#
# Budget: 512 prompts, about 50,000 reply tokens. That is sized for a laptop; acceptance keeps rising with
# corpus.rows, so on a GPU raise it to tens of thousands.
description: Heads that read the tokens on their path.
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
  keep_states_gb: 4      # while the target's states fit in this, training does not run the target

train:
  objective: forward_kl  # the paper's first form has hard_labels
  epochs: 2
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: searched:5     # the best fixed tree, found on held-out prompts and stored; on a GPU, try searched:63
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
