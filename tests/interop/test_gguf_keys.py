"""Whatever key a GGUF has under its architecture's prefix, our runtime gives the newest llama.cpp's
result, or refuses the file."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.families import family_of
from support.gguf_keys import LOADED_NAMES, ChangingFile, keys_read, model_keys
from support.newest import Refused
from support.running import distance, our_logits

import ggufsmith
from ggufsmith.arch.registry import family_of_gguf, is_encoder
from ggufsmith.formats.metadata import Kind, Metadata, Value

pytestmark = pytest.mark.full

TOKENS = torch.randint(800, (2, 40), generator=torch.Generator().manual_seed(0))
# The first model of each architecture, and those whose form reads other keys.
NAMES = [*{family_of(name).name: name for name in reversed(LOADED_NAMES)}.values()][::-1]
NAMES += ["olmo3", "deepseek3", "gemma4-moe"]
TEXTS = (
    "none",
    "linear",
    "yarn",
    "gelu",
    "geglu",
    "gelu_pytorch_tanh",
    "silu",
    "swish",
    "swiglu",
    "relu",
    "interleaved",
    "zyx",
)


def other_values(stated, layers):
    """For a key that has the `stated` value, or None."""
    flags = [layer % 2 == 0 for layer in range(layers)]
    by_layer = [flags, [not flag for flag in flags], [True] * layers, [False] * layers]
    values = [
        *(Value(Kind.UINT32, number) for number in (0, 1, 2, 3, 16)),
        *(Value(Kind.FLOAT32, number) for number in (0.0, 0.5, 4.0)),
        *(Value(Kind.BOOL, flag) for flag in (False, True)),
        *(Value(Kind.STRING, text) for text in TEXTS),
        *(Value(Kind.BOOL, each) for each in by_layer),
        *(Value(Kind.INT32, [int(flag) for flag in each]) for each in by_layer[:2]),
        Value(Kind.FLOAT32, [0.5 + flag for flag in flags]),
        Value(Kind.INT32, [4, 4, 4, 0]),
    ]
    return [value for value in values if value != stated] + [None] * (stated is not None)


class WatchedMetadata(Metadata):
    """Records each key that is asked for."""

    def __init__(self, metadata):
        super().__init__(metadata)
        self.asked = set()

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)


def keys_that_we_read(source):
    watched = WatchedMetadata(source.metadata)
    family_of_gguf(watched).check(replace(source, metadata=watched))
    return watched.asked


class Trial(ChangingFile):
    """One tiny model, with some keys changed at a time."""

    def __init__(self, newest, file, out):
        super().__init__(file, out)
        self.oracle = newest.states if is_encoder(self.source) else newest.logits
        self.unchanged = self.run(file, TOKENS[0].tolist())

    def run(self, file, tokens):
        with self.learning_kinds():
            return self.oracle(file, tokens)

    def complaint(self, changes):
        try:
            found = self.run(self.write(changes), TOKENS[0].tolist())
        except Refused as log:
            return str(log)
        return None if np.array_equal(found, self.unchanged) else ""

    def our_reading(self, changes):
        """None if we refuse the file."""
        source = replace(self.source, metadata=self.metadata(changes))
        try:
            blueprint = family_of_gguf(source.metadata).check(source)
        except ggufsmith.GgufsmithError:
            return None
        return blueprint.stream, blueprint.blocks

    def error(self, changes, *, we_differ):
        """How far we are from llama.cpp. A close choice of expert can flip in one text, but not in both."""
        file = self.write(changes)
        errors = []
        for tokens in TOKENS:
            theirs = self.run(file, tokens.tolist())
            if not (we_differ or errors) and np.array_equal(theirs, self.unchanged):
                return 0
            if not np.isfinite(theirs).all():
                return 0
            errors.append(distance(our_logits(file, tokens[None])[0], theirs))
            if errors[-1] < 0.005:
                break
        return min(errors)


@pytest.mark.parametrize("name", NAMES)
def test_each_key_of_a_model_is_obeyed_or_refused(newest, gguf_of, out, name):
    trial = Trial(newest, gguf_of(name), out)
    stated = trial.source.metadata
    keys = model_keys(stated.architecture)
    read = keys_read(keys, stated, trial.complaint)
    assert read - stated.keys(), "the search found no optional key"

    usual = trial.our_reading({})
    faults = []
    for key in sorted((read | keys_that_we_read(trial.source)).intersection(keys)):
        for value in other_values(stated.get(key), stated[f"{stated.architecture}.block_count"].data):
            if not trial.may_have(key, value):
                continue
            reading = trial.our_reading({key: value})
            if reading is None or (reading == usual and key not in read):
                continue
            try:
                error = trial.error({key: value}, we_differ=reading != usual)
            except (Refused, ggufsmith.GgufsmithError):
                continue
            if error >= 0.005:
                faults.append(f"{key} = {value and value.data}: off by {error:.3f}")
    assert not faults, "\n".join(faults)
