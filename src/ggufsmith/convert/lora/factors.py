"""Carries an update's two factors through a family's rules, so that their product is in GGUF layout."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ggufsmith.arch import transforms as t
from ggufsmith.arch.transforms import Request, Rule
from ggufsmith.base.errors import UnsupportedError
from ggufsmith.convert.lora.adapter import Factors, Update

MERGE_INSTEAD = "Convert it without --adapter-only, which merges it into its base."


def _stacked(parts: list[Factors | None], shape: tuple[int, ...]) -> Factors | None:
    """Zeros stand for an expert that has no update, or one of a lower rank."""
    rank = max((len(part[1]) for part in parts if part), default=0)
    if not rank:
        return None
    left = np.zeros((*shape[:2], rank), np.float32)
    right = np.zeros((shape[0], rank, shape[2]), np.float32)
    for index, part in enumerate(parts):
        if part:
            left[index, :, : len(part[1])], right[index, : len(part[1])] = part
    return left, right


@dataclass
class Tracer:
    """Follows a rule to the factors of the updates that it reads.

    `met` gathers the names of those updates.
    """

    updates: Mapping[str, Update]
    met: set[str] = field(default_factory=set)

    def _take(self, name: str, shape: tuple[int, ...], *, inputs_first: bool = False) -> Factors | None:
        if name not in self.updates:
            return None
        self.met.add(name)
        return self.updates[name].fitted(shape, inputs_first=inputs_first)

    def factors(self, rule: Rule, request: Request) -> Factors | None:
        request = replace(request, has=self.updates.__contains__)
        *stack, rows, columns = request.shape if len(request.shape) > 1 else (1, *request.shape)
        config = request.config
        found = None
        match rule:
            case t.Stack():
                pattern = t.Source.first_name(rule, request)
                parts = [self._take(pattern.format(i), request.shape[1:]) for i in range(request.shape[0])]
                return _stacked(parts, request.shape)
            case t.Source():
                return self._take(rule.first_name(request), request.shape)
            case t.FirstOf():
                return self.factors(rule.present(request), request)
            case t.EitherWay():
                return self.factors(rule.rule, request)
            case t.Where():
                return self.factors(rule.then(rule.rule) if config.flag(rule.flag) else rule.rule, request)
            case t.Transposed(t.Source()):  # trainers go by inputs and outputs, however a matrix is stored
                return self._take(rule.first_name(request), request.shape, inputs_first=True)
            case _ if len(request.shape) == 1 and not request.has(rule.first_name(request)):
                return None
            case t.Transposed():
                found = self.factors(rule.rule, request.shaped(*stack, columns, rows))
                return found and (found[1].mT, found[0].mT)
            case t.SelectRows():
                stored, order = rule.select(config, rows)
                found = self.factors(rule.rule, request.shaped(*stack, stored, columns))
                return found and (found[0][..., order, :], found[1])
            case t.SelectColumns():
                stored, order = rule.select(config, columns)
                found = self.factors(rule.rule, request.shaped(*stack, rows, stored))
                return found and (found[0], found[1][..., order])
            case t.Scaled():
                found = self.factors(rule.rule, request)
                return found and (found[0] * np.float32(rule.factor(config)), found[1])
            case t.ScaledRows():
                found = self.factors(rule.rule, request)
                return found and (found[0] * rule.factors(config)[:, None], found[1])
            case t.Reshaped() if (flat := rule.stored(*request.shape))[1:] == (columns,):
                found = self.factors(rule.rule, request.shaped(*flat))
                return found and (found[0].reshape(*stack, rows, -1), np.tile(found[1], (*stack, 1, 1)))
        first = rule.first_name(request)
        if not request.has(first):
            return None
        raise UnsupportedError(
            f"a GGUF holds {first} in a form that a low-rank update cannot follow", MERGE_INSTEAD
        )
