"""Text sampling from templates, word lists and corpora."""
