"""The passes of Muon, whose iteration needs whole matrices."""
