import logging
import os
import threading
from pathlib import Path

import pytest

from ggufsmith import OptionError, manage_cache, quantize_model
from ggufsmith.base.records import key_of
from ggufsmith.cache import snapshot
from ggufsmith.cache.store import cache_entry
from ggufsmith.quant.layerwise import GroupQuantizer
from ggufsmith.quant.model import QuantizedModel


@pytest.fixture
def rounds(monkeypatch, saving_always):
    """Counts the matrices that are rounded, and stops the run at the number in `stop`."""
    state = {"count": 0, "stop": None}

    round_tile = GroupQuantizer._round_tile  # which each of these small matrices takes once

    def counted(*arguments):
        state["count"] += 1
        if state["count"] == state["stop"]:
            raise KeyboardInterrupt
        return round_tile(*arguments)

    monkeypatch.setattr(GroupQuantizer, "_round_tile", counted)
    return state


@pytest.mark.parametrize(
    ("name", "effort"), [("llama", "balanced"), ("llama", "best"), ("granitemoe", "balanced")]
)
def test_a_stopped_run_goes_on_from_its_last_layer(gguf_of, text, tmp_path, rounds, caplog, name, effort):
    def make(output):
        rounds["count"] = 0
        options = {"calibration": text, "chunks": 1, "validate": False, "effort": effort}
        return quantize_model(gguf_of(name), tmp_path / output, **options).path.read_bytes()

    caplog.set_level(logging.INFO)
    whole, total = make("whole.gguf"), rounds["count"]
    assert [entry.kind for entry in manage_cache().entries] == ["costs"]
    rounds["stop"] = total - 2  # in the second of two layers
    with pytest.raises(KeyboardInterrupt):
        make("resumed.gguf")
    rounds["stop"] = None
    assert make("resumed.gguf") == whole
    assert rounds["count"] == total // 2 + 1
    assert "resuming after step 1 of 3" in caplog.text
    assert not [*tmp_path.glob(".*")]
    assert [entry.kind for entry in manage_cache().entries] == ["costs"]


@pytest.mark.full
def test_a_run_that_stops_inside_a_loop_gives_the_same_file(gguf_of, text, tmp_path, rounds):
    def make(output):
        options = {"preset": "Q4_0", "calibration": text, "chunks": 1, "validate": False}
        return quantize_model(gguf_of("inkling2-loop"), tmp_path / output, **options).path.read_bytes()

    whole, rounds["stop"] = make("whole.gguf"), 2 * rounds["count"] - 4
    with pytest.raises(KeyboardInterrupt):
        make("resumed.gguf")
    assert make("resumed.gguf") == whole


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_the_partial_file_is_all_that_resuming_needs(gguf_of, tmp_path, rounds, effort):
    """Without the snapshot of hidden states, layers are run again, but none is rounded again."""

    def make(name):
        rounds["count"] = 0
        options = {"preset": "Q4_0", "chunks": 1, "validate": False, "effort": effort}
        return quantize_model(gguf_of("llama"), tmp_path / name, **options).path

    whole = make("whole.gguf")
    rounds["stop"] = rounds["count"]  # at the head
    with pytest.raises(KeyboardInterrupt):
        make("resumed.gguf")
    assert [path.name for path in Path(os.environ["GGUFSMITH_CACHE"]).glob("resume/*/*.npz")] == [
        "snapshot.npz"
    ]
    manage_cache("clear")
    assert make("resumed.gguf").read_bytes() == whole.read_bytes()
    assert rounds["count"] == 1


@pytest.mark.parametrize("split", [None, "300kB"])
def test_fast_goes_on_from_its_last_tensor(gguf_of, imatrix_of, out, saving_always, monkeypatch, split):
    written, write = [], QuantizedModel.write

    def counted(model, name, start, rows):
        if len(written) == stop:
            raise KeyboardInterrupt
        written.append((name, start))
        write(model, name, start, rows)

    def make():
        options = {"imatrix": imatrix_of("llama"), "validate": False, "split_max_size": split}
        return quantize_model(gguf_of("llama"), out, **options).files

    monkeypatch.setattr(QuantizedModel, "write", counted)
    stop = None
    whole = {path: path.read_bytes() for path in make()}
    tiles = [*written]
    for path in whole:
        path.unlink()

    written.clear()
    stop = len(tiles) // 2
    with pytest.raises(KeyboardInterrupt):
        make()
    assert not [*out.parent.glob("*.gguf")]
    stop = None
    assert {path: path.read_bytes() for path in make()} == whole
    assert written == tiles
    assert set(out.parent.iterdir()) == whole.keys()


@pytest.mark.parametrize("other", [{"seed": 1}, {"preset": "Q5_0"}, {"effort": "best"}])
def test_another_command_replaces_a_stopped_runs_partial_file(gguf_of, tmp_path, out, rounds, other):
    options = {"preset": "Q4_0", "chunks": 1, "validate": False}
    rounds["stop"] = 10
    with pytest.raises(KeyboardInterrupt):
        quantize_model(gguf_of("llama"), out, **options)
    paths = [
        quantize_model(gguf_of("llama"), path, **options | other).path for path in (out, tmp_path / "b.gguf")
    ]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert [*out.parent.iterdir()] == [out]


