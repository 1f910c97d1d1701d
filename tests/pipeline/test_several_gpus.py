"""`quantize` on two emulated GPUs, each of which refuses the other's tensors."""

import functools
import logging
from collections import Counter

import pytest
from emulator import drivers
from support import checkpoints
from support.models import MODELS

import ggufsmith
from ggufsmith.data.texts import Texts
from ggufsmith.kernels.suite import selections
from ggufsmith.quant.layerwise import GroupQuantizer

pytestmark = pytest.mark.emulated

SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}


@pytest.fixture
def rounded(monkeypatch):
    """The weights that each GPU has rounded, by its index. The run is stopped at the tensor named `stop`."""
    monkeypatch.setattr(selections, "brief", list)
    monkeypatch.setattr("ggufsmith.pipeline.options.Texts", functools.partial(Texts, context=32))
    drivers.emulate(monkeypatch, "cuda")
    weights = Counter()
    weights.stop = None
    round_tile = GroupQuantizer._round_tile

    def counted(quantizer, group, variant, matrices, rows, *rest):
        name = variant.name
        if name == weights.stop:
            raise KeyboardInterrupt
        count = (matrices.stop - matrices.start) * (rows.stop - rows.start)
        weights[quantizer.model.ops.device._index] += count * quantizer.model.source.tensors[name].columns
        return round_tile(quantizer, group, variant, matrices, rows, *rest)

    monkeypatch.setattr(GroupQuantizer, "_round_tile", counted)
    return weights


@pytest.fixture
def quantize(monkeypatch, tmp_path, text):
    def run(family, device, **options):
        folder = tmp_path / "small"
        if not folder.exists():
            monkeypatch.setitem(MODELS, "small", (family, "tokenizer.json", SMALL))
            folder.mkdir()
            checkpoints.build("small", folder)
        # The head of so small a model would outweigh its layers.
        given = {"preset": "Q4_0", "tensor_types": ["^(output|token_embd)=F16"], "calibration": text}
        output = tmp_path / f"{device.replace(':', '')}.gguf"
        file = ggufsmith.quantize_model(folder, output, chunks=2, device=device, **given, **options)
        return file.path.read_bytes()

    return run


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.full)])
def test_two_gpus_give_the_file_of_one_and_share_the_rounding(rounded, quantize, family):
    alone = quantize(family, "cuda:0")
    total = rounded.total()
    rounded.clear()
    assert quantize(family, "cuda:all") == alone
    assert rounded.total() == total
    assert 0.45 <= rounded[0] / total <= 0.55


@pytest.mark.usefixtures("saving_always")
def test_a_run_that_stops_on_the_second_gpu_goes_on_from_there(rounded, quantize, caplog):
    caplog.set_level(logging.INFO)
    alone = quantize("llama", "cuda:0", validate=False)
    total = rounded.total()
    rounded.stop = "blk.3.attn_v.weight"
    with pytest.raises(KeyboardInterrupt):
        quantize("llama", "cuda:0,1", validate=False)
    rounded.stop = None
    rounded.clear()
    assert quantize("llama", "cuda:0,1", validate=False) == alone
    assert rounded == {1: total // 4}
    assert "resuming after step 3 of 5" in caplog.text


@pytest.mark.full
def test_best_keeps_to_the_first_gpu(rounded, quantize):
    alone = quantize("llama", "cuda:0", effort="best", validate=False)
    assert quantize("llama", "cuda:0,1", effort="best", validate=False) == alone
    assert not rounded[1]
