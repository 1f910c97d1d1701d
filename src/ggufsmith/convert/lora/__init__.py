"""LoRA adapters: merged into their base as it is read, or made into a GGUF adapter."""
