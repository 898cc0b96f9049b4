"""Saving and loading, other libraries' checkpoints, and migrations of earlier releases'."""
