# FastDraft's budget: a draft of about 150M parameters, 5B tokens of web text, then the target's responses. The paper's
# 7.5B further tokens, mostly code, are left out, and it gives no batch size or rate that we could confirm.
extends: fastdraft
name: large-fastdraft
description: FastDraft for an 8B target, at the paper's budget.
target: Qwen/Qwen3-8B
template: {options: {enable_thinking: false}}

drafter: {width: 768, layers: 6}
corpus: {rows: 200_000, max_new_tokens: 1024, max_prompt_tokens: 1024, keep_states_gb: 0}
train:
  batch_rows: 256
  learning_rate: 1e-3
  save_steps: 500
  eval_steps: 500
  log_steps: 25
stages:
  pretrain: {text_tokens: 5_000_000_000, text_row_tokens: 2048}
eval: {policy: "chain:4", rows: null, max_new_tokens: 1024, timed_rows: 36}
