"""`--rotate`: what it gains, where it is refused, and which llama.cpp loads its files."""

import functools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.jobs import write_job
from support.running import distance, our_logits

import ggufsmith
from ggufsmith import OptionError
from ggufsmith.calibrate.columns import rotated_column_costs
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.kernels.cpu_algebra import CpuAlgebra
from ggufsmith.runtime.hessian_blocks import hessian_blocks

TOKENS = torch.randint(800, (1, 48), generator=torch.Generator().manual_seed(0))
ARCHITECTURES = "llama", "llama3", "mixtral", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"


@pytest.fixture
def with_outliers(editable):
    """A tiny model whose matrices have a few large weights, as trained ones do."""

    def make(name="llama3"):
        folder = editable(name)
        tensors = load_file(folder / "model.safetensors")
        random = torch.Generator().manual_seed(0)
        for key, tensor in tensors.items():
            if tensor.ndim >= 2 and tensor.shape[-1] >= 64:
                is_large = torch.rand(tensor.shape, generator=random) < 0.02
                tensors[key] = tensor * torch.where(is_large, 4, 0.6).to(tensor.dtype)
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    return make


@pytest.fixture
def quantize(text, held_out):
    return functools.partial(ggufsmith.quantize_model, calibration=text, text=held_out, chunks=2)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"preset": "Q3_K_M"}, marks=pytest.mark.full), {"preset": "Q4_0", "effort": "fast"}],
    ids=["default", "preset", "fast"],
)
def test_a_rotated_file_is_closer_and_says_what_it_needs(with_outliers, quantize, tmp_path, options):
    folder = with_outliers()
    plain = quantize(folder, tmp_path, **options)
    file = quantize(folder, tmp_path, rotate=True, **options)
    assert file.validation.kld < 0.8 * plain.validation.kld
    assert file.path.name == f"{plain.path.stem}-needs-llama.cpp-2026-11.gguf"
    assert (plain.requires, file.requires) == (None, "llama.cpp of 23 November 2026 (f5e6915) or later")
    assert {"token_embd.weight", "blk.1.ffn_down.weight"} <= {x.name for x in file.tensors if x.rotated}
    assert file.size == file.path.stat().st_size
    checks = ggufsmith.verify_model(file.path, reference=folder)
    assert checks.ok
    assert any("build 9222 refuses" in (check.detail or "") for check in checks.checks)
    if not options:
        assert file.size <= ggufsmith.quantize_model(folder, preset="Q4_K_M", dry_run=True).size


def test_best_corrects_upstream_error_in_the_rotated_basis(with_outliers, quantize, tmp_path):
    folder = with_outliers("llama")
    balanced, best = (
        quantize(folder, tmp_path / f"{effort}.gguf", preset="Q2_K", rotate=True, effort=effort, chunks=8)
        for effort in ("balanced", "best")
    )
    assert {"blk.0.attn_q.weight", "blk.1.ffn_down.weight"} <= {x.name for x in best.tensors if x.rotated}
    assert best.validation.kld < balanced.validation.kld


def test_build_9222_refuses_the_file(llama, with_outliers, quantize, text, tmp_path):
    options = {"preset": "Q4_0", "effort": "fast", "validate": False, "text": None}
    folder = with_outliers()

    def run(**rotation):
        path = quantize(folder, tmp_path, **options, **rotation).path
        return llama.run("perplexity", "-m", path, "-f", text, "--chunks", 1, "-c", 64)

    run()
    logs = []
    for _ in range(5):  # on a busy machine, llama.cpp may exit before its logger has printed the cause
        with pytest.raises(AssertionError) as refusal:
            run(rotate=True)
        logs.append(str(refusal.value))
        if "wrong number of tensors" in logs[-1]:
            break
    assert "wrong number of tensors" in logs[-1]


@pytest.mark.full
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_newest_llama_cpp_has_our_perplexity(newest, with_outliers, quantize, held_out, out, name):
    file = quantize(with_outliers(name), out, rotate=True)
    rotated = [x.name for x in file.tensors if x.rotated]
    assert any("ffn_down" in each for each in rotated)
    assert any("_exps" in each for each in rotated) == any("_exps" in x.name for x in file.tensors)
    assert file.validation.kld < 0.05

    tokens = ggufsmith.tokenize_file(out, held_out)[:512]
    theirs = torch.as_tensor(newest.logits(out, tokens))
    ours = our_logits(out, torch.tensor([tokens]))[0]
    losses = [torch.nn.functional.cross_entropy(x[:-1], torch.tensor(tokens[1:])) for x in (ours, theirs)]
    assert abs(losses[0] - losses[1]) < 0.005  # the log of the perplexities' ratio


