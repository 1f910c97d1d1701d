"""Checkpoints that are already quantized, decoded as they are read."""
