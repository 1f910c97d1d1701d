"""One model, end to end. The public functions live here."""
