"""The result of an evaluation. It stands apart so that reports need no torch."""

from dataclasses import dataclass, field

from ggufsmith.base.sizes import format_size


@dataclass(frozen=True)
class Score:
    """Errors are standard errors over the `tokens` scored. The optional figures need a reference:
    `kld` is in nats, and `same_top` is the share of tokens where both models' likeliest agree.

    `delta_p` is the model's probability of the true token less the reference's, from -1 to 1. The ratio
    and the difference are of the perplexities, and `correlation` is of the two models' losses. The keys
    of the percentiles are "min", "0.1", "1", "5", "10", "25", "50", and so on to "max"."""

    ppl: float
    ppl_error: float
    tokens: int
    activations: str
    kld: float | None = None
    kld_error: float | None = None
    same_top: float | None = None
    reference_ppl: float | None = None
    device: str = "cpu"
    same_top_error: float | None = None
    reference_ppl_error: float | None = None
    correlation: float | None = None
    log_ppl_ratio: float | None = None
    log_ppl_ratio_error: float | None = None
    ppl_ratio: float | None = None
    ppl_ratio_error: float | None = None
    ppl_difference: float | None = None
    ppl_difference_error: float | None = None
    delta_p: float | None = None
    delta_p_error: float | None = None
    delta_p_rms: float | None = None
    delta_p_rms_error: float | None = None
    kld_percentiles: dict[str, float] | None = field(default=None, hash=False)
    delta_p_percentiles: dict[str, float] | None = field(default=None, hash=False)


@dataclass(frozen=True)
class Similarity:
    """The cosine between a model's embedding of a text and the reference's, over that many `texts`.
    `worst_index` counts them from 0."""

    mean: float
    worst: float
    worst_index: int
    texts: int
    activations: str
    device: str


def figure_cells(
    size: int, bpw: float | None, score: Score | None, similarity: Similarity | None
) -> dict[str, str]:
    """One file's row in a table of many, by heading."""
    cells = {"size": format_size(size)} | ({"bits per weight": f"{bpw:.2f}"} if bpw else {})
    if score:
        cells["KL divergence"] = f"{score.kld:.6f} ± {score.kld_error:.6f}"
        cells["same top token"] = f"{score.same_top:.1%}"
        cells["perplexity"] = f"{score.ppl:.4f}"
    if similarity:
        cells["cosine similarity"] = f"{similarity.mean:.6f}"
    return cells
