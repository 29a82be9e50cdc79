# A real speedup in about ten minutes on two CPU cores: a small EAGLE-3, with no prompt file.
#
# The run times the machine, and sizes its work to fit the budget. It then keeps the candidate policy that is fastest
# on held-out prompts. docs/benchmarks.md measures what each choice gains.
description: A real speedup for a small model, in about ten minutes on two CPU cores.
budget: 10m              # It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: eagle3
  depth: 3
  vocab_size: 4096
  key_value_heads: 16
  mlp_width: 768
  rope_theta: 1e9
  sliding_window: 512

corpus:
  minutes: 5
  rows: 4096             # at most
  max_new_tokens: 128
  temperature: 0.6
  batch_size: 96
  keep_states_gb: 4

train:
  minutes: 1.5
  epochs: 5              # at most
  vocab_size: 4096
  unroll_after: 0.8
  batch_rows: 2
  learning_rate: 7e-4
  schedule: linear
  warmup: 0.02
  heldout_rows: 10
  eval_steps: 1000
  save_steps: 400

eval:
  candidates:
    - tree:5,depth=1,suffix=3
    - tree:3,depth=1,suffix=2
    - tree:5,depth=2,suffix=3
    - tree:7,depth=3,context=64,suffix=5
    - tree:16,context=64,suffix=8
  rivals:
    best without lookup:
      - chain:1
      - tree:3,depth=1
      - tree:5,depth=2
      - tree:5,depth=3
  tuning_rows: 14
  max_new_tokens: 80
  timed_rows: 6
