"""Parameter groups: their options, their hyperparameters, and values from configs."""
