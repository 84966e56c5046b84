"""Straightforward implementations of the papers' procedures, which tests and benchmarks compare the fast ones with."""
