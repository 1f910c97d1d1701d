"""The `doctor` command."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufsmith.base.errors import UnsupportedError
from ggufsmith.base.machine import DEVICES, device_named, thread_count
from ggufsmith.base.results import Result, Sections
from ggufsmith.base.tables import Table
from ggufsmith.kernels.checks import Check, Crossovers, Race
from ggufsmith.kernels.codec import instruction_set
from ggufsmith.kernels.device_names import listed_devices


@dataclass(frozen=True)
class Backend:
    """`detail` describes the device or, if it is not `available`, says why and what to do.

    On a GPU with our kernels, `races` time them against the vendor's libraries, and `crossovers` follow.
    """

    name: str
    available: bool
    detail: str
    races: tuple[Race, ...] | None = None
    crossovers: Crossovers | None = None

    def race_rows(self) -> Iterator[list[str]]:
        """A row for each race on a GPU, which ends with what runs for so many tokens."""
        for race in self.races or ():
            crossover = getattr(self.crossovers, race.library.lower())
            chosen = race.library if crossover is not None and race.tokens >= crossover else "our kernel"
            if race.failure:
                chosen += f", since {race.library} failed: {race.failure[:120]}"
            times = [f"{x * 1e3:.3f} ms" if x else "" for x in (race.our_seconds, race.library_seconds)]
            yield [self.name, race.library, str(race.tokens), *times, chosen]


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """`ok` is whether every check passed."""

    backends: tuple[Backend, ...]
    checks: tuple[Check, ...]
    ok: bool

    _main_fields = ("ok", "backends", "checks")

    def _summary_by_op(self) -> Iterator[list[str]]:
        groups: dict[tuple[str, str], list[Check]] = {}
        for check in self.checks:
            groups.setdefault((check.backend, check.op), []).append(check)
        for (backend, op), checks in groups.items():
            passed = sum(check.ok for check in checks)
            largest_error = max(check.error or 0 for check in checks)
            yield [backend, op, f"{passed} of {len(checks)}", f"{largest_error:.1e}"]

    def _sections(self) -> Sections:
        def label(check: Check) -> list[str]:
            return [check.backend, check.op, check.type, check.shape]

        yield Table(
            [backend.name, "available" if backend.available else "not available", backend.detail]
            for backend in self.backends
        )
        yield Table(self._summary_by_op(), ["backend", "op", "passed", "largest error"])
        if races := [row for backend in self.backends for row in backend.race_rows()]:
            yield Table(races, ["backend", "library", "tokens", "our kernel", "the library", "used"])
        yield Table(
            [*label(check), f"{check.seconds * 1e3:10.3f} ms"] for check in self.checks if check.seconds
        )
        yield Table(
            ["FAILED", *label(check), check.failure[:120] if check.failure else f"error {check.error:.1e}"]
            for check in self.checks
            if not check.ok
        )


def check_backends(*, bench: bool = False, device: str = "auto", threads: int | None = None) -> Diagnosis:
    """Checks the kernels on every backend that is available, or on each that `device` lists.

    With `bench` it also checks and times larger cases. `device="auto"` in later runs goes by this result.
    """
    device = device_named(device)
    threads = thread_count(threads)

    from ggufsmith.kernels import self_check
    from ggufsmith.kernels.backends import open_device, uses_kernels
    from ggufsmith.kernels.suite import selections
    from ggufsmith.runtime.backend import torch_threads

    backends = []
    checks = []
    checks_by_model: dict[str, list[Check]] = {}
    names = DEVICES[1:] if device == "auto" else listed_devices(device)
    for name in names:
        try:
            opened = open_device(name)
        except UnsupportedError as error:
            if device != "auto":
                raise
            backends.append(Backend(name, False, f"{error.message}. {error.hint}"))
            continue
        detail = f"{instruction_set()}, {threads} threads" if name == "cpu" else opened.description
        if opened.without_kernels:
            detail += f". torch runs without our kernels: {opened.without_kernels}"
        backend = Backend(name, True, detail)

        with_kernels = uses_kernels() and not opened.without_kernels
        with torch_threads(1):
            found = self_check.check_briefly(opened, threads, with_kernels)
            if bench:
                found += self_check.run_checks(opened, threads, with_kernels, selections.timed(), timed=True)
        if name != "cpu":
            # GPUs of one model share a record, so a GPU that passes must not erase its twin's failures.
            of_model = checks_by_model.setdefault(opened.description, [])
            of_model += found
            with torch_threads(1):
                races = self_check.race(opened, with_kernels, of_model)
            result = self_check.remember(opened, with_kernels, of_model, races)
            if races:
                backend = replace(backend, races=tuple(races), crossovers=result.crossovers)
        backends.append(backend)
        if len(names) > 1:
            found = [replace(check, backend=check.backend.replace(opened.name, name)) for check in found]
        checks += found
    return Diagnosis(tuple(backends), tuple(checks), all(check.ok for check in checks))
