"""Training: the objectives, the loss, the tasks, the datasets, the loop and its checkpoints."""
