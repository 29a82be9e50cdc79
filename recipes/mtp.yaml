# FastMTP (arXiv 2509.18362) tunes the multi-token prediction head that a target ships with. Engines apply that head
# several times in a row, so it is trained that way too. docs/mtp.md lists the targets.
#
# The paper has 389,400 responses, in batches of 64. More draft tokens are accepted as the corpus grows.
description: Tune the target's own MTP head, or train a new one.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: mtp
  depth: 3               # unrolled steps in training; it can draft deeper
  # train_experts: false # by default they are frozen only if they have over two billion parameters

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 10_000
  max_new_tokens: 512
  temperature: 0.6
  keep_states_gb: 0      # raise it to cache the target's hidden states on disk, if they all fit

train:
  depth_decay: 0.6
  epochs: 3
  batch_rows: 16
  micro_batch_rows: 2
  learning_rate: 5e-5
  save_steps: 500
  eval_steps: 500

eval:
  policy: chain:3

variants:
  new_head:              # for a target that has none. Only Draftsmith's own engine runs it, and these suit a laptop
    drafter: {vocab_size: 8192}
    corpus: {rows: 512, max_new_tokens: 128, keep_states_gb: 4}
    train: {vocab_size: 4096, batch_rows: 2, learning_rate: 1e-3, schedule: linear, warmup: 0.02}
    eval: {policy: "tree:5,depth=3,context=128", rows: 24, max_new_tokens: 64, timed_rows: 6}
