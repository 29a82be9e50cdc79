# DFlash (arXiv 2602.06036): a few layers read the target's hidden states, and draft a whole block in one pass.
#
# The corpus has 512 prompts and about 50,000 response tokens, which suits a laptop. More draft tokens are accepted
# as it grows, so on a GPU raise corpus.rows to tens of thousands.
description: A whole block of draft tokens in one forward pass.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: dflash
  depth: 4               # draft tokens in a block
  layers: 1              # the paper has 5, for a target of 8B
  anchors: 48            # blocks trained in each example, at positions sampled anew at each step
  vocab_size: 8192

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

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
