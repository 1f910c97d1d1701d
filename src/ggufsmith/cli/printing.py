"""Results as text and as JSON."""

from __future__ import annotations

import codecs
import io
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ggufsmith.base.sizes import format_size
from ggufsmith.base.system import host

if TYPE_CHECKING:  # so that a command imports only what it runs
    from ggufsmith.evaluate.drafts import Acceptance
    from ggufsmith.evaluate.score import Ordering, Replies, Score, Similarity
    from ggufsmith.kernels.checks import Check
    from ggufsmith.pipeline.doctor import Backend, Diagnosis
    from ggufsmith.pipeline.embed import Embeddings
    from ggufsmith.pipeline.imatrix import ImatrixFile
    from ggufsmith.pipeline.inspect import StoredTensor
    from ggufsmith.pipeline.model_file import ModelFile, PlannedTensor
    from ggufsmith.pipeline.passkey import Retrieval
    from ggufsmith.pipeline.rerank import Ranking

Rows = Iterator[tuple[str, str]]

_SPELLINGS = {"Δ": "delta ", "±": "+/-", "…": "..."}


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_SPELLINGS.get(char, ascii(char)[1:-1]) for char in lacking), error.end


def spell_out_what_streams_lack() -> None:
    """Where output is not UTF-8, as in a pipe on Windows, a character that it lacks is spelled in ASCII."""
    codecs.register_error("spell out", _spell_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.encoding.lower() != "utf-8":
            stream.reconfigure(errors="spell out")


def printable(line: str) -> str:
    """Text from a file must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def shown(path: Path) -> str:
    return host.readable(str(path))


def as_json(result: Any) -> str:
    """Fields without a value are left out, and JSON has no word for a number that is not finite."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item is not None}
        if isinstance(value, np.ndarray):
            return value.tolist()
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(result if isinstance(result, dict) else plain(asdict(result)), default=str)


def table(rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def tensor_cells(tensor: PlannedTensor | StoredTensor) -> list[str]:
    return [tensor.name, " x ".join(map(str, tensor.shape)), tensor.type, f"{tensor.bytes:>13,}"]


def type_counts(tensors: Iterable[PlannedTensor | StoredTensor]) -> str:
    return ", ".join(
        f"{count} {type}" for type, count in Counter(tensor.type for tensor in tensors).most_common()
    )


def _score_rows(score: Score, text: str | None = None) -> Rows:
    original = ""
    if score.reference_ppl is not None:
        original = f" (original {score.reference_ppl:.4f} ± {score.reference_ppl_error:.4f})"
    yield "perplexity", f"{score.ppl:.4f} ± {score.ppl_error:.4f}{original}"
    if score.kld is not None:
        yield "KL divergence", f"{score.kld:.6f} ± {score.kld_error:.6f}"
        yield "same top token", f"{score.same_top:.1%} ± {score.same_top_error:.1%}"
    tokens = f"{score.tokens:,} tokens{f' of {text}' if text else ''}"
    yield "measured on", f"{tokens}, {score.activations} activations, {score.device}"


def reply_counts(found: Replies) -> str:
    parts = [f"{found.expected} of {found.replies} replies are as expected"]
    if found.reference_expected is not None:
        parts.append(f"the original has {found.reference_expected}")
    if found.identical is not None:
        parts.append(f"{found.replies - found.identical or 'none'} changed")
    return "; ".join(parts)


def score_text(score: Score) -> str:
    *rows, measured = _score_rows(score)
    if not (score.kld_percentiles and score.delta_p_percentiles):
        return table([*rows, measured])
    rows += [
        ("Δp", f"{score.delta_p:.3%} ± {score.delta_p_error:.3%}"),
        ("RMS Δp", f"{score.delta_p_rms:.3%} ± {score.delta_p_rms_error:.3%}"),
        ("perplexity ratio", f"{score.ppl_ratio:.6f} ± {score.ppl_ratio_error:.6f}"),
        ("log of the ratio", f"{score.log_ppl_ratio:.6f} ± {score.log_ppl_ratio_error:.6f}"),
        ("difference", f"{score.ppl_difference:.6f} ± {score.ppl_difference_error:.6f}"),
    ]
    if score.correlation is not None:
        rows.append(("loss correlation", f"{score.correlation:.2%}"))
    percentiles = [
        (key, f"{kld:13.6f}", f"{score.delta_p_percentiles[key]:9.3%}")
        for key, kld in reversed(score.kld_percentiles.items())
    ]
    heading = "percentile", "KL divergence", f"{'Δp':>9}"
    return table([*rows, measured]) + "\n\n" + table([heading, *percentiles])


def _similarity_rows(found: Similarity, text: str | None = None) -> Rows:
    yield "cosine similarity", f"{found.mean:.6f} (worst {found.worst:.6f}, text {found.worst_index + 1})"
    if found.neighbours is not None:
        yield "same neighbours", f"{found.neighbours:.1f} of the 10 nearest"
    texts = f"{found.texts:,} texts{f' of {text}' if text else ''}"
    yield "measured on", f"{texts}, {found.activations} activations, {found.device}"


def _ordering_rows(found: Ordering, text: str | None = None) -> Rows:
    yield "same order", f"{found.same_order:.1%} of pairs of passages"
    yield "same top passage", f"{found.same_top:.1%}"
    yield "score error", f"{found.score_error:.6f}"
    queries = f"{found.queries:,} x {found.passages:,} passages{f' of {text}' if text else ''}"
    yield "measured on", f"{queries}, {found.activations} activations, {found.device}"


def acceptance_rows(found: Acceptance, text: str | None = None) -> Rows:
    original = "" if found.reference_rate is None else f" (original {found.reference_rate:.1%})"
    yield "drafts accepted", f"{found.rate:.1%} ± {found.rate_error:.1%}{original}"
    if found.reference_rate is not None:
        yield (
            "change in acceptance",
            f"{found.rate - found.reference_rate:+.1%} ± {found.difference_error:.1%}",
        )
        yield "same draft", f"{found.same_draft:.1%}"
    yield "drafted on", f"{found.tokens:,} tokens{f' of {text}' if text else ''}"


def ranking_text(result: Ranking) -> str:
    rows = [(f"{each.score:10.6f}", str(each.index + 1), each.text[:80]) for each in result.passages]
    ranked = table([(f"{'score':>10}", "passage", "text"), *rows])
    return f"{ranked}\n\n{table(_ordering_rows(result.ordering))}" if result.ordering else ranked


def embeddings_text(result: Embeddings) -> str:
    """A line for each text, or with a reference, only how alike they are."""
    if result.similarity:
        return table([("pooling", result.pooling), *_similarity_rows(result.similarity)])
    return "\n".join(" ".join(f"{value:.7g}" for value in row.tolist()) for row in result.embeddings)


def model_file_text(file: ModelFile) -> str:
    rows = [
        *(("file" if file.written else "would write", shown(path)) for path in file.files),
        ("preset", f"{file.preset} ({type_counts(file.tensors)})"),
        ("size", f"{format_size(file.size)} ({file.size:,} bytes)"),
        ("bits per weight", f"{file.bpw:.2f}"),
    ]
    if file.types:
        rows.append(("types", file.types))
    if file.effort:
        rows.append(("effort", file.effort))
    if rotated := sum(tensor.rotated for tensor in file.tensors):
        rows.append(("rotated", f"{rotated} matrices"))
    if file.requires:
        rows.append(("requires", file.requires))
    if file.calibration:
        rows.append(
            ("calibration", f"{file.coverage} of {file.calibration}" if file.coverage else file.calibration)
        )
    if file.validation:
        rows += _score_rows(file.validation, file.validation_text)
    if file.acceptance:
        rows += acceptance_rows(file.acceptance, file.validation_text)
    if file.replies:
        rows.append(("replies", reply_counts(file.replies)))
    if file.similarity:
        rows += _similarity_rows(file.similarity, file.validation_text)
    if file.ordering:
        rows += _ordering_rows(file.ordering, file.validation_text)
    if file.sample:
        rows.append(("sample", f"{file.sample}; --validation-chunks all takes the whole text"))
    if projector := file.projector:
        rows.append(
            ("projector", f"{' and '.join(projector.kinds)}, {projector.type}, {format_size(projector.size)}")
        )
    if projector and projector.error is not None:
        rows.append(("projector error", f"{projector.error:.6f} on generated images"))
    rows += [
        ("difference", text) for text in (*file.differences, *(projector.differences if projector else ()))
    ]
    if file.command:
        rows.append(("run it with", file.command))
    if file.warning:
        rows.append(("warning", file.warning))
    if file.written:
        return table(rows)
    plan = [[*tensor_cells(x), x.reason + ("; rotated" if x.rotated else "")] for x in file.tensors]
    return table([["tensor", "shape", "type", f"{'bytes':>13}", "reason"], *plan]) + "\n\n" + table(rows)


def imatrix_text(file: ImatrixFile) -> str:
    rows = [
        ("file", shown(file.path)),
        ("entries", str(file.entries)),
        ("text", f"{file.chunks} chunks of {file.chunk_size} tokens from {', '.join(file.datasets)}"),
    ]
    if file.coverage:
        rows.append(("used", str(file.coverage)))
    if file.experts:
        rows.append(("expert coverage", f"{file.experts_seen} of {file.experts} matrices saw tokens"))
    return table(rows)


def retrieval_text(result: Retrieval) -> str:
    def answer(found: bool | None) -> str:
        if found is None:
            return ""
        return "yes" if found else "no"

    compared = result.reference_found is not None
    rows = [["length", "depth", "key", "found", "reference" if compared else "", "reply"]] + [
        [str(t.length), f"{t.depth:g}", str(t.key), answer(t.found), answer(t.reference_found), t.reply[:40]]
        for t in result.trials
    ]
    return f"{table(rows)}\n\nfound {result.found:.0%}" + (
        f" (reference {result.reference_found:.0%})" if compared else ""
    )


def _race_rows(backend: Backend) -> Iterator[list[str]]:
    """A row for each race on a GPU, which ends with what runs for so many tokens."""
    for race in backend.races or ():
        crossover = getattr(backend.crossovers, race.library.lower())
        chosen = race.library if crossover is not None and race.tokens >= crossover else "our kernel"
        if race.failure:
            chosen += f", since {race.library} failed: {race.failure[:120]}"
        times = [f"{x * 1e3:.3f} ms" if x else "" for x in (race.our_seconds, race.library_seconds)]
        yield [backend.name, race.library, str(race.tokens), *times, chosen]


def diagnosis_text(diagnosis: Diagnosis) -> str:
    def label(check: Check) -> list[str]:
        return [check.backend, check.op, check.type, check.shape]

    groups: dict[tuple[str, str], list[Check]] = {}
    for check in diagnosis.checks:
        groups.setdefault((check.backend, check.op), []).append(check)
    backends = [
        [b.name, "available" if b.available else "not available", b.detail] for b in diagnosis.backends
    ]
    summary = [["backend", "op", "passed", "largest error"]] + [
        [*key, f"{sum(c.ok for c in group)} of {len(group)}", f"{max(c.error or 0 for c in group):.1e}"]
        for key, group in groups.items()
    ]
    failures = [
        ["FAILED", *label(c), c.failure[:120] if c.failure else f"error {c.error:.1e}"]
        for c in diagnosis.checks
        if not c.ok
    ]
    times = [[*label(c), f"{c.seconds * 1e3:10.3f} ms"] for c in diagnosis.checks if c.seconds]
    races = [row for backend in diagnosis.backends for row in _race_rows(backend)]
    if races:
        races.insert(0, ["backend", "library", "tokens", "our kernel", "the library", "used"])
    return "\n\n".join(table(rows) for rows in (backends, summary, races, times, failures) if rows)
