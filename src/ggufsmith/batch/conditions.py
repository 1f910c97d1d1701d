"""What planning needs to know of a run, besides its job."""

from dataclasses import dataclass

from ggufsmith.batch.products import Checksums
from ggufsmith.batch.settings import Options


@dataclass(frozen=True)
class Conditions:
    """What a run of a job is given besides its file.

    `machine` has the threads, device, memory and streaming that were asked for. If it `limits_memory`, files
    that the machine cannot hold fail. `gpus` is the number of GPUs that could each take a step.
    """

    machine: Options
    checksums: Checksums
    force: bool
    limits_memory: bool
    on_cluster: bool
    gpus: int
    deletes_uploaded: bool
