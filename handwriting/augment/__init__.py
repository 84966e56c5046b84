"""Augmentation that simulates paper and scanning, and never crops or occludes the text."""
