"""Job files, and what a job leaves behind."""

import json
import re
import shlex
import time
from pathlib import Path


def toml(**settings):
    return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())


def write_job(folder, *models, **settings):
    folder.mkdir(exist_ok=True)
    tables = ""
    for model in map(dict, models):
        variants = model.pop("variants", [])
        tables += "\n[[models]]\n" + toml(**model)
        tables += "".join("\n[[models.variants]]\n" + toml(**variant) for variant in variants)
    (folder / "job.toml").write_text(toml(**settings) + tables)
    return folder / "job.toml"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def stamps(folder, pattern="*"):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob(pattern)}


def steps_in(caplog):
    """The steps that began since the last call."""
    step = re.compile(r"[\w-]+: ([\w .]+?)( \(files? [\w ]+\))?")
    found = [match[1] for text in caplog.messages if (match := step.fullmatch(text))]
    caplog.clear()
    return found


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.002)
    return found


def statuses(batch):
    return {file.name: file.status for file in batch.files}


def uploaded(batch):
    """The names that its first upload line lists."""
    words = shlex.split(batch.uploads[0].removesuffix(" --private"))
    assert set(words[5::2]) == {"--include"}
    return set(words[6::2])
