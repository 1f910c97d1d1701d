"""Which type each tensor takes, and the rounding to it."""
