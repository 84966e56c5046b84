"""The benchmarks that produce the figures in docs/. Run each with `python -m` on an idle machine."""
