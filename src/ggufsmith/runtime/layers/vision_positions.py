"""Resizes a tower's square of position embeddings to an image's grid of patches."""

import math

import numpy as np
from numpy.typing import NDArray

from ggufsmith.arch.projectors import steps
from ggufsmith.base.arrays import Floats


def _interpolate(table: Floats, size: int, align_corners: bool) -> Floats:
    """Resizes the first of three axes by linear interpolation, as torch's `interpolate` does."""
    last = len(table) - 1
    inset = 0 if align_corners else (len(table) / size - 1) / 2
    positions = np.linspace(inset, last - inset, size).clip(0, last)
    below = positions.astype(int)
    above = np.minimum(below + 1, last)
    fractions = (positions % 1).astype(np.float32)[:, None, None]
    return np.asarray(table[below] * (1 - fractions) + table[above] * fractions)


def _cubic(distance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Keys' cubic convolution kernel, with torch's a of -0.75, for distances up to 2."""
    near = (1.25 * distance - 2.25) * distance * distance + 1
    far = -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
    return np.where(distance <= 1, near, far)


def _convolve(table: Floats, size: int, filter: str) -> Floats:
    """Resizes the first of three axes with a filter that is "bicubic", "antialiased" or "zero_padded"."""
    side = len(table)
    centres = (np.arange(size)[:, None] + 0.5) * side / size - 0.5
    support = max(1, side / size) if filter == "antialiased" else 1
    radius = 2 if filter == "bicubic" else math.ceil(support)
    taps = np.floor(centres).astype(int) + np.arange(1 - radius, radius + 1)  # [size, 2 * radius]
    distance = np.abs(taps - centres) / support
    rows = taps.clip(0, side - 1)
    weights = _cubic(distance) if filter == "bicubic" else (1 - distance).clip(0) * (taps == rows)
    if filter == "antialiased":
        weights /= weights.sum(1, keepdims=True)
    resized = np.zeros((size, *table.shape[1:]), np.float32)
    for row, weight in zip(rows.T, weights.T.astype(np.float32), strict=True):
        resized += table[row] * weight[:, None, None]
    return resized


def _resize(square: Floats, rows: int, columns: int, filter: str) -> Floats:
    for size in (rows, columns):
        if filter in ("corners", "bilinear"):
            square = _interpolate(square, size, align_corners=filter == "corners")
        else:
            square = _convolve(square, size, filter)
        square = square.swapaxes(0, 1)
    return square


def position_embeddings(
    step: steps.Positions, settings: steps.TowerSettings, table: Floats, rows: int, columns: int
) -> Floats:
    """[rows, columns, width]."""
    if step.axes:
        return np.asarray(table[0, None, :columns] + table[1, :rows, None])
    square = table.reshape(settings.side, settings.side, -1)
    filter = "zero_padded" if settings.exact.get("zero_padded_positions") else step.filter
    if step.swapped:
        return _resize(square, columns, rows, filter).reshape(rows, columns, -1)
    return _resize(square, rows, columns, filter)
