"""A run that is stopped once its model has a name goes on with the same command."""

import shutil
from contextlib import contextmanager

import pytest

from ggufsmith import OutputError, convert_model, quantize_model
from ggufsmith.evaluate.validation import Reference
from ggufsmith.pipeline.projector import Projector
from ggufsmith.quant import rounding
from ggufsmith.quant.layerwise import GroupQuantizer


@pytest.fixture
def stopped_at(monkeypatch):
    """Within the block, Ctrl-C comes when that method is called."""

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    @contextmanager
    def stopping(owner, method):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, method, interrupt)
            yield

    return stopping


@pytest.fixture
def rounded(monkeypatch):
    """The names of the tensors that have been rounded."""
    names = []
    round_tile = GroupQuantizer._round_tile

    def noted(quantizer, group, variant, *rest):
        names.append(variant.name)
        return round_tile(quantizer, group, variant, *rest)

    monkeypatch.setattr(GroupQuantizer, "_round_tile", noted)
    # This is asked of every tile that is rounded to nearest.
    monkeypatch.setattr(rounding, "refuse_clipping", lambda name, type, amax: names.append(name))
    return names


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preset": "Q4_0", "effort": "fast", "split_max_size": "300kB", "modelfile": True},
        pytest.param({"preset": "Q4_0", "force": True}, marks=pytest.mark.full),
    ],
    ids=["measured types", "shards", "with --force"],
)
def test_validation_goes_on_and_rounds_nothing_again(gguf_of, out, stopped_at, rounded, options):
    def run(**more):
        recipe = out.with_suffix(".toml")
        return quantize_model(
            gguf_of("llama"), out, chunks=1, max_kld=0, save_recipe=recipe, **options | more
        )

    with stopped_at(Reference, "evaluate"):
        run()
    rounded.clear()
    resumed = run(threads=1)
    assert not rounded
    assert resumed.passed is False
    assert set(out.parent.iterdir()) == {*resumed.files, out.with_suffix(".toml")}

    contents = [path.read_bytes() for path in resumed.files]
    assert run(force=True) == resumed
    assert [path.read_bytes() for path in resumed.files] == contents
    with pytest.raises(OutputError, match="already exists"):
        run(force=False)


@pytest.mark.parametrize(
    ("command", "options"),
    [(quantize_model, {"preset": "Q4_0", "chunks": 1}), (convert_model, {"type": "q8_0"})],
)
def test_the_projector_goes_on(vision_model, out, stopped_at, rounded, command, options):
    with stopped_at(Projector, "write"):
        command(vision_model("idefics3"), out, **options)
    rounded.clear()
    file = command(vision_model("idefics3"), out, **options)
    assert not [name for name in rounded if name.startswith("blk.")]
    assert set(out.parent.iterdir()) == {out, file.projector.path}


def test_shards_that_were_only_partly_named_are_made_again(gguf_of, out, stopped_at):
    options = {"preset": "Q8_0", "split_max_size": "300kB", "chunks": 1}
    with stopped_at(Reference, "evaluate"):
        quantize_model(gguf_of("llama"), out, **options)
    [first] = out.parent.glob("*-00001-of-*")
    content = first.read_bytes()
    first.unlink()  # as if the run was killed before the last rename
    assert quantize_model(gguf_of("llama"), out, **options).path.read_bytes() == content


@pytest.mark.parametrize("change", ["option", "model", "text", "output"])
def test_another_command_does_not_take_the_file_for_its_own(gguf_of, text, tmp_path, out, stopped_at, change):
    paths = {"model": tmp_path / "model.gguf", "text": tmp_path / "text.txt", "output": out}
    shutil.copy(gguf_of("llama"), paths["model"])
    shutil.copy(text, paths["text"])
    options = {"preset": "Q4_0", "effort": "fast", "calibration": paths["text"], "chunks": 1}
    with stopped_at(Reference, "evaluate"):
        quantize_model(paths["model"], out, **options)
    if change == "option":
        options["seed"] = 1
    else:
        paths[change].write_bytes(paths[change].read_bytes()[:-1] + b"!")
    content = out.read_bytes()
    with pytest.raises(OutputError, match="already exists"):
        quantize_model(paths["model"], out, **options)
    assert out.read_bytes() == content
