"""The update rules. Each is written once, and every backend uses that one definition."""
