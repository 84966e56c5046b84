"""CONSTANT (arXiv 2603.07543): latent diffusion of words from one style reference."""
