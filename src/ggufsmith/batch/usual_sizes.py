"""The sizes that `--ladder` makes: those that publishers offer, as far as they make sense for the model."""

from ggufsmith.base.errors import OptionError
from ggufsmith.base.progress import log, without_notes
from ggufsmith.batch.applying import applicable
from ggufsmith.batch.settings import Options
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.options import QuantizeOptions
from ggufsmith.pipeline.preparation import prepare_stages

# Each preset, with the fewest billions of weights at which a model is still of use at that size. Of two that
# come out at nearly the same size, the earlier stays.
_LEAST_BILLIONS = {
    "Q4_K_M": 0,
    "Q8_0": 0,
    "Q6_K": 0,
    "Q5_K_M": 0,
    "IQ4_XS": 0,
    "Q3_K_M": 0,
    "IQ3_XS": 0.5,
    "Q2_K": 1,
    "IQ2_M": 1,
    "IQ2_XXS": 25,
    "IQ1_M": 60,
}
_LEAST_STEP = 0.03  # between two sizes, as a share of the larger


def _size(source: WeightSource, arguments: Options) -> int:
    with without_notes():
        return prepare_stages(
            source, QuantizeOptions(applicable(arguments) | {"dry_run": True})
        ).write_gguf.size


def usual_presets(source: WeightSource, arguments: Options) -> list[str]:
    """The ladder's presets, from the largest down. `arguments` are those that all of its files share."""
    billions = sum(tensor.weights for tensor in source.tensors.values()) / 1e9
    sizes: dict[str, int] = {}
    for preset in (preset for preset, least in _LEAST_BILLIONS.items() if billions >= least):
        try:
            size = _size(source, arguments | {"preset": preset})
        except OptionError as error:
            if not sizes:  # then the fault is not this preset's
                raise
            log.info(f"{preset} is left out, since {error.message}")
            continue
        near = [name for name, other in sizes.items() if abs(size - other) < _LEAST_STEP * max(size, other)]
        if near:
            log.info(f"{preset} is left out, since it would have nearly the size of {near[0]}")
        else:
            sizes[preset] = size
    return sorted(sizes, key=lambda preset: -sizes[preset])
