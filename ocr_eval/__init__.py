"""Measure how much synthetic lines improve a recognizer on real handwriting, and score their image quality."""
