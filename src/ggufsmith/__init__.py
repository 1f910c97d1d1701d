"""Turns a Hugging Face model into a quantized GGUF file, and measures what was lost.

The names in `__all__` are the public API. All else may change between releases.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggufsmith.base.errors import GgufsmithError, InputError, OptionError, OutputError, UnsupportedError
    from ggufsmith.base.progress import show_progress
    from ggufsmith.base.store import CacheEntry
    from ggufsmith.batch.results import Batch, BatchFile
    from ggufsmith.batch.run import run_batch
    from ggufsmith.data.coverage import Coverage
    from ggufsmith.kernels.checks import Check
    from ggufsmith.measure.score import Score, Similarity
    from ggufsmith.pipeline.cache import CacheContents, manage_cache
    from ggufsmith.pipeline.compare import ComparedModel, Comparison, compare_models
    from ggufsmith.pipeline.convert import convert_model
    from ggufsmith.pipeline.doctor import Backend, Diagnosis, check_backends
    from ggufsmith.pipeline.embed import Embeddings, embed_texts
    from ggufsmith.pipeline.files import edit_model, merge_model, split_model
    from ggufsmith.pipeline.generate import Generation, generate_text
    from ggufsmith.pipeline.imatrix import ImatrixFile, compute_imatrix
    from ggufsmith.pipeline.inspect import (
        ImatrixEntry,
        ImatrixSummary,
        Inspection,
        RoleSummary,
        StoredTensor,
        inspect_model,
    )
    from ggufsmith.pipeline.passkey import PasskeyTrial, Retrieval, measure_passkey
    from ggufsmith.pipeline.perplexity import measure_perplexity
    from ggufsmith.pipeline.quantize import quantize_model
    from ggufsmith.pipeline.tokenize import tokenize_file
    from ggufsmith.pipeline.verify import TensorDeviation, Verification, verify_model
    from ggufsmith.pipeline.verifying.soundness import Finding
    from ggufsmith.pipeline.writing import ModelFile, PlannedTensor
    from ggufsmith.runtime.generating.continuation import Continuation
else:

    def __getattr__(name):
        """Makes one of the imports above when its name is first used. All of them would slow `inspect`."""
        if name in __all__:
            for node in ast.walk(ast.parse(Path(__file__).read_bytes())):
                if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
                    return globals().setdefault(name, getattr(import_module(node.module), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "Backend",
    "Batch",
    "BatchFile",
    "CacheContents",
    "CacheEntry",
    "Check",
    "ComparedModel",
    "Comparison",
    "Continuation",
    "Coverage",
    "Diagnosis",
    "Embeddings",
    "Finding",
    "Generation",
    "GgufsmithError",
    "ImatrixEntry",
    "ImatrixFile",
    "ImatrixSummary",
    "InputError",
    "Inspection",
    "ModelFile",
    "OptionError",
    "OutputError",
    "PasskeyTrial",
    "PlannedTensor",
    "Retrieval",
    "RoleSummary",
    "Score",
    "Similarity",
    "StoredTensor",
    "TensorDeviation",
    "UnsupportedError",
    "Verification",
    "check_backends",
    "compare_models",
    "compute_imatrix",
    "convert_model",
    "edit_model",
    "embed_texts",
    "generate_text",
    "inspect_model",
    "manage_cache",
    "measure_passkey",
    "measure_perplexity",
    "merge_model",
    "quantize_model",
    "run_batch",
    "show_progress",
    "split_model",
    "tokenize_file",
    "verify_model",
]
