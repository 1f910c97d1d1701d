"""Turns a Hugging Face model into a quantized GGUF file, and measures what was lost.

The names in __init__.pyi are the public API. Each is imported at its first use, since all of them would slow
`inspect`. All else may change between releases.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
