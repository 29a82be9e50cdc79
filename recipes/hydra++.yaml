# Hydra++ (arXiv 2402.05109): Hydra with deeper heads, the target's distribution as the label, and a decoder
# layer over the target's hidden states that all heads share.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: Hydra with deeper heads and prefix attention.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: hydra
  depth: 3
  layers: 4              # blocks in each head
  prefix_attention: true
  vocab_size: 8192

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  objective: forward_kl  # the paper's teacher loss
  depth_decay: 1
  epochs: 2
  batch_rows: 4
  learning_rate: 1e-3

eval:
  policy: searched:5     # search held-out prompts for the best tree of 5 draft tokens; on a GPU, try searched:63
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
