"""The passes of a rule with sums, or with slots that are smaller than the weight."""
