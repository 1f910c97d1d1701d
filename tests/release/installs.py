"""The last commit, as a wheel, an sdist and a git URL: each installs into a clean environment and works.

This downloads packages and compiles the core three times, so its name keeps pytest from finding it.
`make test-release` runs it. With ccache on the path, the later builds reuse the first one's kernels.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STRAYS = "notes.txt", "my-finetune/config.json", "src/ggufsmith/__pycache__/a.pyc", "tests/model.gguf"
GPU_SOURCES = """
from ggufsmith.formats.blocks import Q4_K
from ggufsmith.kernels.gpu import programs
print(programs.encode(Q4_K).source("cuda"), programs.dequantize(Q4_K).source("metal"))
"""


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    assert "token ids are unchecked" not in done.stderr  # a new release of a library would hide there
    return done.stdout


def install(folder, *requirements):
    """Into a new environment. Gives the folder of its programs."""
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "--no-compile", *requirements)
    return folder / "bin"


@pytest.fixture(scope="module", autouse=True)
def compiler_cache():
    with pytest.MonkeyPatch.context() as patch:
        if shutil.which("ccache"):
            patch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
            # pip builds in a new folder each time, and a hit needs the same paths: these make them relative.
            patch.setenv("CCACHE_BASEDIR", "/")
            patch.setenv("SKBUILD_BUILD_DIR", "build")
        yield


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """With the kinds of file that gather in a clone that is used."""
    folder = tmp_path_factory.mktemp("clone")
    call("git", "clone", ROOT, folder)
    for name in STRAYS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("stray")
    return folder


@pytest.fixture(scope="module")
def tracked(clone):
    return set(call("git", "ls-files", cwd=clone).splitlines())


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    call(install(folder / "builder", "build") / "pyproject-build", "--sdist", "--outdir", folder, clone)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sdist.parent / "builder/bin/pip", "wheel", "--no-deps", "--wheel-dir", folder, sdist)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url(clone):
    return f"git+{clone.as_uri()}"


def test_the_sdist_holds_the_project_and_nothing_else(sdist, tracked):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == {name for name in tracked if not name.startswith(".")} | {"PKG-INFO"}


def test_the_wheel_holds_the_package_and_its_core(wheel, tracked):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    [core] = [name for name in names if name.endswith(".so")]
    assert core.startswith("ggufsmith/kernels/_core.")
    assert names - {core} == {name.removeprefix("src/") for name in tracked if name.startswith("src/")}


@pytest.mark.parametrize("form", ["wheel", "sdist", "git_url"])
def test_a_clean_install_runs_the_main_job(form, request, checkpoint, tmp_path):
    torch = f"torch=={version('torch').partition('+')[0]}"  # the release that the other tests have run on
    programs = install(tmp_path / "venv", request.getfixturevalue(form), torch)
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}

    file = json.loads(call(programs / "ggufsmith", "quantize", checkpoint("llama"), "--json", **outside))
    assert (tmp_path / file["path"]).stat().st_size == file["size"]
    assert (file["preset"], file["effort"]) == ("Q4_K_M", "balanced")
    assert 0 < file["validation"]["kld"] < 0.1
    assert call(programs / "python", "-c", GPU_SOURCES, **outside) == call(sys.executable, "-c", GPU_SOURCES)
    shutil.rmtree(tmp_path / "venv")  # gigabytes, which pytest would keep
