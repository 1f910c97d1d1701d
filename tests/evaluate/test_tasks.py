"""Benchmarks of choosing, beside llama-perplexity."""

import codecs
import json
import random
import re
import struct

import numpy as np
import pytest
from support.running import run
from support.texts import PROSE

import ggufsmith
from ggufsmith.data.tasks import FORMATS, read_tasks
from ggufsmith.evaluate.accuracy import marks
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.model import Model

WORDS = re.findall(r"\b[a-z]{2,}\b", PROSE[:30_000])
TASKS, CHOICES = 60, ["the", "of", "and", "that", "quantity"]


def packed(text):
    return struct.pack("<I", len(text.encode())) + text.encode()


def contents(kind):
    pick = random.Random(0)

    def words(least, most):
        return " ".join(pick.choices(WORDS, k=pick.randint(least, most)))

    if kind == "hellaswag":
        tasks = (
            [f"Café: {words(5, 9)}", str(pick.randrange(4)), *(words(1, 5) for _ in range(4))]
            for _ in range(TASKS)
        )
        return "".join(f"{line}\n" for task in tasks for line in task).encode()
    if kind == "winogrande":
        ends = (pick.choice([".", f" {words(1, 1)}.", f", {words(3, 6)}."]) for _ in range(TASKS))
        rows = (
            f'{at},"{words(4, 8)} _{end}",{",".join(pick.sample(CHOICES, 2))},{pick.randint(1, 2)}\n'
            for at, end in enumerate(ends)
        )
        return "".join(rows).encode()
    tasks = []
    for _ in range(TASKS):
        count = pick.randint(2, 4)
        right, answers = pick.randrange(count), b"".join(packed(words(2, 4)) for _ in range(count))
        labels = struct.pack(f"<{count}i", *(at == right for at in range(count)))
        tasks.append(packed(words(4, 9)) + struct.pack("<I", count) + answers + labels + struct.pack("<I", 0))
    offsets = 4 + 4 * TASKS + np.cumsum([0, *map(len, tasks[:-1])])
    return struct.pack(f"<{1 + TASKS}I", TASKS, *offsets) + b"".join(tasks)


@pytest.mark.parametrize("count", [40, pytest.param(TASKS, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", FORMATS)
def test_each_task_ends_as_in_llama_perplexity(llama, gguf_of, tmp_path, kind, count):
    (path := tmp_path / "tasks").write_bytes(contents(kind))
    options = "-bf" if kind == "multiple-choice" else "-f", path, f"--{kind}", f"--{kind}-tasks", count
    scored = min(count, TASKS - (kind == "winogrande"))
    for _ in range(30):  # it may exit before it has printed its last lines
        done = llama.run("perplexity", "-m", gguf_of("llama"), *options, "-c", 256, "-t", 1)
        if len(lines := re.findall(r"(?m)^(\d+)\t([\d.]+)", done.stdout)) >= scored:
            break
    running = [round(int(n) * float(x) / 100) for n, x in lines]
    assert 0 < running[-1] < len(running) == scored
    found = ggufsmith.evaluate_tasks(gguf_of("llama"), path, kind, tasks=count)
    assert (found.tasks, found.accuracy) == (len(running), pytest.approx(share := running[-1] / len(running)))
    assert found.accuracy_error == pytest.approx((share * (1 - share) / (found.tasks - 1)) ** 0.5)
    if count < TASKS:  # it shuffles HellaSwag even where it takes all
        model = Model(open_model(gguf_of("llama")), CpuOps(1, round_activations=True))
        assert marks(model, read_tasks(path, FORMATS[kind], count)).cumsum().tolist() == running


@pytest.mark.full
def test_the_command_compares_with_a_reference(gguf_of, tmp_path, out):
    (path := tmp_path / "tasks").write_bytes(contents("hellaswag"))
    ggufsmith.quantize_model(gguf_of("llama"), out, preset="Q2_K", calibration="none", validate=False)
    found = json.loads(
        run("evaluate", out, "-f", path, "--hellaswag", "--reference", gguf_of("llama"), "--json").stdout
    )
    assert (
        found["reference_accuracy"] == ggufsmith.evaluate_tasks(gguf_of("llama"), path, "hellaswag").accuracy
    )
    assert found["difference"] == pytest.approx(found["accuracy"] - found["reference_accuracy"])
    assert 0 < found["difference_error"] < found["accuracy_error"] + found["reference_accuracy_error"]


@pytest.mark.parametrize("kind", ["hellaswag", "winogrande"])
def test_a_file_as_windows_saves_it_has_the_same_tasks(tmp_path, kind):
    (path := tmp_path / "tasks").write_bytes(clean := contents(kind))
    expected = read_tasks(path, FORMATS[kind], None)
    windows = clean.replace(b"\n", b"\r\n")
    for data in (codecs.BOM_UTF8 + windows + b"\r\n", windows.decode().encode("utf-16"), clean.rstrip()):
        path.write_bytes(data)
        assert read_tasks(path, FORMATS[kind], None) == expected


def test_winogrande_may_come_from_a_spreadsheet(tmp_path):
    (path := tmp_path / "tasks").write_text(
        "id;sentence;a;b;answer;\n0; Yes, _ won. ; Ann; Bo;2;\n;;;;;\n1;_ lost.;x;y;1;\n"
    )
    [task] = read_tasks(path, FORMATS["winogrande"], None)
    assert (task.before, task.answers, task.right, task.after) == ("Yes, ", ["Ann", "Bo"], [1], " won.")


@pytest.mark.parametrize(("kind", "other"), [(a, b) for a in FORMATS for b in FORMATS])
def test_a_file_that_is_cut_or_of_another_kind_is_refused(gguf_of, tmp_path, kind, other):
    (path := tmp_path / "tasks").write_bytes(
        contents(other)[: {"hellaswag": 90}.get(kind, -2) if kind == other else None]
    )
    with pytest.raises(ggufsmith.InputError, match=re.escape(str(path))):
        ggufsmith.evaluate_tasks(gguf_of("llama"), path, kind)
