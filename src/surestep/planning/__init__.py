"""From parameters to kernel launches: local shards, checks, batches and staging."""
