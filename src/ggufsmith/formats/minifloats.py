"""The floats of 8 and 4 bits, as tables from their codes."""

import numpy as np

from ggufsmith.base.arrays import Floats


def _sizes(exponent_bits: int, mantissa_bits: int) -> Floats:
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    shift = np.maximum(exponent, 1) - (1 << exponent_bits - 1) + 1 - mantissa_bits
    return np.asarray(np.ldexp(mantissa + 2.0**mantissa_bits * (exponent > 0), shift), np.float32)


def _signed(sizes: Floats) -> Floats:
    return np.concatenate([sizes, -sizes])


E2M1 = _signed(_sizes(2, 1))
E4M3 = _signed(np.append(_sizes(4, 3)[:-1], np.float32(np.nan)))
E8M0 = np.append(np.exp2(np.arange(-127, 128)), np.nan).astype(np.float32)
