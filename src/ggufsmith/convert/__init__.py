"""A checkpoint seen as a lazy weight source in GGUF layout."""
