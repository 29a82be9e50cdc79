# FastDraft (arXiv 2411.11055): a small standalone draft for a target that has no small sibling. It is made from
# nothing, pre-trained on plain text, and then tuned on the target's answers.
#
# Budget: 200,000 tokens of text and 512 prompts. That shows the method on a laptop; the paper reads billions.
description: A small standalone draft made from nothing.
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: fastdraft
  width: 128             # the paper's drafts have 50M and 150M parameters; this has 7M
  layers: 2

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # while the target's states fit in this, training does not run the target

train:
  batch_rows: 4
  learning_rate: 3e-3

stages:
  pretrain:
    text: hf:HuggingFaceFW/fineweb-edu:sample-10BT:train  # streamed; or a local file, folder or glob
    text_tokens: 200000
    text_row_tokens: 128
    objective: hard_labels
  tune:
    start_from: pretrain
    epochs: 2

eval:
  policy: tree:4
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
