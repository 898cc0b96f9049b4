"""Tools for torch.compile. They know nothing of the optimizers."""
