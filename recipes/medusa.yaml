# Medusa (arXiv 2401.10774): a residual head for each depth, on the frozen target's last hidden state.
#
# Budget: 512 prompts, about 50,000 reply tokens. That is sized for a laptop; acceptance keeps rising with
# corpus.rows, so on a GPU raise it to tens of thousands.
description: A residual head for each depth, on the frozen target.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: medusa
  depth: 3               # heads
  vocab_size: 8192       # the corpus's commonest tokens: a whole head would cost a fifth of this target

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # while the target's states fit in this, training does not run the target

train:
  objective: forward_kl  # or hard_labels, as in the paper
  depth_decay: 0.8       # each head's loss weighs this much of the one before
  epochs: 2
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: searched:5     # the best fixed tree, found on held-out prompts and stored; on a GPU, try searched:63
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
