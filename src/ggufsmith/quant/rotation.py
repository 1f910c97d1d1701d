"""What `--rotate` may rotate, and what a file must state of it. arch/hadamard.py describes the format."""

import hashlib
import math
from dataclasses import replace
from functools import cache

import numpy as np

from ggufsmith.arch.family import NOVEMBER_2026
from ggufsmith.arch.hadamard import ARCHITECTURES, FIXED_KEYS, Hadamard, is_rotatable
from ggufsmith.arch.registry import is_encoder
from ggufsmith.base.errors import OptionError
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.metadata import Metadata, Plain
from ggufsmith.formats.mtp import mtp_tensors
from ggufsmith.formats.plan import Plan, Rotation
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import LazyTensor, WeightSource, constant_tensor
from ggufsmith.runtime.hessian_blocks import WIDEST_ROTATION

REQUIRED_BUILD = f"llama.cpp of {NOVEMBER_2026} or later"
NAME_SUFFIX = "-needs-llama.cpp-2026-11"

_NARROWEST_BLOCK = 64  # for which llama.cpp has a fast kernel
_EMBEDDING = Role.EMBEDDING.tensor()
_HEAD = Role.OUTPUT.tensor()


def _rotatable_names(source: WeightSource) -> list[str]:
    """The matrices that calibration reaches, and that llama.cpp rotates however the file is run.

    It refuses rotated MTP layers unless it is to draft with them. They also look tokens up for themselves.
    """
    drafting = mtp_tensors(source)
    names = [name for name in source.tensors if is_rotatable(name) and name not in drafting]
    if is_encoder(source):
        return [name for name in names if name != _HEAD]
    is_tied = _HEAD not in source.tensors and _EMBEDDING in source.tensors
    return [*names, _EMBEDDING] if is_tied and not drafting else names


def possible_rotation(source: WeightSource) -> Rotation:
    """Every matrix that may be rotated, in the widest blocks that divide them all."""
    architecture = source.metadata.architecture
    if architecture not in ARCHITECTURES:
        raise OptionError(
            f"llama.cpp cannot run rotated weights in the architecture {architecture}",
            f"Drop --rotate. It is for {', '.join(ARCHITECTURES)}.",
        )
    if HADAMARD + "version" in source.metadata:
        raise OptionError(f"{source.label} is rotated already", "Drop --rotate. Its rotation is kept.")
    widths = {name: source.tensors[name].columns for name in _rotatable_names(source)}
    widths = {name: width for name, width in widths.items() if width % _NARROWEST_BLOCK == 0}
    if not widths:
        raise OptionError(
            f"{source.label} has no matrix to rotate whose width is a multiple of {_NARROWEST_BLOCK}",
            "Drop --rotate.",
        )
    return Rotation(math.gcd(WIDEST_ROTATION, *widths.values()), frozenset(widths))


def rotating(plan: Plan, names: frozenset[str]) -> Plan:
    """The plan with only those of its matrices rotated. llama.cpp takes no rotated embedding by itself."""
    assert plan.rotation
    kept = plan.rotation.names & names
    return replace(plan, rotation=replace(plan.rotation, names=kept) if kept - {_EMBEDDING} else None)


@cache
def hadamard_for(block_size: int, width: int) -> Hadamard:
    """The rotation of inputs of that width. Its signs are random, and the same in every file."""
    random_bytes = hashlib.shake_128(f"signs {width}".encode()).digest(width)
    return Hadamard(block_size, tuple(1 if byte & 1 else -1 for byte in random_bytes))


def rotations_of(plan: Plan) -> dict[str, Hadamard]:
    """The rotation of each matrix that a plan rotates."""
    if plan.rotation is None:
        return {}
    block_size = plan.rotation.block_size
    return {name: hadamard_for(block_size, plan.tensors[name].columns) for name in plan.rotation.names}


def rotation_metadata(source: WeightSource, rotation: Rotation) -> Metadata:
    widths = sorted({source.tensors[name].columns for name in rotation.names})
    is_tied = _EMBEDDING in rotation.names
    keys: dict[str, Plain] = {
        "version": 2 if is_tied else 1,
        "block_size": rotation.block_size,
        **FIXED_KEYS,
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": [sign for width in widths for sign in hadamard_for(rotation.block_size, width).signs],
        "weight_names": sorted(rotation.names - {_EMBEDDING}),
    }
    if is_tied:
        keys["inverse_weight_names"] = [_EMBEDDING]
        keys["tied_output"] = True
    metadata = Metadata()
    for key, value in keys.items():
        metadata.put(HADAMARD + key, value)
    return metadata


def rotation_marker(source: WeightSource) -> dict[str, LazyTensor]:
    """A tensor that makes every llama.cpp without the transform refuse the file, unless the source has it.

    Such a build ignores the keys, but it refuses a tensor that it does not know. The marker is a scale of 1
    for an FP8 cache's keys, which changes no result, and which llama.cpp came to know after the transform.
    """
    layers = [layer_of(name) for name in source.tensors if name == Role.ATTN_OUTPUT.tensor(layer_of(name))]
    name = Role.ATTN_K.tensor(min(layer or 0 for layer in layers), "k_scale")
    return {} if name in source.tensors else {name: constant_tensor(np.ones(1, np.float32))}
