# SpecDec++ (arXiv 2405.19715): a head on a frozen drafter predicts whether each draft token will be accepted, and
# drafting stops once a rejection is likely.
#
# --draft may also be a trained standalone, Hydra, Kangaroo or EAGLE-3 drafter, with --target its own.
#
# The corpus has 96 prompts and about 8,000 response tokens, which suits a laptop.
description: An acceptance head that tells a frozen drafter when to stop.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below
target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

corpus:
  rows: 96
  max_new_tokens: 96
  temperature: 0.0
  keep_states_gb: 4

train:
  part: acceptance_head
  forecast: greedy       # or sampled, for decoding at temperature 1
  true_tokens: 0.15      # the fraction of response tokens kept as they are; the drafter's own replace the rest
  rejection_weight: 6
  epochs: 2
  batch_rows: 2
  learning_rate: 3e-4
  heldout_rows: 8

eval:                    # in each list, the fastest on held-out prompts is chosen
  candidates: ["chain:10,risk=0.15", "chain:10,risk=0.3", "chain:10,risk=0.5"]
  rivals:
    fixed length: [chain:1, chain:2, chain:3, chain:5]
    confidence: ["chain:10,confidence=0.3", "chain:10,confidence=0.5", "chain:10,confidence=0.7"]
  tuning_rows: 6
  rows: 24
  max_new_tokens: 48
  timed_rows: 6
