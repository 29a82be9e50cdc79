# DSpark (DeepSeek's DeepSpec): DFlash with shifted labels, a Markov head that conditions each draft token on the
# one before, and a confidence head that ends the draft early.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: DFlash with a Markov head and a confidence head.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: dspark
  depth: 3               # draft tokens in a block
  layers: 1              # the paper has 5, for a target of 8B
  anchors: 128           # blocks trained in each example, at positions sampled anew at each step
  vocab_size: 8192
  key_value_heads: 16    # at most
  mlp_width: 768         # by default the target's, which a large corpus can use
  wired: true            # start with heads that attend to the last hidden states, to the anchor and to its repeats
  rope_theta: 1e9
  sliding_window: 512    # raise it if your examples are longer. Beyond their length, attention only distracts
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
  dpace: true            # weigh each position by its share of the block's expected length
  depth_decay: 1
  vocab_size: 4096       # the loss covers only this many common tokens, and those of each step
  epochs: 4
  batch_rows: 2
  learning_rate: 5e-4
  markov_lr_scale: 15    # each token's weights get a gradient in few steps

eval:
  policy: chain:3,risk=0.7
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
