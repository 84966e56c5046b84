"""Image decoding, basic operations, line normalization and compositing."""
