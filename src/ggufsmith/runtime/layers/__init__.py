"""The layers that models are built from, each written once over the backend's operations."""
