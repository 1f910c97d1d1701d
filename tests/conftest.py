import functools
import os
import shutil
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings
from support import checkpoints
from support.evaluator import Evaluator
from support.llama_cpp import LlamaCpp
from support.multimodal import build_vision_model
from support.newest import Newest
from support.texts import PROSE

import ggufsmith

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


os.environ["GGUFSMITH_DEVICE"] = "cpu"  # even beside a GPU, which pipeline/test_devices.py asks for by name


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the full matrices too")


def pytest_collection_modifyitems(config, items):
    left_out = "subset" if config.getoption("--all") else "full"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(left_out)])
    items[:] = [item for item in items if not item.get_closest_marker(left_out)]


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs Linux or macOS")


@pytest.fixture
def saving_always(monkeypatch):
    """States are kept for resuming after every layer, and not only now and then."""
    monkeypatch.setattr("ggufsmith.cache.snapshot._SECONDS_APART", 0)
    monkeypatch.setattr("ggufsmith.cache.snapshot._TIMES_ITS_COST", 0)


@pytest.fixture
def any_memory(monkeypatch):
    """No --memory is refused, so a few bytes can make a tiny model spill and page as a large one does."""
    for module in ("runtime.backend", "pipeline.quantize"):
        monkeypatch.setattr(f"ggufsmith.{module}.require_memory", lambda *arguments: None)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def llama():
    folder = os.environ.get("LLAMA_CPP_BIN") or ROOT / ".tools/llama.cpp/bin"
    if not shutil.which("llama-quantize", path=folder):
        reason = "needs llama.cpp build 9222: install micromamba and run `make oracle`, or set LLAMA_CPP_BIN"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return LlamaCpp(Path(folder))


@pytest.fixture(scope="session")
def newest(request):
    if not find_spec("llama_cpp"):
        reason = "needs the newest llama.cpp, which `make test-all` installs"
        (pytest.fail if request.config.getoption("--all") else pytest.skip)(reason)
    with closing(Newest()) as oracle:
        yield oracle


@pytest.fixture(scope="session")
def evaluator(llama, held_out):
    return Evaluator(llama, held_out)


@pytest.fixture(scope="session")
def public_data():
    folder = ROOT.parent / "shared/data"
    if not folder.is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model, by its name in support/models.py. Not to be changed."""

    @functools.cache
    def build(name):
        (folder := tmp_path_factory.mktemp("checkpoint") / name).mkdir()
        return checkpoints.build(name, folder)

    return build


@pytest.fixture(scope="session")
def gguf_of(checkpoint, tmp_path_factory):
    @functools.cache
    def convert(name):
        path = tmp_path_factory.mktemp("gguf") / f"{name}.gguf"
        accepted = checkpoints.accepted_for(name)
        return ggufsmith.convert_model(checkpoint(name), path, accept_differences=accepted).path

    return convert


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The folder of a tiny vision model, by its name in support/multimodal.py. Not to be changed."""

    @functools.cache
    def build(name):
        (folder := tmp_path_factory.mktemp("vision") / name).mkdir()
        return build_vision_model(name, folder)

    return build


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE[:20_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    """To score on. It shares nothing with `text`, which tests calibrate on."""
    path = tmp_path_factory.mktemp("text") / "held-out.txt"
    path.write_text(PROSE[100_000:120_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def imatrix_of(gguf_of, text, tmp_path_factory):
    @functools.cache
    def compute(name):
        path = tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"
        return ggufsmith.compute_imatrix(gguf_of(name), path, texts=text, chunks=2).path

    return compute


@pytest.fixture
def editable(checkpoint, tmp_path):
    """A copy of a tiny model's folder, for a test to damage."""
    return lambda name="llama": Path(shutil.copytree(checkpoint(name), tmp_path / name))


@pytest.fixture
def out(tmp_path):
    """An output path, alone in its folder."""
    (tmp_path / "out").mkdir()
    return tmp_path / "out/model.gguf"
