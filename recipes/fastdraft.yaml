# FastDraft (arXiv 2411.11055): a draft model for a target that has no small sibling. It is pre-trained from scratch
# on plain text, and then fine-tuned on the target's responses.
#
# It trains on 200,000 tokens of text and 512 prompts, which shows the method on a laptop. The paper uses billions.
description: A small draft model, trained from scratch.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: fastdraft
  width: 128             # the hidden size. The paper's models have 50M and 150M parameters; this has 7M
  layers: 2

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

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
