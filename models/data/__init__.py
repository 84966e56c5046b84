"""Training data: lines that are normalized once and cached, and the examples that are sampled from them."""
