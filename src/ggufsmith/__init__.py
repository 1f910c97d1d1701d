"""Turns a Hugging Face model into a quantized GGUF file, and measures what was lost.

The names in `__all__` are the public API. All else may change between releases.
"""

from ggufsmith.base.errors import GgufsmithError, InputError, OptionError, OutputError, UnsupportedError
from ggufsmith.base.progress import show_progress
from ggufsmith.kernels.checks import Check
from ggufsmith.measure.continuation import Continuation
from ggufsmith.measure.score import Score, Similarity
from ggufsmith.pipeline.convert import convert_model
from ggufsmith.pipeline.doctor import Backend, Diagnosis, check_backends
from ggufsmith.pipeline.embed import Embeddings, embed_texts
from ggufsmith.pipeline.generate import Generation, generate_text
from ggufsmith.pipeline.imatrix import ImatrixFile, compute_imatrix
from ggufsmith.pipeline.inspect import Inspection, StoredTensor, inspect_model
from ggufsmith.pipeline.passkey import PasskeyTrial, Retrieval, measure_passkey
from ggufsmith.pipeline.perplexity import measure_perplexity
from ggufsmith.pipeline.quantize import quantize_model
from ggufsmith.pipeline.tokenize import tokenize_file
from ggufsmith.pipeline.writing import ModelFile, PlannedTensor

__all__ = [
    "Backend",
    "Check",
    "Continuation",
    "Diagnosis",
    "Embeddings",
    "Generation",
    "GgufsmithError",
    "ImatrixFile",
    "InputError",
    "Inspection",
    "ModelFile",
    "OptionError",
    "OutputError",
    "PasskeyTrial",
    "PlannedTensor",
    "Retrieval",
    "Score",
    "Similarity",
    "StoredTensor",
    "UnsupportedError",
    "check_backends",
    "compute_imatrix",
    "convert_model",
    "embed_texts",
    "generate_text",
    "inspect_model",
    "measure_passkey",
    "measure_perplexity",
    "quantize_model",
    "show_progress",
    "tokenize_file",
]
