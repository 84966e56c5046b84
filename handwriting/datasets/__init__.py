"""Real datasets in all supported formats with their train/test split, and the shards of generated runs."""
