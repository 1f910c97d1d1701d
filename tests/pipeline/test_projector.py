"""The projector's file, and chats with images, through the commands."""

import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from support.adapters import train
from support.checkpoints import edit_json, edit_weights
from support.multimodal import load_vision_model, their_embeddings
from support.texts import PROSE

import ggufsmith
from ggufsmith import InputError, OptionError, OutputError, UnsupportedError, convert_model, quantize_model
from ggufsmith.cli.commands import commands
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.data.image_files import read_image
from ggufsmith.data.records import read_table
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.imatrix import read_imatrix
from ggufsmith.tokenizer.chat import MARK

QUICKLY = {"preset": "Q8_0", "validate": False}


@pytest.fixture
def model(vision_model, tmp_path):
    """A copy, for a test to damage."""
    return shutil.copytree(vision_model("idefics3"), tmp_path / "Seer")


def chats(folder, first=0, count=12):
    """Each about an image of its own."""
    folder.mkdir(exist_ok=True)
    with (path := folder / "chats.jsonl").open("w") as file:
        for number in range(first, first + count):
            drawing((50, 40), number).save(folder / f"{number}.png")
            asking = [{"type": "image", "path": f"{number}.png"}, {"type": "text", "text": "What is it?"}]
            turns = {"user": asking, "assistant": PROSE[200 * number :][:60]}
            print(json.dumps({"messages": [{"role": r, "content": x} for r, x in turns.items()]}), file=file)
    return path


def test_quantize_writes_it_beside_the_model_and_states_its_error(model, out):
    arguments = [
        "quantize",
        model,
        "-o",
        out,
        "-t",
        "Q8_0",
        "--chunks",
        1,
        "--modelfile",
        "--mmproj-type",
        "Q8_0",
    ]
    printed = CliRunner().invoke(commands, [*map(str, arguments)]).stdout
    projector = out.with_name("mmproj-Seer-Q8_0.gguf")
    assert f" {projector}\n" in printed
    assert 0.001 < float(printed.partition("projector error")[2].split()[0]) < 0.05
    assert f'FROM "./{projector.name}"' in out.with_suffix(".Modelfile").read_text()
    assert ggufsmith.verify_model(projector, reference=model).ok


def test_a_second_quant_shares_it_but_replaces_no_other(model, out):
    first = quantize_model(model, out, **QUICKLY).projector
    assert (first.path.name, first.size) == ("mmproj-Seer-F16.gguf", first.path.stat().st_size)
    written = first.path.stat().st_mtime_ns
    assert first.path in convert_model(model, out.parent).files
    assert first.path.stat().st_mtime_ns == written
    edit_weights(
        model, lambda tensors: tensors["model.connector.modality_projection.proj.weight"][-1].mul_(2)
    )
    with pytest.raises(OutputError, match=r"mmproj-Seer-F16\.gguf already exists"):
        quantize_model(model, other := out.with_name("other.gguf"), **QUICKLY)
    assert not other.exists()
    quantize_model(model, other, force=True, **QUICKLY)
    assert first.path.stat().st_mtime_ns != written
    with pytest.raises(OptionError, match="name of the projector"):
        convert_model(model, first.path, force=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "has no preprocessor_config.json"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", {"image_std": [1, 0]}), "image_std"),
        (lambda folder: edit_json(folder / "config.json", {"scale_factor": 4}), "implies"),
        (
            lambda folder: edit_weights(folder, lambda x: x.pop("model.vision_model.post_layernorm.bias")),
            "lacks",
        ),
    ],
)
def test_a_broken_one_is_left_out_and_blocks_nothing(model, out, caplog, damage, message):
    damage(model)
    file = quantize_model(model, out, **QUICKLY)
    assert message in caplog.text
    assert [*out.parent.iterdir()] == [out]
    assert any("projector could not be converted" in text for text in file.differences)
    with pytest.raises(OptionError, match="gives no projector"):
        convert_model(model, out, mmproj_type="f32", force=True)


