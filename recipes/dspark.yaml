# DSpark (DeepSeek's DeepSpec): DFlash with shifted labels, a Markov head that conditions each draft token on the
# one before, and a confidence head that ends the draft early.
#
# The corpus has 512 prompts and about 50,000 response tokens, which suits a laptop. More draft tokens are accepted
# as it grows, so on a GPU raise corpus.rows to tens of thousands.
description: DFlash with a Markov head and a confidence head.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: dspark
  depth: 4               # draft tokens in a block
  layers: 1              # the paper has 5, for a target of 8B
  anchors: 48            # blocks trained in each example, at positions sampled anew at each step
  vocab_size: 8192
  markov_rank: 64

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  objective: forward_kl  # the paper has {hard_labels: 0.1, tvd: 1.8}, which learns slowly at first
  forecast: greedy       # or sampled, for decoding at temperature 1
  depth_decay: 0.7
  epochs: 4
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: chain:4,risk=0.7
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
