"""The style estimator, which the word models of version 0.2.0 use to measure a style reference."""
