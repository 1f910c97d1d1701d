"""Divides a run's memory among all that could use more of it."""

from dataclasses import dataclass, replace

_LEAST_DEQUANTIZED = 1 << 22  # weights
_LARGEST_TILE = 1 << 24  # weights
_LARGEST_GPU_TILE = 1 << 26  # weights
_LEAST_BATCH = 1024  # tokens, which is also a CPU's batch
_LARGEST_BATCH = 16384  # tokens
_BYTES_FOR_A_BATCHS_VALUE = 128  # so that four float32 tensors of the widest take an eighth
_BYTES_FOR_A_TILES_WEIGHT = 200  # so that a tile and its copies take about a tenth


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a run may use of the `host`, and of a GPU's memory. Each property is one use's share.

    `gpu` is what a GPU had free, or 0 without one. `gpu_work` is the part of that which is divided while a
    text passes through a model: --memory limits it too.
    """

    host: int
    gpu: int = 0
    gpu_work: int = 0
    gpus: int = 1  # that each have this much, and that share the host

    def with_gpu(self, free: int, *, unified: bool, gpus: int = 1) -> "MemoryBudget":
        """The budget beside a GPU. A `unified` one, as in a Mac, takes its memory out of the host's."""
        if not unified:
            return replace(self, gpu=free, gpu_work=min(free, self.host), gpus=gpus)
        gpu = min(free, self.host * 3 // 4)
        return MemoryBudget(self.host - gpu, gpu, gpu)

    @property
    def on_gpu(self) -> bool:
        return self.gpu > 0

    @property
    def _work(self) -> int:
        return self.gpu_work if self.on_gpu else self.host

    @property
    def read_ahead(self) -> int:
        """For the layer that is in use and the next one, as they are stored. A GPU holds them itself."""
        return self.gpu_work // 3 if self.on_gpu else self.host // 6

    @property
    def expert_page(self) -> int:
        """A larger stack of experts waits elsewhere, and passes through in pages of this size."""
        return self._work // 8

    @property
    def paged_on_host(self) -> int:
        """For the pages of one stack that wait on the host for a GPU. A layer has up to three stacks."""
        return self.host // 9 // self.gpus if self.on_gpu else 0

    @property
    def expert_stack(self) -> int:
        """For the experts that a GPU measures, factors and rounds at once."""
        return self.gpu_work // 4

    @property
    def hidden_states(self) -> int:
        """For a sweep's hidden states on the host.

        It reads them once a layer, so spilling costs it little.
        """
        return self.host // 32

    @property
    def captured_inputs(self) -> int:
        """For each set of inputs that calibration keeps on the host. A sublayer has up to four."""
        return self.host // 16 // self.gpus

    @property
    def last_states(self) -> int:
        """For the original's last states, which stand for its logits."""
        return self.host // 8

    @property
    def states_on_gpu(self) -> int:
        """For any one set of states, before the rest goes to the host."""
        return self.gpu_work // 8

    @property
    def compared_states_on_gpu(self) -> int:
        """The same at `best`, which keeps both models' sets and their differences, and whole Hessians."""
        return self.states_on_gpu // 3

    @property
    def pending_blocks(self) -> int:
        """For rounded blocks on their way from a GPU, and again for those on their way to the disk."""
        return self.host // 32 // self.gpus

    @property
    def spare_buffers(self) -> int:
        """For the CPU core's results that were dropped, and that will be used again."""
        return self.host // 32

    @property
    def logits(self) -> int:
        """How many logits are held at once for a KL divergence base file."""
        return self.host // 64

    @property
    def tile_weights(self) -> int:
        """How many weights of a matrix GPTQ rounds at once."""
        largest = _LARGEST_GPU_TILE if self.on_gpu else _LARGEST_TILE
        return min(largest, self._work // _BYTES_FOR_A_TILES_WEIGHT)

    def batch_tokens(self, widest: int) -> int:
        """How many tokens pass through a layer at once, where each has up to `widest` values at a time.

        A GPU's batch is a power of two, so that a little more or less free memory seldom changes a result.
        """
        fitting = self.gpu_work // (_BYTES_FOR_A_BATCHS_VALUE * widest)
        return min(_LARGEST_BATCH, 1 << max(fitting, _LEAST_BATCH).bit_length() - 1)

    @property
    def dequantized_weights(self) -> int:
        """How many weights are dequantized at once. On a GPU they fill an eighth of its memory."""
        return max(_LEAST_DEQUANTIZED, self.gpu // 32)

    @property
    def generation(self) -> int:
        """For the resident layers and the KV cache while a model writes."""
        return self.gpu * 7 // 8 if self.on_gpu else self.host


UNLIMITED = MemoryBudget(1 << 60)