def test_a_given_imatrix_serves_and_what_it_lacks_stays_plain(with_outliers, text, out, tmp_path):
    folder = with_outliers("llama")
    imatrix = ggufsmith.compute_imatrix(folder, tmp_path / "imatrix.gguf", texts=text, chunks=2).path
    options = {"preset": "Q4_0", "imatrix": imatrix, "validate": False, "force": True}
    original = our_logits(ggufsmith.convert_model(folder, tmp_path / "original.gguf").path, TOKENS)
    plain = distance(our_logits(ggufsmith.quantize_model(folder, out, **options).path, TOKENS), original)
    file = ggufsmith.quantize_model(folder, out, rotate=True, **options)
    assert distance(our_logits(out, TOKENS), original) < 0.9 * plain
    assert all(x.name.startswith("blk.") for x in file.tensors if x.rotated)


def test_a_matrix_that_would_lose_is_not_rotated(with_outliers, quantize, out):
    """One matrix gets weights from a uniform distribution, which evenly spaced levels suit best."""
    folder = with_outliers()
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"].uniform_(-0.1, 0.1)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    file = quantize(folder, out, preset="Q4_K_S", rotate=True)
    rotated = {x.name: x.rotated for x in file.tensors}
    assert (rotated["blk.0.attn_k.weight"], rotated["blk.0.attn_v.weight"]) == (True, False)
    assert file.validation.kld < 0.05


@pytest.mark.full
def test_threads_do_not_change_the_file_and_requantizing_keeps_it_rotated(with_outliers, quantize, tmp_path):
    folder = with_outliers()
    first, second = (quantize(folder, tmp_path / f"{n}.gguf", rotate=True, threads=n).path for n in (1, 3))
    assert first.read_bytes() == second.read_bytes()
    again = quantize(first, tmp_path / "again.gguf", preset="Q8_0", allow_requantize=True)
    assert again.requires
    assert again.validation.kld < 0.001
    assert "blk.0.attn_k.k_scale" in read_gguf(again.path).tensors
    with pytest.raises(OptionError, match="rotated already"):
        quantize(first, tmp_path / "twice.gguf", rotate=True, allow_requantize=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2", {}, "architecture qwen2"),
        ("llama", {"calibration": "none"}, "needs a text or an imatrix"),
        ("llama", {"preset": "Q8_0"}, "gain nothing"),
    ],
)
def test_it_is_refused_where_it_cannot_help(gguf_of, out, name, options, message):
    with pytest.raises(OptionError, match=message):
        ggufsmith.quantize_model(gguf_of(name), out, rotate=True, **options)
    assert not any(out.parent.iterdir())


@pytest.mark.full
def test_a_job_publishes_both_kinds_and_its_card_tells_them_apart(with_outliers, text, tmp_path):
    variants = [{"name": name, "preset": name[:4], "rotate": True} for name in ("Q4_0R", "Q8_0R")]
    job = write_job(
        tmp_path,
        {"source": with_outliers(), "variants": variants},
        presets=["Q4_0"],
        calibration=text,
        chunks=1,
    )
    files = {file.name: file for file in ggufsmith.run_batch(job).files}
    assert [(file.status, file.same_as) for file in files.values()] == [("ready", None)] * 3
    assert [name for name, file in files.items() if "needs-llama.cpp" in file.path.name] == ["Q4_0R"]
    folder = files["Q4_0R"].path.parent
    assert "or later:** Q4_0R." in (folder / "README.md").read_text()
    report = {file["name"]: file for file in json.loads((folder / "report.json").read_text())["files"]}
    assert "--rotate" in report["Q4_0R"]["command"]
    assert all(file.reused for file in ggufsmith.run_batch(job).files)


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_rotated_column_costs_are_the_pivots_of_the_rotated_hessian(spread):
    costs = np.random.default_rng(0).lognormal(sigma=spread, size=512)
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 9) / 512**0.5
    pivots = np.linalg.cholesky(matrix * costs @ matrix.T).diagonal() ** 2
    found = rotated_column_costs(CpuAlgebra(1), torch.from_numpy(costs).float(), 512)
    np.testing.assert_allclose(found, pivots.mean(), rtol=0.1)


@pytest.mark.parametrize("columns", [8192, 11008, 12288, 14336, 17408, 28672])
def test_no_block_of_a_hessian_divides_a_block_of_the_rotation(columns):
    assert all(block.start % np.gcd(columns, 1024) == 0 for block in hessian_blocks(columns, 4096))
