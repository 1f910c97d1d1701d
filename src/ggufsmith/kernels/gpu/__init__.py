"""The operations on CUDA and Metal. Both compile the same kernel bodies, each after its own prelude."""
