"""The optimizers' base classes. Start at `optimizer.py`."""
