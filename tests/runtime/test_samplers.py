import numpy as np
import pytest
import torch
import transformers

from ggufsmith import OptionError
from ggufsmith.runtime.generating.samplers import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 1.5, 30).astype(np.float32)
HISTORY = [int(LOGITS.argmax()), 3, 3, 7]


def frequencies(sampling, draws=4000):
    sampler = Sampler(sampling, 0, [1])
    return np.bincount([sampler(LOGITS, HISTORY) for _ in range(draws)], minlength=30) / draws


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"typical": 0.5}, [transformers.TypicalLogitsWarper(0.5)]),
        ({"repeat_penalty": 1.8}, [transformers.RepetitionPenaltyLogitsProcessor(1.8)]),
        (
            {"top_k": 12, "top_p": 0.8, "temperature": 2.0},
            [
                transformers.TopKLogitsWarper(12),
                transformers.TopPLogitsWarper(0.8),
                transformers.TemperatureLogitsWarper(2.0),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(options, processors):
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([HISTORY]), torch.tensor(LOGITS)[None])
    expected = scores.softmax(1)[0].numpy()
    found = frequencies(Sampling(**{"temperature": 1} | options))
    np.testing.assert_allclose(found, expected, atol=0.025)
    assert not found[expected == 0].any()


def test_penalties_count_only_the_window():
    logits = np.float32([3, 2.5, 1.8, 0])
    history = [0, 1, 0]
    for options, token in [
        ({}, 0),
        ({"frequency_penalty": 0.6}, 1),
        ({"presence_penalty": 1.3}, 2),
        ({"presence_penalty": 1.3, "repeat_window": 1}, 1),
        ({"presence_penalty": 1.3, "repeat_window": 0}, 0),
    ]:
        assert Sampler(Sampling(**options), 0, [])(logits, history) == token


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 5])
def test_mirostat_steers_the_entropy_to_its_target(version, bits):
    zipf = (-1.1 * np.log(np.arange(1, 1001))).astype(np.float32)
    sampler = Sampler(Sampling(1, mirostat=version, mirostat_entropy=bits), 0, [])
    counts = np.bincount([sampler(zipf, []) for _ in range(2000)][200:])
    probabilities = counts[counts > 0] / counts.sum()
    assert -(probabilities * np.log2(probabilities)).sum() == pytest.approx(bits, abs=0.3)


@pytest.mark.parametrize(
    "options", [{"top_p": 95}, {"temperature": -1}, {"repeat_penalty": 0}, {"min_p": np.nan}]
)
def test_a_value_out_of_range_is_refused_by_name(options):
    with pytest.raises(OptionError, match=f"--{next(iter(options)).replace('_', '-')} is"):
        Sampling(**options)
