"""Infrastructure that all packages share: command line, config, storage, cache, locking, RNG and templates."""
