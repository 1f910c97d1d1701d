"""Continuing prompts: samplers, stops, and saved states."""
