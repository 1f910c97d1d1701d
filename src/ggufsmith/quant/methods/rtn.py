"""Round to nearest (RTN): each weight on its own, under the block scales that leave the least error."""

from ggufsmith.base.arrays import Bytes, Floats
from ggufsmith.formats.blocks import BlockType
from ggufsmith.kernels.codec import Encoder
from ggufsmith.quant.tensor import QuantizedTensor


def round_to_nearest(
    stored: QuantizedTensor[Bytes], type: BlockType, importance: Floats | None, encoder: Encoder
) -> tuple[QuantizedTensor[Bytes], float]:
    """Rows of one matrix in that type, and their largest magnitude, which is not finite if a weight is not.

    A column's errors count by its importance [columns], as llama-quantize weighs them with an imatrix.
    """
    [rows] = stored.rows
    rounded, amax = encoder.transcode(rows, stored.type, type, importance)
    return QuantizedTensor(type, rounded[None]), amax
