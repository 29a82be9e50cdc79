# Medusa-1's budget: five heads, and two epochs of about 68,000 conversations, the size of ShareGPT.
extends: medusa
name: large-medusa
description: Medusa for an 8B target, at the paper's budget.
target: Qwen/Qwen3-8B
template: {options: {enable_thinking: false}}

# The paper's heads cover the whole vocabulary. With their optimizer, five such heads would fill an 80 GB GPU.
drafter: {depth: 5, vocab_size: 32_000}
corpus: {rows: 68_000, max_new_tokens: 1024, max_prompt_tokens: 1024, keep_states_gb: 0}
train:
  epochs: 2
  batch_rows: 32
  micro_batch_rows: 4
  learning_rate: 2e-3
  save_steps: 5000
  eval_steps: 5000
  log_steps: 250
eval: {policy: "searched:63", rows: null, max_new_tokens: 1024, timed_rows: 36}
