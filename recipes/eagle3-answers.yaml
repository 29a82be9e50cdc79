# Reading an answer costs the target far less than writing one. So this trains first on the answers that the prompt
# file already has, with the target's distribution as the label, and then on a few responses of the target's own.
#
# It needs --prompts with answers. `draftsmith recipes eagle3` shows the other keys.
extends: eagle3
description: EAGLE-3 from your file's own answers, finished on a few of the target's.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below

corpus:
  rows: 1024
  given_answers: 0.75

stages:
  given:
    responses: given
    epochs: 1
    unroll_after: 0.99
  generated:
    start_from: given
    responses: generated
    unroll_after: 0.6
