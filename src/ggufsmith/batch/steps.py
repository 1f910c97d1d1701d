"""A job's steps, and the order in which they may run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, Protocol

from ggufsmith.batch.settings import Options


@dataclass(frozen=True)
class Step:
    """An action of actions.py with those `arguments` of `quantize_model`, in JSON's types. It runs `after`
    the steps of those names, and what it makes goes under `key` to the Product of that `folder` and `owner`.
    `inputs` has the keys that its model and its files had when it was planned. `memory` is in bytes, and
    `gpu` is whether a GPU would serve it. If `arguments` has only a share of the job's --memory,
    `job_memory` is the whole.

    `position` says which of the model's files it works on, as in "file 2 of 9". `repo` has the files that are
    `on_hub`, as in a Product. `details` are for the one action. A step with `members` does the work of those
    later steps together, and each of them then finds its product made.
    """

    name: str
    action: str
    arguments: Options
    folder: str
    owner: str
    key: str
    inputs: Mapping[str, str]
    after: Sequence[str]
    memory: int
    gpu: bool
    job_memory: int | None = None
    position: str = ""
    repo: str = ""
    on_hub: Mapping[str, str] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    members: Sequence["Step"] = ()

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Step":
        """The step that `asdict` gave those fields."""
        return cls(**{**fields, "members": [cls.of(member) for member in fields["members"]]})

    @property
    def title(self) -> str:
        return f"{self.name} ({self.position})" if self.position else self.name


@dataclass(frozen=True)
class Failure:
    message: str
    hint: str


class Executor(Protocol):
    def submit(self, step: Step, rank: int) -> None:
        """Lower ranks run first."""

    def next_result(self) -> tuple[str, Failure | None]:
        """Waits for a step to end, and gives its name."""


def run_steps(steps: Sequence[Step], executor: Executor) -> Iterator[tuple[Step, Failure | None]]:
    """Yields each as it ends. A step fails without running if one before it has failed."""
    ranks = {step.name: rank for rank, step in enumerate(steps)}
    order = TopologicalSorter({step.name: step.after for step in steps})
    order.prepare()
    failures: dict[str, Failure | None] = {}
    ended: list[tuple[str, Failure | None]] = []
    while order.is_active():
        for step in (steps[ranks[name]] for name in order.get_ready()):
            if cause := next(filter(None, map(failures.get, step.after)), None):
                ended.append((step.name, cause))
            else:
                executor.submit(step, ranks[step.name])
        name, failure = ended.pop() if ended else executor.next_result()
        failures[name] = failure
        yield steps[ranks[name]], failure
        order.done(name)
