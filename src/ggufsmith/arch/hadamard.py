"""The `prism.hadamard.*` keys: which of a GGUF's matrices are stored in a rotated basis.

For signs D and the normalized Sylvester matrix H in blocks, the file holds W D H, and that is given H D x.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from ggufsmith.arch.settings import invalid
from ggufsmith.base.errors import UnsupportedError, listing
from ggufsmith.formats.keys import HADAMARD
from ggufsmith.formats.metadata import Kind, Metadata
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import WeightSource

T = TypeVar("T")

FIXED_KEYS = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_HEAD = Role.OUTPUT.tensor()
_EMBEDDING = Role.EMBEDDING.tensor()

# llama.cpp refuses a rotation anywhere else.
ARCHITECTURES = "llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"
_ROLES = (
    Role.OUTPUT,
    Role.ATTN_Q,
    Role.ATTN_K,
    Role.ATTN_V,
    Role.ATTN_QKV,
    Role.ATTN_GATE,
    Role.ATTN_OUTPUT,
    Role.SSM_OUT,
    Role.FFN_GATE,
    Role.FFN_UP,
    Role.FFN_DOWN,
    Role.EXPERT_GATE,
    Role.EXPERT_UP,
    Role.EXPERT_GATE_UP,
    Role.EXPERT_DOWN,
    Role.SHARED_GATE,
    Role.SHARED_UP,
    Role.SHARED_DOWN,
)


@dataclass(frozen=True)
class Hadamard:
    """The rotation of one tensor's columns. With `value_heads`, a delta net's heads are first moved from
    tiled order to that of their groups."""

    block_size: int
    signs: tuple[int, ...]  # one for each column
    value_heads: tuple[int, int] | None = None  # in each group, and the groups


def is_rotatable(name: str) -> bool:
    """Whether llama.cpp can rotate the input of the matrix with that name."""
    layer = layer_of(name)
    return any(name == role.tensor(layer) for role in _ROLES)


def hadamard_rotations(source: WeightSource) -> dict[str, Hadamard]:
    """The rotation of each tensor that has one. It refuses keys that llama.cpp refuses."""
    metadata = source.metadata
    if HADAMARD + "version" not in metadata:
        if stated := [key for key in metadata if key.startswith(HADAMARD)]:
            raise invalid(f"without {HADAMARD}version, llama.cpp ignores {listing(stated)}")
        return {}
    _require_known_transform(metadata)
    block_size = _read(metadata, "block_size", Kind.UINT32, int)
    if block_size.bit_count() != 1:
        raise invalid(f"{HADAMARD}block_size is {block_size}, which is no power of two")
    signs = _signs_by_width(metadata, block_size)

    rotations = {}
    for name in _rotated_matrices(source) + _rotated_tables(source):
        width = source.tensors[name].columns
        if width % block_size:
            raise invalid(f"{HADAMARD}block_size is {block_size}, and {name} has {width} columns")
        if signs and width not in signs:
            raise invalid(f"{HADAMARD}sign_widths lacks {width}, the width of {name}")
        rotations[name] = Hadamard(block_size, signs.get(width, (1,) * width), _value_heads(metadata, name))
    return rotations


def _read(metadata: Metadata, key: str, kind: Kind, expected: type[T], default: T | None = None) -> T:
    """A value of exactly the kind that llama.cpp insists on."""
    value = metadata.read(HADAMARD + key, expected, default)
    if HADAMARD + key in metadata and (found := metadata[HADAMARD + key].kind) != kind:
        raise invalid(f"{HADAMARD}{key} is {found.name.lower()}, and must be {kind.name.lower()}")
    return value


def _require_known_transform(metadata: Metadata) -> None:
    version = _read(metadata, "version", Kind.UINT32, int)
    if version not in (1, 2):
        raise UnsupportedError(f"{HADAMARD}version = {version} is not supported")
    for key, known in FIXED_KEYS.items():
        stated = metadata.read(HADAMARD + key, str)
        if stated != known:
            raise UnsupportedError(f"{HADAMARD}{key} = {stated!r} is not supported")
    if metadata.architecture not in ARCHITECTURES:
        raise invalid(f"llama.cpp refuses {HADAMARD}* in the architecture {metadata.architecture}")


def _signs_by_width(metadata: Metadata, block_size: int) -> Mapping[int, tuple[int, ...]]:
    """Inputs of one width share their signs. There are none where all are positive."""
    mode = metadata.read(HADAMARD + "sign_mode", str)
    if mode == "identity":
        return {}
    if mode != "explicit":
        raise UnsupportedError(f"{HADAMARD}sign_mode = {mode!r} is not supported")
    widths = metadata.read(HADAMARD + "sign_widths", list)
    values = metadata.read(HADAMARD + "sign_values", list)
    fitting = [width for width in widths if type(width) is int and width > 0 and width % block_size == 0]
    if not widths or fitting != widths:
        raise invalid(f"{HADAMARD}sign_widths must list multiples of the block size, {block_size}")
    if len(values) != sum(widths) or not all(type(value) is int and abs(value) == 1 for value in values):
        raise invalid(f"{HADAMARD}sign_values must list {sum(widths)} signs, each 1 or -1")
    signs = {}
    start = 0
    for width in widths:
        signs[width] = tuple(values[start : start + width])
        start += width
    return signs


def _rotated_matrices(source: WeightSource) -> list[str]:
    key = HADAMARD + "weight_names"
    names: list[str] = _read(source.metadata, "weight_names", Kind.STRING, list)
    if not names or len(set(names)) < len(names):
        raise invalid(f"{key} must list some matrices, each once")
    if absent := [name for name in names if name not in source.tensors]:
        raise invalid(f"{key} lists {listing(absent)}, which the model lacks")
    for name in names:
        if not is_rotatable(name):
            raise invalid(f"{key} lists {name}, whose input llama.cpp does not rotate")
    return names


def _rotated_tables(source: WeightSource) -> list[str]:
    """The embedding, if its rows are stored rotated. A tied one then needs a rotated input as the head."""
    metadata = source.metadata
    names: list[str] = _read(metadata, "inverse_weight_names", Kind.STRING, list, [])
    if names not in ([], [_EMBEDDING]) or not source.tensors.keys() >= set(names):
        raise invalid(f"{HADAMARD}inverse_weight_names may list only the model's {_EMBEDDING}")
    is_rotated_head = bool(names) and _HEAD not in source.tensors
    stated = metadata.read(HADAMARD + "version", int), metadata.read(HADAMARD + "tied_output", bool, False)
    if stated != ((2, True) if is_rotated_head else (1, False)):
        raise invalid(
            f"{HADAMARD}version must be 2, and {HADAMARD}tied_output true, "
            "exactly where a rotated embedding is also the head"
        )
    return names


def _value_heads(metadata: Metadata, name: str) -> tuple[int, int] | None:
    is_grouped = metadata.read(HADAMARD + "gdn_v_grouped", bool, False)
    if not is_grouped or name != Role.SSM_OUT.tensor(layer_of(name)):
        return None
    heads = metadata.read(f"{metadata.architecture}.ssm.time_step_rank", int)
    groups = metadata.read(f"{metadata.architecture}.ssm.group_count", int)
    if not 0 < groups <= heads or heads % groups:
        raise invalid(f"{heads} value heads cannot be {groups} groups")
    return heads // groups, groups