def test_weights_that_are_not_finite_are_refused_before_the_model_is_written(model, out):
    edit_weights(model, lambda tensors: tensors["model.vision_model.post_layernorm.bias"].fill_(np.nan))
    with pytest.raises(InputError, match=r"v\.post_ln\.bias .* NaN"):
        quantize_model(model, out, **QUICKLY)
    assert not any(out.parent.iterdir())


def test_a_kind_that_is_lacking_is_named(model, out):
    edit_json(model / "config.json", {"model_type": "llava"})
    file = convert_model(model, out)
    assert file.projector is None
    assert any("lacks, llava's" in text for text in file.differences)


def test_fit_counts_it(model, out):
    options = {"fit": "2MB", "context": 4, "chunks": 1, "dry_run": True}
    file, alone = (quantize_model(model, out, mmproj=kept, **options) for kept in (True, False))
    assert file.size + file.projector.size < 2_000_000 < alone.size + file.projector.size


@pytest.mark.full
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3vl", "qwen2.5vl"])
def test_an_adapter_is_merged_into_it(newest, vision_model, tmp_path, out, name):
    image = drawing({"idefics3": (64, 64), "qwen2.5vl": (56, 56)}.get(name, (32, 32)), 0)
    base = vision_model(name)
    merged = train(base, tmp_path / "lora", load_vision_model(base)).merge_and_unload()
    found = newest.projected(*convert_model(tmp_path / "lora", out, mmproj_type="f32").files, np.array(image))
    expected, before = (their_embeddings(name, each, image) for each in (merged, load_vision_model(base)))
    assert (
        np.linalg.norm(found - expected)
        < 0.002 * np.linalg.norm(expected)
        < np.linalg.norm(found - before) / 10
    )
    with pytest.raises(UnsupportedError, match="changes the projector too"):
        convert_model(tmp_path / "lora", out.parent, adapter_only=True)


@pytest.mark.parametrize(
    ("name", "effort"),
    [
        ("idefics3", "balanced"),
        *(
            pytest.param(name, "best", marks=pytest.mark.full)
            for name in ("qwen3vl", "gemma3", "gemma4", "pixtral")
        ),
        *(pytest.param(name, "balanced", marks=pytest.mark.full) for name in ("qwen2.5vl", "kimi-k2.5")),
    ],
)
def test_chats_with_images_calibrate_and_validate(vision_model, tmp_path, out, name, effort):
    chats(tmp_path / "seen")
    held_out = chats(tmp_path / "held out", 50, 3)
    file = quantize_model(
        vision_model(name),
        out.parent,
        calibration=tmp_path / "seen",
        text=held_out,
        chunks=1,
        validation_chunks="all",
        effort=effort,
    )
    assert file.types == "measured"
    assert 0 < file.validation.kld < 0.2
    score = ggufsmith.measure_perplexity(file.path, held_out, reference=vision_model(name))
    assert (score.tokens, score.kld) == (file.validation.tokens, pytest.approx(file.validation.kld, rel=0.01))
    drawing((50, 40), 99).save(tmp_path / "held out/50.png")
    assert (
        ggufsmith.measure_perplexity(file.path, held_out, reference=vision_model(name)).reference_ppl
        != score.reference_ppl
    )


@pytest.mark.full
def test_the_built_in_text_goes_with_chats_about_images(vision_model, tmp_path, out):
    chats(tmp_path / "seen")
    ggufsmith.compute_imatrix(vision_model("idefics3"), out, texts=tmp_path / "seen", chunks=1)
    assert read_imatrix(out).chunks == 2


