"""The CPU backend: explicit vector code, compiled by Numba on first use."""
