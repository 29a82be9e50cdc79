# DFlash2 (z-lab/dflash): DFlash with a convolution within each block, and a selector that rescores each draft
# token's candidates by the token before. `draftsmith recipes dflash` shows the other keys.
extends: dflash
description: DFlash with convolutions and a selector among candidates.
budget: auto             # ten minutes on a CPU, and an hour on a GPU. It replaces most of the sizes below

drafter:
  family: dflash2
  selector_rank: 64

train:
  markov_lr_scale: 15    # for the selector's codebooks, where each token's weights get a gradient in few steps
