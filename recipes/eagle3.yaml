# EAGLE-3 (arXiv 2503.01840): one decoder layer reads the hidden states of three of the target's layers. In training
# it is unrolled for several steps on its own outputs.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: One decoder layer over the target's hidden states.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: eagle3
  depth: 3               # unrolled steps in training; it can draft deeper. The paper has 7
  vocab_size: 8192       # the draft vocabulary: the corpus's commonest tokens, scored by the target's LM head
  rope_theta: 1e9        # half of each head then hardly turns, so it can copy from any distance
  sliding_window: 512    # raise it if your examples are longer. Beyond their length, attention only distracts
  key_value_heads: 16    # at most. More of them let it copy from the context, and cost little in one layer
  mlp_width: 768         # by default the target's, which a large corpus can use

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  vocab_size: 4096       # the loss covers only this many common tokens, and those of each step
  unroll_after: 0.8      # for this fraction of the steps, train only the first draft token, at a third of the cost
  epochs: 3
  batch_rows: 2
  learning_rate: 7e-4
  schedule: linear
  warmup: 0.02

eval:
  policy: tree:5,depth=3,context=128,suffix=5
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
