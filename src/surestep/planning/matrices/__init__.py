"""Muon's step: which rank orthogonalises which matrix, how it gets there, and the iteration."""
