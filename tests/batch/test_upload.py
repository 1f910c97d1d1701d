"""`batch --upload`, against a stand-in for the Hub."""

import os
import subprocess
import sys
from itertools import count

import pytest
from support.jobs import contents, write_job
from support.receiving_hub import TOKEN, receive

# The command, without the seconds that the Hub's client waits between tries.
IMPATIENT = (
    "import time; wait = time.sleep; time.sleep = lambda seconds: wait(min(seconds, 0.01));"
    "from ggufsmith.cli.main import main; main()"
)


@pytest.fixture
def hub():
    with receive() as found:
        yield found


@pytest.fixture
def upload(hub, gguf_of, tmp_path):
    def run(token=TOKEN, **settings):
        model = {"source": gguf_of("llama"), "presets": ["Q8_0", "Q4_0"], **settings}
        job = write_job(tmp_path, model, calibration="none", validate=False)
        env = os.environ | {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": token}
        command = [sys.executable, "-c", IMPATIENT, "batch", job, "--upload"]
        return subprocess.run(
            command, env=env | {"HF_HUB_DISABLE_XET": "1"}, capture_output=True, text=True, check=False
        )

    return run


def test_after_a_dropped_connection_only_the_rest_is_sent(hub, upload, folder):
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("private")
    hub.drop = lambda sent: sent == 1
    done = upload()
    assert done.returncode == 1
    assert "the upload to me/llama-GGUF stopped" in done.stdout
    assert [*hub.files] == ["llama-Q4_0.gguf"]

    tries = count()
    hub.drop = lambda sent: next(tries) == 0
    done = upload()
    assert done.returncode == 0, done.stderr
    assert "Uploaded to me/llama-GGUF" in done.stdout
    assert hub.files == {name: data for name, data in contents(folder).items() if name != "notes.txt"}
    assert len(hub.sent) == 2
    assert "README.md" in hub.commits[-1]
    assert b"hf download me/llama-GGUF llama-Q4_0.gguf" in hub.files["README.md"]
    commits = len(hub.commits)
    assert upload().returncode == 0
    assert (len(hub.commits), len(hub.sent)) == (commits, 2)


@pytest.mark.parametrize(("token", "cause"), [("hf_other", "refuses the token"), ("", "no token")])
def test_a_refused_token_stops_it_before_the_work(hub, upload, folder, token, cause):
    done = upload(token)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "hf auth login" in done.stderr
    assert "hf_other" not in done.stderr
    assert not hub.files
    assert not contents(folder)


@pytest.mark.full
def test_a_private_job_goes_to_no_public_repository(hub, upload):
    assert upload(private=True).returncode == 0
    assert hub.private
    hub.private, hub.files = False, {}
    assert "is public" in upload(private=True).stderr
    assert not hub.files