@pytest.mark.full
def test_a_job_publishes_it_and_follows_its_images(model, tmp_path):
    chats(tmp_path / "seen")
    job = 'presets = ["Q4_0"]\nchunks = 1\nmodelfile = true\ncalibration = "seen/chats.jsonl"\n'
    (path := tmp_path / "job.toml").write_text(job + '[[models]]\nsource = "Seer"\nfolder = "Renamed"\n')
    assert [(f.name, f.status) for f in ggufsmith.run_batch(path).files] == [
        ("Q4_0", "ready"),
        ("mmproj", "ready"),
    ]
    folder, name = tmp_path / "quants/Renamed", "mmproj-Renamed-F16.gguf"
    for paper in ("README.md", "SHA256SUMS", "report.json", "Renamed-Q4_0.Modelfile"):
        assert name in (folder / paper).read_text()
    assert "image-text-to-text" in (folder / "README.md").read_text()
    assert 0 < json.loads((folder / "report.json").read_text())["projector"]["error"] < 0.01
    assert read_gguf(folder / name).metadata.architecture == "clip"
    batch = ggufsmith.run_batch(path)
    assert [file.reused for file in batch.files] == [True, True]
    assert name in batch.uploads[0]
    drawing((50, 40), 99).save(tmp_path / "seen/3.png")
    assert [file.reused for file in ggufsmith.run_batch(path).files] == [False, True]


def test_generate_answers_about_an_image(model, gguf_of, tmp_path, out):
    def reply(file, seed, **options):
        drawing((50, 40), seed).save(tmp_path / "p.png")
        options |= {"images": tmp_path / "p.png", "tokens": 2, "temperature": 0.5, "repeat_penalty": 1.1}
        return ggufsmith.generate_text(file, "What?", **options).sequences[0]

    file = convert_model(model, out)
    assert reply(out, 0, mmproj=file.projector.path).probs != reply(out, 1, mmproj=file.projector.path).probs
    assert reply(model, 0).prompt_tokens > 5 * 16
    with pytest.raises(InputError, match="has no vision projector"):
        reply(out, 0)
    with pytest.raises(InputError, match="does not fit"):
        reply(gguf_of("odd"), 0, mmproj=file.projector.path)
    with pytest.raises(InputError, match="is no projector"):
        reply(out, 0, mmproj=out)
    with pytest.raises(OptionError, match="state file"):
        reply(model, 0, save_state=tmp_path / "state")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "a b.png"}, "Why?"]}]},
        [
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": "a b.png"}}, {"text": "Why?"}],
            }
        ],
        {
            "images": ["a b.png"],
            "messages": [{"role": "user", "content": [{"type": "image"}, {"text": "Why?"}]}],
        },
        {"image": ".\\a b.png ", "conversations": [{"from": "human", "value": "<image>\nWhy?"}]},
        {"Images": '["a b.png"]', "prompt": "Why?"},
    ],
)
def test_the_ways_to_name_an_image(tmp_path, record):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    [chat] = read_table(path)
    assert (chat.messages[0]["content"], chat.images) == (f"{MARK}Why?", [tmp_path / "a b.png"])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Why?", "image": "https://example.com/a.png"}, "not a file"),
        ({"prompt": "<image><image>", "image": "a.png"}, "placeholders for 2 images, and lists 1"),
        ({"prompt": [{"type": "image"}]}, "type 'image'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "placeholders for 1 images, and lists 0"),
    ],
)
def test_an_image_that_is_named_wrongly(tmp_path, record, message):
    (path := tmp_path / "chats.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"line 1, .*{message}"):
        [*read_table(path)]


def huge(data, side):
    """Only its header says so."""
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:200], "cut short or damaged"),
        (lambda data: b"Not found", "not an image"),
        (lambda data: huge(data, 9000), "more than 80,000,000 pixels"),
        (lambda data: huge(data, 90_000), "more than 80,000,000 pixels"),
    ],
)
def test_a_bad_image_is_refused_before_calibration(vision_model, tmp_path, out, monkeypatch, damage, message):
    path, image = chats(tmp_path / "seen"), tmp_path / "seen/7.png"
    image.write_bytes(damage(image.read_bytes()))
    monkeypatch.setattr("ggufsmith.runtime.sweep.Sweep.__init__", None)
    with pytest.raises(InputError, match=rf"line 8: .*7\.png .*{message}"):
        quantize_model(vision_model("idefics3"), out, calibration=path)


def test_an_image_is_read_as_it_looks(tmp_path):
    upright, exif = drawing((30, 20), 0), Image.Exif()
    exif[0x0112] = 6  # a camera that was held on its side
    upright.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert read_image(tmp_path / "turned.png").tobytes() == upright.tobytes()
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)
