# Medusa-2 (arXiv 2401.10774): Medusa's heads, and then the target itself, fine-tuned with LoRA to suit them.
#
# THIS CHANGES THE TARGET. Responses are the fine-tuned model's, which self-distillation keeps near the original.
# The report gives the divergence.
#
# The sizes here suit a laptop: 512 prompts, and about 50,000 response tokens. docs/budgets.md says when they apply.
description: Medusa, then LoRA on the target. It CHANGES THE TARGET.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: medusa
  depth: 3
  vocab_size: 8192
  lora: {rank: 32, alpha: 16}

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own; --corpus reuses another run's
  rows: 512
  max_new_tokens: 128
  temperature: 0.6
  keep_states_gb: 4      # cache the target's hidden states on disk, so that training need not run the target

train:
  epochs: 2
  batch_rows: 4
  learning_rate: 1e-3    # the adapter learns at a quarter of this

stages:
  heads: {}
  joint:
    start_from: heads
    part: drafter_and_target
    self_distillation: 5 # the weight of the KL from the original target, beside the first head's loss
    epochs: 0.25         # a step costs about five of the first stage's

eval:
  policy: searched:5     # search held-out prompts for the best tree of 5 draft tokens; on a GPU, try searched:63
  rows: 24
  max_new_tokens: 64
  timed_rows: 6
