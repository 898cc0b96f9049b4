"""Stepping during the backward pass."""
