# EAGLE-3 (arXiv 2503.01840): one decoder layer over features from three of the target's layers, trained on its own
# outputs several steps ahead.
#
# Budget: 512 prompts, about 50,000 reply tokens. That is sized for a laptop; acceptance keeps rising with
# corpus.rows, so on a GPU raise it to tens of thousands.
description: One decoder layer over fused features of the target.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: eagle3
  depth: 3               # unrolled steps in training; it can draft deeper. The paper has 7
  vocab_size: 8192       # the corpus's commonest tokens, with the target's own head for them
  key_value_heads: 16    # at most. More of them let it copy from the context, and cost little in one layer
  mlp_width: 768         # by default the target's, which a large corpus can use

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # while the target's states fit in this, training does not run the target

train:
  unroll_after: 0.7      # until this share of the steps, only the first draft is trained, at a third of the cost
  epochs: 3
  batch_rows: 4
  learning_rate: 1.2e-3

eval:
  policy: tree:5,depth=3
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
