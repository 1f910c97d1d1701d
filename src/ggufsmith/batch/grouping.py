"""How a model's files keep to the disk: whether the model is streamed, and which files share a pass."""

from collections.abc import Sequence

from ggufsmith.base.disks import Claim, free_bytes, on_one_disk
from ggufsmith.base.machine import cache_root
from ggufsmith.batch.conditions import Conditions
from ggufsmith.batch.inventory import Inventory, Item
from ggufsmith.batch.passes import in_passes, peak_growth
from ggufsmith.pipeline.measurements import HESSIANS
from ggufsmith.pipeline.room import download_claims, scratch_claim, stream_if_crowded
from ggufsmith.runtime.needs import Needs

_USABLE_DISK = 0.97  # of what is free, for the files of one pass. The rest is for the reference and the card.


class Grouping:
    """Puts the `items` that are to be made in `groups`, each of which is made together.

    The job's earlier models will have `taken` that many bytes of the disk. Hessians are large, so the job
    `stores_hessians` only if several groups read them, and only if they leave room for the files.
    """

    def __init__(
        self, inventory: Inventory, conditions: Conditions, items: Sequence[Item], taken: int
    ) -> None:
        self._inventory = inventory
        self._conditions = conditions
        self._items = items
        self._rounded = [item for item in items if not item.donor]
        if not conditions.on_cluster:  # where each worker goes by its own disk
            files = Claim(inventory.folder, self._one_at_a_time(self._rounded), "", "")
            stream_if_crowded(inventory.source, [files, self._working_claim()])

        room = self._room() - taken
        self.groups = self._in_passes(room)
        if on_one_disk(cache_root(), inventory.folder):
            room -= inventory.estimator.hessian_bytes
        are_read_again = sum(self._reads_hessians(group[0]) for group in self.groups) > 1
        has_room = room >= self._one_at_a_time(items)
        self.stores_hessians = are_read_again and has_room and not inventory.source.stream
        if self.stores_hessians:
            self.groups = self._in_passes(room)

    def _one_at_a_time(self, items: Sequence[Item]) -> int:
        """The least room in which those files can be made."""
        return peak_growth([[item] for item in items], deletes_uploaded=self._conditions.deletes_uploaded)

    def _in_passes(self, room: int) -> list[list[Item]]:
        return in_passes(self._items, room, self._kind, deletes_uploaded=self._conditions.deletes_uploaded)

    def _working_claim(self) -> Claim:
        """The scratch files and snapshots of a pass."""
        inventory = self._inventory
        needs = sum((inventory.stages[item].needs(inventory.estimator) for item in self._rounded), Needs())
        return scratch_claim(needs.scratch + needs.resume)

    def _room(self) -> int:
        """The bytes of the output's disk that are left for model files."""
        inventory = self._inventory
        others = [*download_claims(inventory.source), self._working_claim()] if self._rounded else []
        room = int(_USABLE_DISK * free_bytes(inventory.folder))
        room -= 2 * inventory.estimator.imatrix_bytes  # in the folder, and in the cache
        room -= sum(item.size for item in (inventory.projector, inventory.mtp) if item)
        return room - sum(claim.size for claim in others if on_one_disk(claim.folder, inventory.folder))

    def _reads_hessians(self, item: Item) -> bool:
        return not item.donor and HESSIANS in self._inventory.stages[item].round_layers.uses

    def _kind(self, item: Item) -> str | None:
        """The action that can make a file together with others, if any.

        Several workers are better used by a step for each file, unless each would download the model.
        """
        if item.donor:
            return "relabel"
        if self._inventory.source.stream:
            return "round" if self._inventory.stages[item].round_layers.can_share_a_pass else None
        has_one_worker = self._conditions.gpus == 1 and not self._conditions.on_cluster
        return "round" if has_one_worker and self._reads_hessians(item) else None
