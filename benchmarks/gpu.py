"""The GPU kernels beside torch, on this machine's GPU. docs/internals/gpu-kernels.md has the method."""

import argparse
import sys

import numpy as np
import torch
from harness import heading, row

from ggufsmith.base.errors import GgufsmithError
from ggufsmith.base.memory import UNLIMITED
from ggufsmith.formats.blocks import F16, F32, IQ2_S, IQ4_XS, Q4_K
from ggufsmith.formats.source import Layout
from ggufsmith.kernels.backends import choose_device, visible_gpu
from ggufsmith.kernels.codec import transcode
from ggufsmith.kernels.gpu.encoder import GpuEncoder
from ggufsmith.kernels.gpu.ops import GpuOps
from ggufsmith.kernels.operands import AttentionParams
from ggufsmith.kernels.races import seconds_per_call

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


class Bench:
    """`ops` always launches our kernels. `chosen` gives way to the libraries that won their races."""

    def __init__(self, gpu, crossovers, shrink):
        memory = UNLIMITED.with_gpu(gpu.free_memory() or 0, unified=gpu.unified)
        self.gpu = gpu
        self.ops = GpuOps(gpu, round_activations=True)
        self.chosen = GpuOps(gpu, round_activations=True, memory=memory, crossovers=crossovers)
        self.shrink = shrink
        self.rows, self.columns = 8192 // shrink, max(1, 28672 // shrink // 256) * 256

    def seconds(self, run):
        run()  # compiles
        self.gpu.synchronize()
        return min(seconds_per_call(run, self.gpu) for _ in range(3))

    def normal(self, *shape):
        return self.gpu.to_device(torch.randn(shape))

    def weight(self, type):
        some = transcode(torch.randn(251, self.columns).numpy().view(np.uint8), F32, type)[0]
        return self.ops.load(Layout((self.rows, self.columns), type), some[np.arange(self.rows) % len(some)])


def report(figure, seconds, value, goal):
    row(figure, f"{seconds * 1e3:.3f}", f"{value:.2f}", goal, "yes" if value >= goal else "NO")


def matvec(bench):
    source, x = bench.normal(bench.rows, bench.columns), bench.normal(1, bench.columns)
    target = source.clone()
    bandwidth = 2 * source.nbytes / bench.seconds(lambda: target.copy_(source))  # read and written
    for type in (Q4_K, IQ4_XS):
        weight = bench.weight(type)
        seconds = bench.seconds(lambda weight=weight: bench.ops.matmul(weight, x))
        report(f"matrix-vector {type} / copy bandwidth", seconds, weight.bytes / seconds / bandwidth, 0.7)


def matmul(bench):
    x, dense = (
        bench.normal(max(16, 512 // bench.shrink), bench.columns),
        bench.normal(bench.rows, bench.columns).half(),
    )
    halves, scratch = x.half(), dense.clone()
    peer = bench.seconds(lambda: halves @ dense.T)
    writing = bench.seconds(lambda: scratch.fill_(1))  # no dequantizing can take less
    for type in (Q4_K, IQ4_XS):
        weight = bench.weight(type)
        seconds = bench.seconds(lambda weight=weight: bench.ops.matmul(weight, x))
        report(f"matmul {type} / torch's F16", seconds, peer / seconds, 0.5)
        report(f"matmul {type} / dequantizing for torch", seconds, (peer + writing) / seconds, 1)
        seconds = bench.seconds(lambda weight=weight: bench.chosen.matmul(weight, x))
        report(f"matmul {type}, as chosen / torch's F16", seconds, peer / seconds, 0.5)


def attention(bench):
    def measure(tokens, length, goal):
        q, scoring = bench.normal(1, tokens, HEADS, HEAD_SIZE), AttentionParams(HEAD_SIZE**-0.5)
        caches = [bench.ops.new_cache(F16, 1, KV_HEADS, length, HEAD_SIZE) for _ in range(2)]
        for cache in caches:
            bench.ops.store(cache, bench.normal(1, length, KV_HEADS, HEAD_SIZE), 0)
        theirs = q.transpose(1, 2).half().contiguous(), *(cache.data.view(torch.float16) for cache in caches)
        sdpa = torch.nn.functional.scaled_dot_product_attention
        peer = bench.seconds(lambda: sdpa(*theirs, is_causal=tokens > 1, enable_gqa=True))
        seconds = bench.seconds(lambda: bench.ops.attention(q, *caches, length - tokens, scoring))
        report(f"attention, {tokens} over {length} / torch's", seconds, peer / seconds, goal)

    measure(4096 // bench.shrink, 4096 // bench.shrink, 0.5)
    measure(1, 32768 // bench.shrink, 1)


def encoding(bench):
    encoder, values = (
        GpuEncoder(bench.gpu, bench.ops.dequantize),
        bench.normal(bench.rows // 2, bench.columns),
    )
    importance = bench.normal(bench.columns).exp()
    for type, goal in ((Q4_K, 5), (IQ2_S, 1)) if bench.gpu.name == "cuda" else ():
        seconds = bench.seconds(lambda type=type: encoder.encode(values, type, importance))
        report(f"encoding {type}, billion weights a second", seconds, values.numel() / seconds / 1e9, goal)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this, for a small GPU")
    options = parser.parse_args(arguments)
    try:
        gpu, checked = choose_device(visible_gpu() or "cuda")
    except GgufsmithError as error:
        sys.exit(f"{error}. {error.hint}")
    if gpu.without_kernels or checked.failed_overrides:
        sys.exit("Our kernels do not all run on this GPU. `ggufsmith doctor` says why.")
    heading(gpu.description, "figure", "ms", "value", "goal", "reached")
    with torch.inference_mode():
        for part in (matvec, matmul, attention, encoding):
            part(Bench(gpu, checked.crossovers, options.shrink))


if __name__ == "__main__":
    main()
