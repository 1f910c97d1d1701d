"""The op suite: each operation, type and shape against float64. The tests run all of it on every
backend, and `doctor` a brief part on the user's hardware."""
