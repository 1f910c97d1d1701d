"""From the figures of each token to the statistics that llama-perplexity prints."""

import math
from dataclasses import replace

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.evaluate.score import Score

_PERCENTILES = (
    {"min": 0} | {f"{p:g}": p for p in (0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9)} | {"max": 100}
)


def _mean_and_error(values: Floats) -> tuple[float, float]:
    return float(values.mean(dtype=float)), math.sqrt(values.var(dtype=float) / max(1, len(values) - 1))


def _exp(x: float) -> float:
    return math.exp(min(x, 700))


def _percentiles(values: Floats) -> dict[str, float]:
    return dict(zip(_PERCENTILES, np.percentile(values, list(_PERCENTILES.values())).tolist(), strict=True))


def summarize(figures: Floats, activations: str, device: str) -> Score:
    """The rows of `figures` are the losses and, with a reference, its losses, the KL divergences, and 1
    where the likeliest tokens agree. The errors of functions of means are to first order."""
    losses, *compared = figures
    loss, loss_error = _mean_and_error(losses)
    ppl = _exp(loss)
    score = Score(ppl, ppl * loss_error, len(losses), activations, device=device)
    if not compared:
        return score
    exact_losses, divergences, same = compared
    exact_loss, exact_error = _mean_and_error(exact_losses)
    exact_ppl, changes = _exp(exact_loss), np.exp(-losses) - np.exp(-exact_losses)
    kld, kld_error = _mean_and_error(divergences)
    same_top, same_top_error = _mean_and_error(same)
    log_ratio, log_ratio_error = _mean_and_error(losses - exact_losses)
    delta_p, delta_p_error = _mean_and_error(changes)
    square, square_error = _mean_and_error(changes**2)
    larger, spread = max(ppl, exact_ppl), 2 * loss_error * exact_error
    return replace(
        score,
        kld=max(kld, 0.0),
        kld_error=kld_error,
        same_top=same_top,
        same_top_error=same_top_error,
        reference_ppl=exact_ppl,
        reference_ppl_error=exact_ppl * exact_error,
        correlation=(loss_error**2 + exact_error**2 - log_ratio_error**2) / spread if spread else None,
        log_ppl_ratio=log_ratio,
        log_ppl_ratio_error=log_ratio_error,
        ppl_ratio=_exp(log_ratio),
        ppl_ratio_error=_exp(log_ratio) * log_ratio_error,
        ppl_difference=ppl - exact_ppl,
        ppl_difference_error=larger
        * _mean_and_error(ppl / larger * losses - exact_ppl / larger * exact_losses)[1],
        delta_p=delta_p,
        delta_p_error=delta_p_error,
        delta_p_rms=math.sqrt(square),
        delta_p_rms_error=square_error / (2 * math.sqrt(square)) if square else 0.0,
        kld_percentiles=_percentiles(divergences),
        delta_p_percentiles=_percentiles(changes),
    )
