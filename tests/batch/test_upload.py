"""`batch --upload`, against a stand-in for the Hub."""

import os
import subprocess
import sys
from itertools import count

import pytest
import yaml
from support.adapters import train
from support.hub import serve
from support.jobs import contents, write_job
from support.receiving_hub import READ_ONLY_TOKEN, STORAGE_FULL, TOKEN, receive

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
    def run(token=TOKEN, flags=("--upload",), **settings):
        model = {"source": gguf_of("llama"), "presets": ["Q8_0", "Q4_0"], **settings}
        job = write_job(tmp_path, model, calibration="none", validate=False)
        env = os.environ | {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": token}
        env["HF_HUB_OFFLINE"] = "0"
        env.pop("HF_HUB_CACHE", None)
        command = [sys.executable, "-c", IMPATIENT, "batch", job, *flags]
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
    assert b"hf download me/llama-GGUF llama-Q" in hub.files["README.md"]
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
    assert not folder.exists()


def test_a_local_source_goes_to_a_private_repository_and_to_no_public_one(hub, upload):
    assert upload().returncode == 0
    assert hub.private
    hub.private = False
    hub.files = {}
    done = upload()
    assert "me/llama-GGUF is public" in done.stderr
    assert "private = false" in done.stderr
    assert not hub.files


@pytest.mark.full
def test_the_job_decides_who_sees_the_repository(hub, upload):
    assert upload(flags=()).stdout.rstrip().endswith(" --private")
    assert "--private" not in upload(flags=(), private=False).stdout
    assert upload(private=False).returncode == 0
    assert hub.private is False
    assert "the job says private" in upload(private=True).stderr
    hub.private = True
    assert "is private, but the job says" in upload(private=False).stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("access", "local_base", "private"),
    [("public", False, False), ("private", False, True), ("gated", False, True), ("public", True, True)],
)
def test_a_repository_is_public_only_if_all_of_its_source_is(
    hub, upload, checkpoint, tmp_path, access, local_base, private
):
    source = checkpoint("llama")
    settings = {}
    if local_base:
        settings["base"] = source
        train(source, tmp_path / "adapter")
        source = tmp_path / "adapter"
    hub.source_access = access
    with serve(source) as (hub.source, _):
        done = upload(source="org/tiny", presets="Q8_0", **settings)
    assert done.returncode == 0, done.stderr
    assert hub.private == private


def test_a_card_has_the_forms_that_the_hub_accepts(hub, upload, editable):
    source = editable()
    (source / "README.md").write_text(
        "---\nlicense: [Apache-2.0, cc-by-4.0]\nlicense_name: Our Terms\nlanguage: [zh-CN, EN, French]\n---\n"
    )
    done = upload(source=source, presets="Q8_0")
    assert done.returncode == 0, done.stdout + done.stderr
    front = yaml.safe_load(hub.files["README.md"].split(b"---\n")[1])
    assert front["license"] == ["apache-2.0", "cc-by-4.0"]
    assert (front["license_name"], front["language"]) == ("our-terms", ["zh", "en"])


@pytest.mark.parametrize(
    "flags", [["--upload"], pytest.param(["--upload", "--dry-run"], marks=pytest.mark.full)]
)
def test_a_card_that_the_hub_refuses_stops_it_before_the_work(hub, upload, folder, flags):
    done = upload(flags=flags, set=["general.license=house-rules"])
    assert done.returncode == 1
    assert "house-rules" in done.stderr
    assert "general.license=other" in done.stderr
    assert (hub.private, folder.exists()) == (None, False)


@pytest.mark.full
def test_the_front_matter_that_the_user_wrote_is_checked_too(hub, upload, folder):
    upload(flags=(), presets="Q8_0")
    card = folder / "README.md"
    card.write_text(card.read_text().replace("tags:", "license: house-rules\ntags:"))
    assert "house-rules" in upload().stderr
    assert not (folder / "llama-Q4_0.gguf").exists()
    card.write_text(card.read_text().replace("house-rules", "mit"))
    assert upload().returncode == 0


@pytest.mark.full
def test_a_dry_run_creates_no_repository(hub, upload):
    assert upload(flags=["--upload", "--dry-run"]).returncode == 0
    assert hub.private is None


def test_a_read_only_token_is_refused_before_the_work_though_the_repository_exists(hub, upload, folder):
    hub.private = True
    done = upload(READ_ONLY_TOKEN, repo="me/llama-GGUF")
    assert done.returncode == 1
    assert "This token is read-only" in done.stderr
    assert not folder.exists()


@pytest.mark.full
def test_a_refusal_is_in_the_hubs_own_words(hub, upload):
    hub.full = True
    done = upload(presets="Q8_0")
    assert done.returncode == 1
    assert STORAGE_FULL in done.stdout
    assert "refuses the token" not in done.stdout
