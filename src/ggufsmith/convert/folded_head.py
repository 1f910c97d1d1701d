"""A language model's score as the first value of its last state, for families with no head in llama.cpp.

Without a head, rank pooling returns the last token's normed state, and a client reads its first value. An
RMS norm commutes with an orthogonal map of the residual stream (Ashkboos et al., arXiv 2401.15024). So the
stream is reflected, by H = I - 2 u u', until the direction of the score lies along the first axis.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.convert.stored import Array, computed
from ggufsmith.formats.blocks import F32
from ggufsmith.formats.roles import Role, layer_of
from ggufsmith.formats.source import LazyTensor
from ggufsmith.kernels.codec import decode

# Their layers have RMS norms before each sublayer and none after it, and their logits are not scaled.
ARCHITECTURES = "llama", "qwen2", "qwen3moe", "gemma", "phi3"

_READERS = {  # by the norm whose result they read
    Role.ATTN_NORM: (Role.ATTN_Q, Role.ATTN_K, Role.ATTN_V, Role.ATTN_QKV),
    Role.FFN_NORM: (Role.FFN_GATE, Role.FFN_UP, Role.ROUTER, Role.EXPERT_GATE, Role.EXPERT_UP),
}
_WRITERS = Role.ATTN_OUTPUT, Role.FFN_DOWN, Role.EXPERT_DOWN
_OFF_THE_STREAM = Role.ATTN_Q_NORM, Role.ATTN_K_NORM, Role.ROPE_DIVISORS, Role.ROPE_LONG, Role.ROPE_SHORT

_Rows = Callable[[int, int, int], Array]  # a range of rows of one matrix


def _rows(tensor: LazyTensor, matrix: int = 0, start: int = 0, stop: int = 1) -> Array:
    top = matrix * (tensor.rows // tensor.matrices)
    return decode(tensor.read(top + start, top + stop), tensor.type).astype(np.float64)


@dataclass(frozen=True)
class _Reflection:
    """The model's tensors in the reflected stream. Nothing is read until one of their rows is."""

    label: str
    head: LazyTensor
    output_norm: LazyTensor
    answers: Sequence[int]

    @cached_property
    def _direction(self) -> Array:
        """The vector whose product with a last state, normed without a weight, is the score."""
        true, *false = (_rows(self.head, 0, token, token + 1)[0] for token in dict.fromkeys(self.answers))
        direction: Array = (true - sum(false)) * _rows(self.output_norm)[0]
        if not direction.any():
            raise InputError(f"{self.label} gives its answers equal logits for any text", "Check its tokens.")
        return direction

    @cached_property
    def _image(self) -> float:
        """Where the direction lands on the first axis. This sign keeps u away from zero."""
        return -float(np.copysign(np.sqrt(np.square(self._direction).sum()), self._direction[0]))

    @cached_property
    def _u(self) -> Array:
        u = self._direction.copy()
        u[0] -= self._image
        return np.asarray(u / np.sqrt(np.square(u).sum()))

    def _reflect(self, x: Array) -> Array:
        return np.asarray(x - 2 * (x * self._u).sum(-1, keepdims=True) * self._u)

    def _norm_weight(self, norm: LazyTensor) -> Array:
        """The lengths of the columns of diag(weight) H. With them as the new weight, the columns of a matrix
        keep their magnitudes, and so it quantizes as well as before."""
        weight = _rows(norm)[0]
        u = self._u
        squares = weight**2 * (1 - 4 * u**2) + 4 * u**2 * np.square(weight * u).sum()
        return np.where(squares > 0, np.sqrt(squares.clip(0)), 1).astype(np.float32)

    def final_norm(self) -> _Rows:
        return lambda *rows: np.full((1, self.output_norm.columns), self._image)

    def norm(self, norm: LazyTensor) -> _Rows:
        return lambda *rows: self._norm_weight(norm)[None]

    def vectors(self, tensor: LazyTensor) -> _Rows:
        """For a tensor whose rows are added to the stream."""
        return lambda *rows: self._reflect(_rows(tensor, *rows))

    def reader(self, tensor: LazyTensor, norm: LazyTensor) -> _Rows:
        return lambda *rows: self._reflect(_rows(tensor, *rows) * _rows(norm)) / self._norm_weight(norm)

    def writer(self, tensor: LazyTensor) -> _Rows:
        """H W = W - 2 u (u' W), of which the last factor takes a pass over the matrix."""
        height = tensor.shape[-2]

        @cache
        def along_u(matrix: int) -> Array:
            total = np.zeros(tensor.columns)
            for start in range(0, height, 64):
                stop = min(start + 64, height)
                total += (self._u[start:stop, None] * _rows(tensor, matrix, start, stop)).sum(0)
            return total

        def values(matrix: int, start: int, stop: int) -> Array:
            return np.asarray(
                _rows(tensor, matrix, start, stop) - 2 * self._u[start:stop, None] * along_u(matrix)
            )

        return values


def with_folded_head(
    label: str, tensors: Mapping[str, LazyTensor], answers: Sequence[int], *, wide: bool
) -> dict[str, LazyTensor]:
    """The tensors of a model whose score is the first answer's logit, less that of any other answer.

    The new weights are in float32 if `wide`, or else in the types of the old ones.
    """
    head = tensors.get(Role.OUTPUT.tensor(), tensors[Role.EMBEDDING.tensor()])
    reflection = _Reflection(label, head, tensors[Role.OUTPUT_NORM.tensor()], answers)
    changed = {
        Role.EMBEDDING.tensor(): reflection.vectors(tensors[Role.EMBEDDING.tensor()]),
        Role.OUTPUT_NORM.tensor(): reflection.final_norm(),
    }
    kept = set[str]()
    for layer in {layer_of(name) or 0 for name in tensors}:
        kept.update(role.tensor(layer) for role in _OFF_THE_STREAM)
        for norm_role, readers in _READERS.items():
            norm = tensors[norm_role.tensor(layer)]
            changed[norm_role.tensor(layer)] = reflection.norm(norm)
            kept.update(role.tensor(layer, "bias") for role in readers)
            for name in tensors.keys() & {role.tensor(layer) for role in readers}:
                changed[name] = reflection.reader(tensors[name], norm)
        for name in tensors.keys() & {role.tensor(layer) for role in _WRITERS}:
            changed[name] = reflection.writer(tensors[name])
        for name in tensors.keys() & {role.tensor(layer, "bias") for role in _WRITERS}:
            changed[name] = reflection.vectors(tensors[name])

    def folded(name: str, tensor: LazyTensor) -> LazyTensor:
        if name in kept:
            return tensor
        if name not in changed:
            raise UnsupportedError(
                f"{label} is a reranker with the tensor {name}, so its score cannot be put where llama.cpp "
                "reads one",
                "Score with the logits of a plain model: remove the files that make it a reranker.",
            )
        type = F32 if wide else tensor.type
        return computed(name, tensor.shape, type, changed[name]).tensor(name)

    return {name: folded(name, tensor) for name, tensor in tensors.items() if name != Role.OUTPUT.tensor()}
