"""Runs a model from any weight source."""
