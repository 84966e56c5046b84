"""Fit a recipe to real lines. Only statistics are used: no image, word or name is copied."""
