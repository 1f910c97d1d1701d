"""The results of an evaluation, with the statistics that llama-perplexity prints. They need no torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ggufsmith.base.arrays import Floats
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.sizes import format_size
from ggufsmith.base.tables import Rows, Table
from ggufsmith.evaluate.reply_results import Replies


def _measured_on(amount: str, text: str | None, activations: str, device: str) -> tuple[str, str]:
    source = f" of {text}" if text else ""
    return "measured on", f"{amount}{source}, {activations} activations, {device}"


@dataclass(frozen=True, repr=False)
class Score(Result):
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

    _main_fields = ("ppl", "kld", "same_top", "tokens")

    def rows(self, text: str | None = None) -> Rows:
        """The main figures, for a table. `text` names what was scored."""
        original = ""
        if self.reference_ppl is not None:
            original = f" (original {self.reference_ppl:.4f} ± {self.reference_ppl_error:.4f})"
        yield "perplexity", f"{self.ppl:.4f} ± {self.ppl_error:.4f}{original}"
        if self.kld is not None:
            yield "KL divergence", f"{self.kld:.6f} ± {self.kld_error:.6f}"
            yield "same top token", f"{self.same_top:.1%} ± {self.same_top_error:.1%}"
        yield _measured_on(f"{self.tokens:,} tokens", text, self.activations, self.device)

    def _sections(self) -> Sections:
        *rows, measured_on = self.rows()
        if not (self.kld_percentiles and self.delta_p_percentiles):
            yield Table([*rows, measured_on])
            return
        rows += [
            ("Δp", f"{self.delta_p:.3%} ± {self.delta_p_error:.3%}"),
            ("RMS Δp", f"{self.delta_p_rms:.3%} ± {self.delta_p_rms_error:.3%}"),
            ("perplexity ratio", f"{self.ppl_ratio:.6f} ± {self.ppl_ratio_error:.6f}"),
            ("log of the ratio", f"{self.log_ppl_ratio:.6f} ± {self.log_ppl_ratio_error:.6f}"),
            ("difference", f"{self.ppl_difference:.6f} ± {self.ppl_difference_error:.6f}"),
        ]
        if self.correlation is not None:
            rows.append(("loss correlation", f"{self.correlation:.2%}"))
        yield Table([*rows, measured_on])
        percentiles = [
            (key, f"{kld:13.6f}", f"{self.delta_p_percentiles[key]:9.3%}")
            for key, kld in reversed(self.kld_percentiles.items())
        ]
        yield Table(percentiles, ("percentile", "KL divergence", f"{'Δp':>9}"))


@dataclass(frozen=True, repr=False)
class Similarity(Result):
    """The cosine between a model's embedding of a text and the reference's, over that many `texts`.
    `worst_index` counts them from 0. `neighbours` is how many of a text's ten nearest stay the same, on
    average. It needs at least twelve texts."""

    mean: float
    worst: float
    worst_index: int
    texts: int
    activations: str
    device: str
    neighbours: float | None = None

    _main_fields = ("mean", "worst", "texts")

    def rows(self, text: str | None = None) -> Rows:
        yield "cosine similarity", f"{self.mean:.6f} (worst {self.worst:.6f}, text {self.worst_index + 1})"
        if self.neighbours is not None:
            yield "same neighbours", f"{self.neighbours:.1f} of the 10 nearest"
        yield _measured_on(f"{self.texts:,} texts", text, self.activations, self.device)

    def _sections(self) -> Sections:
        yield Table(self.rows())


@dataclass(frozen=True, repr=False)
class Ordering(Result):
    """A reranker against its reference, on `queries` with that many `passages` each. `same_order` is the
    share of pairs of passages that both order alike, and `same_top` that of queries with the same best one.
    `score_error` is the root mean square of the scores' differences."""

    same_order: float
    same_top: float
    score_error: float
    queries: int
    passages: int
    activations: str
    device: str

    _main_fields = ("same_order", "same_top", "queries")

    def rows(self, text: str | None = None) -> Rows:
        yield "same order", f"{self.same_order:.1%} of pairs of passages"
        yield "same top passage", f"{self.same_top:.1%}"
        yield "score error", f"{self.score_error:.6f}"
        yield _measured_on(
            f"{self.queries:,} x {self.passages:,} passages", text, self.activations, self.device
        )

    def _sections(self) -> Sections:
        yield Table(self.rows())


