"""What -o names."""

import pytest

import ggufsmith

PLAIN = {"preset": "Q8_0", "calibration": "none"}


@pytest.mark.parametrize("name", ["quants", "Qwen2.5-quants"])
def test_a_new_name_without_an_extension_is_a_folder(gguf_of, tmp_path, name):
    folder = tmp_path / name
    ggufsmith.quantize_model(gguf_of("llama"), folder, dry_run=True, **PLAIN)
    assert not folder.exists()
    file = ggufsmith.quantize_model(gguf_of("llama"), folder, validate=False, **PLAIN)
    assert file.path == folder / "llama-Q8_0.gguf"
    assert ggufsmith.convert_model(gguf_of("llama"), folder / "16-bit").path.parent == folder / "16-bit"
    assert ggufsmith.merge_model(file.path, folder / "merged").path == folder / "merged/llama-Q8_0.gguf"
