"""Perplexity, KL divergence and importance, and the texts that they are measured on."""
