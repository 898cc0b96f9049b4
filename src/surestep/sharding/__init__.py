"""DTensors and other wrappers: local parts, where they lie, and moving them between ranks."""
