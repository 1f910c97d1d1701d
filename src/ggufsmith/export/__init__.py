"""Writes a model: its metadata edits, its GGUF files, and a Modelfile for Ollama."""
