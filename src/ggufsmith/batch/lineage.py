"""Finds a finished file whose tensors serve a model with other metadata, so that nothing is rounded again."""

from typing import NamedTuple

from ggufsmith.batch.products import WORK, Product
from ggufsmith.formats.gguf_writer import ALIGNMENT


class Lineage(NamedTuple):
    """What a model file's receipt notes for that.

    `weights` is the key of all that its tensors were made from. `header` is the bytes of its source's
    metadata, and `splitting` is a key of how it is cut into shards.
    """

    weights: str
    header: int
    splitting: str

    @classmethod
    def of(cls, product: Product) -> "Lineage | None":
        noted = product.receipt().get("lineage")
        return cls(*noted) if noted else None

    def growth(self, old: "Lineage", shard_overhead: int) -> int:
        """The most bytes by which a file of the `old` lineage grows, when it gets this one."""
        longer = self.header - old.header
        recut = shard_overhead if self.splitting != old.splitting else 0
        return recut + (longer + ALIGNMENT if longer > 0 else 0)


def find_donor(product: Product, weights: str) -> Product | None:
    """The product that has tensors with that key: this one, or its namesake in another model's folder.

    A new name for a local model gives it a new folder.
    """
    output = product.folder.parent
    others = (Product(output / work.name, product.owner) for work in sorted((output / WORK).glob("[!.]*")))
    for candidate in (product, *others):
        lineage = Lineage.of(candidate)
        if lineage and lineage.weights == weights and candidate.current():
            return candidate
    return None
