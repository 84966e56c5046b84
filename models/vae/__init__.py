"""Autoencoders between ink masks and the latents of both generators."""
