# DistillSpec (arXiv 2310.08461): distil a small model of the target's family on the target's own responses.
#
# It trains one epoch on 96 prompts, about 14,000 tokens, which suits a laptop.
# docs/budgets.md says when those sizes apply.
description: Distil a small sibling of the target on the target's own answers.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

drafter:
  family: standalone
  # lora: {rank: 16}     # train adapters instead of every weight; they are merged on export

corpus:
  # prompts: [my.jsonl]  # without any, the target writes its own
  rows: 96
  max_new_tokens: 96
  temperature: 1.0
  given_answers: 0.0     # the fraction of examples that keep the file's own responses; at 1 none is generated

train:
  objective: forward_kl  # or reverse_kl, jsd, tvd; the paper finds no winner across tasks
  on_policy: 0.0         # the fraction of examples whose response the draft model generates itself
  epochs: 1
  batch_rows: 4
  learning_rate: 3e-5    # with batches this small, 1e-4 and above undo the draft model's pre-training
  warmup: 0.1
  heldout_rows: 8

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
