# DFlash (arXiv 2602.06036): a few layers that read the target's features, and draft a whole block in one pass.
#
# Budget: 512 prompts, about 50,000 reply tokens. That is sized for a laptop; acceptance keeps rising with
# corpus.rows, so on a GPU raise it to tens of thousands.
description: A block of drafts in one pass.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: dflash
  depth: 4               # drafts in a block
  layers: 1              # the paper has 5, for a target of 8B
  anchors: 48            # blocks trained in each row, drawn anew at each step
  vocab_size: 8192

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # while the target's states fit in this, training does not run the target

train:
  objective: forward_kl  # the paper has hard_labels
  depth_decay: 0.7
  epochs: 4
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: tree:4
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
