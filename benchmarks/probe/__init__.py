"""Instrumentation that `benchmarks.trainers` loads into the Python process of a trainer."""
