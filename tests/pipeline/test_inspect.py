import gguf
import numpy as np
import pytest

import ggufsmith


def test_roles_add_up_what_gguf_reads(gguf_of, out):
    ggufsmith.quantize_model(gguf_of("llama"), out, calibration="none", validate=False)
    found = ggufsmith.inspect_model(out)
    down = [tensor for tensor in gguf.GGUFReader(out).tensors if "ffn_down" in tensor.name]
    [role] = [role for role in found.roles if role.role == "ffn_down"]
    assert role.bpw == 8 * sum(t.n_bytes for t in down) / sum(t.n_elements for t in down)
    assert role.types == {"Q4_K": 1, "Q6_K": 1}
    assert sum(role.bytes for role in found.roles) == found.size


def test_an_imatrix_has_statistics_in_either_form(imatrix_of, tmp_path):
    name = "blk.1.ffn_down.weight"
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(imatrix_of("llama")).tensors}
    means = np.sort(stored[f"{name}.in_sum2"].ravel()) / 1024
    for path in (
        imatrix_of("llama"),
        ggufsmith.compute_imatrix(imatrix_of("llama"), tmp_path / "i.dat").path,
    ):
        [entry] = [entry for entry in ggufsmith.inspect_model(path).imatrix.entries if entry.name == name]
        assert (entry.tokens, entry.columns, entry.idle_columns) == (1024, 512, 0)
        expected = means.mean(), means[-1], means[-5:].sum() / means.sum()
        assert (entry.mean, entry.largest, entry.top_share) == pytest.approx(expected, rel=1e-5)
