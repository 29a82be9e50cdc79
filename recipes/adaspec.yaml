# AdaSPEC (arXiv 2510.19779): a small model cannot match the target everywhere, so it trains on the tokens it can learn.
# A reference copy is distilled first. The draft model then starts again from its initial weights, and trains only
# on the tokens where its loss exceeds the reference's by the most.
#
# Each stage trains one epoch on 96 prompts, about 28,000 tokens in all, which suits a laptop.
# docs/budgets.md says when those sizes apply.
description: Distil a reference, then the draft on the tokens where it trails that reference most.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: standalone

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own
  rows: 96
  max_new_tokens: 96
  temperature: 1.0

train:                   # the keys that both stages share
  objective: forward_kl  # the paper's selection works poorly with reverse_kl and tvd
  epochs: 1
  batch_rows: 4
  learning_rate: 3e-5    # with batches this small, 1e-4 and above undo the draft model's pre-training
  warmup: 0.1
  heldout_rows: 8

stages:
  reference: {}
  draft:
    reference: reference
    keep: 0.4            # the fraction of each micro-batch's response tokens that is trained on

eval:
  policy: chain:4
  rows: 24
  max_new_tokens: 48
  timed_rows: 6

variants:
  swapped_draft: &swapped_draft  # if the draft has another tokenizer
    drafter: {vocab_size: 8192}
    corpus: {rows: 384, max_new_tokens: 128, temperature: 0.6, keep_states_gb: 4}
    train: {vocab_size: 4096, epochs: 2}
    eval: {policy: "chain:2,context=128", max_new_tokens: 64}
  pruned_draft:          # without a draft, the target's own layers make one, which has almost all to learn
    <<: *swapped_draft
    draft: null
    train: {epochs: 2, learning_rate: 1e-3}
  default_pair:          # if neither model is named: a draft with a twelfth of the target's parameters
    <<: *swapped_draft
    draft: EleutherAI/pythia-31m
    runtime: {dtype: float32}  # in bfloat16, this model changes a quarter of its own predictions