@dataclass(frozen=True, repr=False)
class Accuracy(Result):
    """The share of so many `tasks` that are answered rightly, with its standard error. `difference` is the
    model's less the reference's. Its error is of pairs, so it is smaller than theirs."""

    kind: str
    tasks: int
    accuracy: float
    accuracy_error: float
    reference_accuracy: float | None = None
    reference_accuracy_error: float | None = None
    difference: float | None = None
    difference_error: float | None = None

    _main_fields = ("kind", "tasks", "accuracy", "reference_accuracy")

    def rows(self) -> Rows:
        yield "tasks", f"{self.tasks:,} of {self.kind}"
        yield "accuracy", f"{self.accuracy:.2%} ± {self.accuracy_error:.2%}"
        if self.reference_accuracy is not None:
            yield "original", f"{self.reference_accuracy:.2%} ± {self.reference_accuracy_error:.2%}"
            yield "difference", f"{self.difference:+.2%} ± {self.difference_error:.2%}"

    def _sections(self) -> Sections:
        yield Table(self.rows())


class Metrics(NamedTuple):
    """A model that writes gets the first and, on chats, the last. An embedder gets the second, and a reranker
    the third."""

    validation: Score | None = None
    similarity: Similarity | None = None
    ordering: Ordering | None = None
    replies: Replies | None = None

    @classmethod
    def within(cls, result: object) -> "Metrics":
        """The metrics in a result with the same fields."""
        return cls(*(getattr(result, name) for name in cls._fields))

    @classmethod
    def of(cls, figures: Mapping[str, Any]) -> "Metrics":
        """The metrics with those `figures`, which may have other keys too."""
        kinds = zip(cls._fields, (Score, Similarity, Ordering, Replies), strict=True)
        return cls(**{name: kind(**figures[name]) for name, kind in kinds if name in figures})

    @property
    def figures(self) -> dict[str, Any]:
        """The metrics in JSON's types."""
        return {name: asdict(found) for name, found in self._asdict().items() if found}


def figure_cells(size: int, bpw: float | None, metrics: Metrics) -> dict[str, str]:
    """One file's row in a table of many, by heading."""
    score, similarity, ordering, replies = metrics
    cells = {"size": format_size(size)} | ({"bits per weight": f"{bpw:.2f}"} if bpw else {})
    if score:
        cells["KL divergence"] = f"{score.kld:.6f} ± {score.kld_error:.6f}"
        cells["99th percentile"] = f"{(score.kld_percentiles or {})['99']:.4f}"
        cells["same top token"] = f"{score.same_top:.1%}"
        cells["perplexity"] = f"{score.ppl:.4f}"
    if replies:
        cells |= replies.cells()
    if similarity:
        cells["cosine similarity"] = f"{similarity.mean:.6f}"
    if similarity and similarity.neighbours is not None:
        cells["same neighbours"] = f"{similarity.neighbours:.1f} of 10"
    if ordering:
        cells["same order"] = f"{ordering.same_order:.1%}"
        cells["same top passage"] = f"{ordering.same_top:.1%}"
    return cells


_PERCENTILES = (
    {"min": 0} | {f"{p:g}": p for p in (0.1, 1, 5, 10, 25, 50, 75, 90, 95, 99, 99.9)} | {"max": 100}
)


def mean_and_error(values: Floats) -> tuple[float, float]:
    return float(values.mean(dtype=float)), math.sqrt(values.var(dtype=float) / max(1, len(values) - 1))


def _exp(x: float) -> float:
    return math.exp(min(x, 700))


def _percentiles(values: Floats) -> dict[str, float]:
    return dict(zip(_PERCENTILES, np.percentile(values, list(_PERCENTILES.values())).tolist(), strict=True))


def summarize(figures: Floats, activations: str, device: str) -> Score:
    """The rows of `figures` are the losses and, with a reference, its losses, the KL divergences, and 1
    where the likeliest tokens agree. The errors of functions of means are to first order."""
    losses, *compared = figures
    loss, loss_error = mean_and_error(losses)
    ppl = _exp(loss)
    score = Score(ppl, ppl * loss_error, len(losses), activations, device=device)
    if not compared:
        return score
    exact_losses, divergences, same = compared
    exact_loss, exact_error = mean_and_error(exact_losses)
    exact_ppl = _exp(exact_loss)
    changes = np.exp(-losses) - np.exp(-exact_losses)
    kld, kld_error = mean_and_error(divergences)
    same_top, same_top_error = mean_and_error(same)
    log_ratio, log_ratio_error = mean_and_error(losses - exact_losses)
    delta_p, delta_p_error = mean_and_error(changes)
    square, square_error = mean_and_error(changes**2)
    larger = max(ppl, exact_ppl)
    spread = 2 * loss_error * exact_error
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
        * mean_and_error(ppl / larger * losses - exact_ppl / larger * exact_losses)[1],
        delta_p=delta_p,
        delta_p_error=delta_p_error,
        delta_p_rms=math.sqrt(square),
        delta_p_rms_error=square_error / (2 * math.sqrt(square)) if square else 0.0,
        kld_percentiles=_percentiles(divergences),
        delta_p_percentiles=_percentiles(changes),
    )
