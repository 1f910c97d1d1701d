"""The compiled core, and the operations that layers are written over."""
