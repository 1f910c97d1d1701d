"""Errors, files, the cache and progress: nothing about models."""
