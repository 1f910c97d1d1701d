"""Model families, as values made of typed parts."""
