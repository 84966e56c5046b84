"""Emuru (arXiv 2503.17074): a T5 that continues a style reference, one latent column at a time."""
