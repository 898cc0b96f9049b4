"""One step: find or build a plan, then run its passes. Start at `planner.py`."""
