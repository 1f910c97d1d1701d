"""Block types, tensor roles, plans, and the GGUF and imatrix files."""
