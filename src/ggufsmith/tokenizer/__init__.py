"""From Hugging Face files to GGUF metadata, and from there to a working tokenizer."""
