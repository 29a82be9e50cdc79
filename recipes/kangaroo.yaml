# Kangaroo (arXiv 2404.18911): the target's own first layers, an attention adapter, and the target's head.
# Verification takes over the states of those layers, and runs only the rest.
#
# Budget: 512 prompts, about 50,000 reply tokens. That is sized for a laptop; acceptance keeps rising with
# corpus.rows, so on a GPU raise it to tens of thousands.
description: The target's first layers with an attention adapter.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: kangaroo
  # exit_layer: 2        # how many of the target's layers it runs; by default a fourteenth
  vocab_size: 8192       # only these rows of the target's head

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # while the target's states fit in this, training does not run the target

train:
  epochs: 6
  batch_rows: 4
  learning_rate: 3e-3

eval:
  policy: chain:6,confidence=0.6  # the paper's
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
