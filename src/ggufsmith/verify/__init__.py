"""The checks of `verify`, some of which also guard an edit."""
