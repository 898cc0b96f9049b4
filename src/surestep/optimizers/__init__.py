"""The optimizer classes, their options and their checkpoints."""
