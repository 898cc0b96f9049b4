"""The public classes, one in each file."""
