"""The CPU backend: explicit vector code, compiled by LLVM through llvmlite on first use."""