def test_a_stopped_run_larger_than_the_caches_limit_resumes(gguf_of, out, rounds, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("GGUFSMITH_CACHE_LIMIT", "100kB")
    rounds["stop"] = 10
    with pytest.raises(KeyboardInterrupt):
        quantize_model(gguf_of("llama"), out, chunks=1)
    quantize_model(gguf_of("llama"), out, chunks=1)
    assert "resuming after step 1 of 3" in caplog.text


@pytest.mark.parametrize(
    "pattern", ["resume/*/snapshot.npz", ".a.gguf.*.0.unfinished", ".*.progress.unfinished"]
)
def test_a_damaged_resume_point_is_not_used(gguf_of, text, tmp_path, rounds, pattern):
    options = {"calibration": text, "chunks": 1, "validate": False}
    rounds["stop"] = 10
    with pytest.raises(KeyboardInterrupt):
        quantize_model(gguf_of("llama"), tmp_path / "a.gguf", **options)
    [path] = [*Path(os.environ["GGUFSMITH_CACHE"]).glob(pattern), *tmp_path.glob(pattern)]
    data = bytearray(path.read_bytes())
    data[len(data.rstrip(b"\0")) - 1000 if len(data) > 10_000 else -1] ^= 1  # in what was written last
    path.write_bytes(data)
    a, b = (
        quantize_model(gguf_of("llama"), tmp_path / name, **options).path for name in ("a.gguf", "b.gguf")
    )
    assert a.read_bytes() == b.read_bytes()


def test_a_killed_runs_partial_file_is_removed_by_the_next(gguf_of, out):
    out.with_name(".model.gguf.0123abcd.partial").write_bytes(b"half")
    quantize_model(gguf_of("llama"), out, preset="Q8_0", validate=False)
    assert [*out.parent.iterdir()] == [out]


def fill(name, size):
    with cache_entry("imatrix", key_of(name), name) as folder:
        (folder / "costs.json").write_bytes(bytes(size - len(name)))
    os.utime(folder / ".label", (ord(name), ord(name)))


def kept():
    return "".join(entry.model for entry in manage_cache().entries)


def test_the_cache_drops_what_was_least_recently_used(monkeypatch):
    monkeypatch.setenv("GGUFSMITH_CACHE_LIMIT", "3kB")
    for name in "abc":
        fill(name, 1000)
    with cache_entry("imatrix", key_of("a"), "a"):
        pass
    fill("d", 1000)
    assert (kept(), manage_cache().size) == ("cda", 3000)
    assert [entry.model for entry in manage_cache("prune", max_size="1.5kB").removed] == ["c", "d"]
    with pytest.raises(OptionError, match="--max-size"):
        manage_cache(max_size=1)


def test_clearing_spares_what_is_in_use_and_what_is_not_ours():
    fill("a", 10)
    (foreign := Path(os.environ["GGUFSMITH_CACHE"], "imatrix/notes.txt")).write_text("mine")
    with cache_entry("costs", key_of("b"), "b", shared=True) as folder:
        (folder / "costs.json").write_text("b")
        manage_cache("clear")
        assert kept() == "b"
    assert foreign.exists()


def test_runs_take_turns_at_an_entry_while_it_is_being_pruned():
    inside, overlaps = [], []

    def work():
        for _ in range(50):
            with cache_entry("costs", key_of("a"), "a") as folder:
                inside.append(1)
                (folder / "costs.json").write_text("a")
                overlaps.append(len(inside) > 1 or (folder / "costs.json").read_text() != "a")
                inside.pop()
            manage_cache("clear")

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps == [False] * 200


def test_a_cache_that_cannot_be_written_stops_no_run(gguf_of, text, out, monkeypatch, caplog):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(text / "cache"))
    assert quantize_model(gguf_of("llama"), out, calibration=text, text=text, chunks=1).validation.kld > 0
    assert "GGUFSMITH_CACHE names another place" in caplog.text


@pytest.fixture
def passes(monkeypatch, saving_always):
    """Counts the steps, and stops the run after the one in `stop`."""
    state, offer = {"count": 0, "stop": None}, snapshot.Snapshot.offer

    def counted(*arguments):
        offer(*arguments)
        state["count"] += 1
        if state["count"] == state["stop"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(snapshot.Snapshot, "offer", counted)
    return state


@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("llama3", {"validate": False}, 5 + 2),
        ("granitemoe", {"effort": "fast", "preset": "Q4_K_M", "validate": False}, 2),
        ("llama", {"calibration": "none"}, 2),
    ],
    ids=["sensitivity", "imatrix", "reference"],
)
def test_a_measurement_goes_on_from_any_step(gguf_of, out, passes, name, options, steps):
    def make():
        passes["count"] = 0
        return quantize_model(
            gguf_of(name), out, chunks=1, force=True, **options
        ).validation, out.read_bytes()

    whole = make()
    assert passes["count"] == steps
    for stop in range(1, steps + 1):
        manage_cache("clear")
        passes["stop"] = stop
        with pytest.raises(KeyboardInterrupt):
            make()
        passes["stop"] = None
        assert make() == whole
        assert passes["count"] == steps - stop
        assert not [*Path(os.environ["GGUFSMITH_CACHE"]).rglob("snapshot.*")]
