"""The neural generators, the recognizers, and their training."""
