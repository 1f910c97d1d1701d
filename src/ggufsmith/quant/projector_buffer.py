"""The memory that llama.cpp computes an image's embeddings in, besides the projector's weights."""

from dataclasses import dataclass

from ggufsmith.arch.projectors.registry import TOWERS, kinds_of
from ggufsmith.arch.projectors.steps import TowerSettings
from ggufsmith.formats.source import WeightSource

_LARGE_IMAGE = 8192, 8192  # pixels. Every tower scales this down to its own limit.
_AUDIO_FRAMES = 3000  # of 10 ms, in the longest piece that llama.cpp encodes at once
# llama.cpp reserves the buffer for an image of so many tokens, even where the processor allows fewer.
_WARM_UP_TOKENS = {
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger", "lfm3vl"), 46 * 46),
    "muse-glimmer": 32 * 32,
    "pixtral": 256,
    "gemma4v": 256,
}
_MASK_BYTES = 4 + 2  # for each pair of patches: in float32, and again in half precision
_HIDDEN_COPIES = 5  # the stream, queries, keys and values, and one of those again for RoPE
_SUBSAMPLING_COPIES = 4  # of the first convolution's output, through its norm and activation
_SUBSAMPLING_KERNEL = "a.conv1d.0.weight"


def _values_of_a_position(projector: WeightSource, settings: TowerSettings) -> int:
    """The floats that one patch or audio frame takes inside a block."""
    is_gated = any(".ffn_gate." in name for name in projector.tensors)
    inner_copies = 3 if is_gated else 1  # gate, up and their product, or one that is activated in place
    inner = inner_copies * settings.count_or_zero("feed_forward_length")
    return _HIDDEN_COPIES * settings.count("embedding_length") + inner


def _audio_values(projector: WeightSource, settings: TowerSettings) -> int:
    """The floats of the longest piece of audio. A conformer first halves time and frequency, twice."""
    blocks = _AUDIO_FRAMES * _values_of_a_position(projector, settings)
    if _SUBSAMPLING_KERNEL not in projector.tensors:
        return blocks
    channels = projector.tensors[_SUBSAMPLING_KERNEL].shape[0]
    subsampled = _AUDIO_FRAMES * settings.count("num_mel_bins") // 4 * channels
    return max(_SUBSAMPLING_COPIES * subsampled, blocks // 4)


@dataclass(frozen=True)
class ProjectorBuffer:
    """The `bytes` of the compute buffers under flash attention, and the largest image's `image_tokens`."""

    bytes: int = 0
    image_tokens: int = 0

    @classmethod
    def of(cls, projector: WeightSource) -> "ProjectorBuffer":
        size = 0
        image_tokens = 0
        kinds = kinds_of(projector.metadata).values()
        for tower in {tower.kind: tower for tower in TOWERS if tower.kind in kinds}.values():
            settings = tower.check(projector)
            if tower.modality != "vision":
                size += 4 * _audio_values(projector, settings)
                continue
            width, height = tower.sizing.views(settings, _LARGE_IMAGE)[0].size
            image_tokens = len(tower.grid(settings, width, height))
            tokens = max(image_tokens, _WARM_UP_TOKENS.get(tower.kind, 0))
            patches = tokens * settings.merge**2
            pixels = 2 * 3 * patches * settings.patch**2  # as given, and unfolded into patches
            embeddings = 2 * tokens * settings.text_width * (1 + tower.branches(settings))
            states = patches * _values_of_a_position(projector, settings)
            size += 4 * (states + pixels + embeddings)
            if tower.has_windows(settings):
                size += _MASK_BYTES * patches**2
        return cls(size, image_tokens)
