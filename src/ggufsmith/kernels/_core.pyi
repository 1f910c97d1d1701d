from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def instruction_sets() -> list[str]: ...

class Type:
    def __init__(self, id: int, codebook: _Array, search: _Array, /) -> None: ...

class Core:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def encode(
        self, source: Type, data: _Array, columns: int, target: Type, importance: _Array | None, out: _Array
    ) -> float: ...
    def decode(self, type: Type, data: _Array, out: _Array) -> None: ...
    def packed_bytes(self, type: Type, rows: int, columns: int) -> int: ...
    def pack(self, type: Type, weights: _Array, columns: int, out: _Array) -> None: ...
    def matmul(
        self,
        type: Type,
        weights: _Array,
        packed: bool,
        x: _Array,
        offsets: _Array | None,
        token: _Array | None,
        round_input: bool,
        out: _Array,
    ) -> None: ...
    def attention(
        self,
        q: _Array,
        new_k: _Array | None,
        new_v: _Array | None,
        k: _Array,
        v: _Array,
        type: int,
        slots_and_starts: Sequence[tuple[int, int]],
        scale: float,
        causal: bool,
        window: int,
        softcap: float,
        slopes: _Array | None,
        sinks: _Array | None,
        mask: _Array | None,
        out: _Array,
    ) -> None: ...
    def cache_blocks(self, type: int, x: _Array, out: _Array) -> None: ...
    def rms_norm(self, x: _Array, weight: _Array, epsilon: float, out: _Array) -> None: ...
    def center(self, x: _Array, out: _Array) -> None: ...
    def activate(self, activation: int, x: _Array, out: _Array) -> None: ...
    def scan(
        self,
        q: _Array,
        k: _Array,
        v: _Array,
        dt: _Array,
        beta: _Array | None,
        g: _Array | None,
        A: _Array,
        state: _Array,
        out: _Array,
    ) -> None: ...
    def rope(self, x: _Array, cos_sin: _Array, out: _Array) -> None: ...
    def swiglu(self, gate: _Array, up: _Array, out: _Array) -> None: ...
    def softmax(self, x: _Array, out: _Array) -> None: ...
    def mix(self, x: _Array, indices: _Array, weights: _Array, out: _Array) -> None: ...
    def add_squares(self, x: _Array, token: _Array | None, out: _Array) -> None: ...
    def add_products(self, a: _Array, b: _Array, factor: float, upper: bool, out: _Array) -> None: ...
    def add_moments(self, x: _Array, out: _Array) -> None: ...
    def factor_block(self, r: _Array, out: _Array) -> bool: ...
    def round_span(
        self,
        type: Type,
        values: _Array,
        column: _Array,
        importance: _Array,
        coefficients: _Array,
        out: _Array,
    ) -> None: ...
