"""How far a file is from its original: divergence, perplexity, embeddings and passkeys."""
