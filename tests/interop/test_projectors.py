"""A kind of projector is supported when llama.cpp, transformers and our runtime agree on an image."""

import functools

import numpy as np
import pytest
import torch
import transformers
from PIL import ImageOps
from support.multimodal import (
    VISION_MODELS,
    error,
    load_as_stated,
    load_vision_model,
    our_embeddings,
    processor_of,
    their_embeddings,
    their_logits_with,
)

import ggufsmith
from ggufsmith.arch.projectors.registry import TOWERS
from ggufsmith.base.machine import Resources
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.data.chunks import TextEncoder
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.pipeline.opening import open_model
from ggufsmith.runtime.backend import open_backend
from ggufsmith.runtime.sweep import Sweep, even_batches
from ggufsmith.tokenizer.chat import IMAGES, MARK, Chat

COVERING = "idefics3", "qwen3vl", "gemma4", "qwen2.5vl"
LACKED_BY_BUILD_9222 = "gemma4-unified", "qwen4exp", "inkling2", "lfm3", "muse-glimmer"
every_kind = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in COVERING else pytest.mark.full) for name in VISION_MODELS]
)


@pytest.fixture(scope="module")
def files(vision_model, tmp_path_factory):
    """The model's and the projector's."""
    return functools.cache(
        lambda name: (
            ggufsmith.convert_model(
                vision_model(name), tmp_path_factory.mktemp(name), mmproj_type="f32"
            ).files
        )
    )


def asked(file, image, tmp_path):
    image.save(tmp_path / "image.png")
    message = {"role": "user", "content": f"Look: {MARK}What is in it?", IMAGES: [tmp_path / "image.png"]}
    encoder = TextEncoder.of(open_model(file))
    return encoder, encoder.chat(Chat([message]), prompt_reply=True)


def our_logits(source, encoder, ids):
    with open_backend(Resources(), encoder.images) as backend:
        model = backend.model(source, "f32")
        return model.head()(
            Sweep(model, even_batches(torch.tensor([ids]), model.batch_tokens)).finish("")[0]
        ).numpy()


@every_kind
def test_our_embeddings_are_transformers(vision_model, files, name):
    model = load_vision_model(vision_model(name))
    as_stated = load_as_stated(vision_model(name))
    original = open_model(vision_model(name)).projector()
    for size in (*VISION_MODELS[name].sizes, *([] if name == "pixtral" else [(37, 150), (300, 211)])):
        image = drawing(size, 0)
        expected = their_embeddings(name, model, image)
        assert error(our_embeddings(original, image), expected) < 1e-4
        if name == "muse-glimmer":
            expected = their_embeddings(name, as_stated, image)
        assert error(our_embeddings(read_gguf(files(name)[1]), image), expected) < 0.002


@pytest.mark.full
@pytest.mark.parametrize("name", VISION_MODELS)
def test_llama_cpps_embeddings_are_transformers(newest, vision_model, files, name):
    for size in VISION_MODELS[name].sizes:
        image = drawing(size, 0)
        seen = ImageOps.pad(image, (32, 32)) if name == "gemma3" else image  # a difference that it states
        expected = their_embeddings(name, load_as_stated(vision_model(name)), seen)
        assert error(newest.projected(*files(name), np.array(image)), expected) < 0.002


@every_kind
def test_our_logits_after_an_image_are_transformers(vision_model, files, tmp_path, name):
    image = drawing(VISION_MODELS[name].sizes[1], 0)
    encoder, ids = asked(files(name)[0], image, tmp_path)
    expected = their_logits_with(name, load_as_stated(vision_model(name)), ids, image)
    assert (
        error(our_logits(open_model(vision_model(name)).as_original(), encoder, ids), expected.numpy())
        < 0.002
    )
    if name == "gemma4-unified":  # whose file differs, and says so
        assert open_model(vision_model(name)).original.settings == {"whole_images": [True, True]}
        return

    options = {"tokens": 3, "ignore_eos": True, "cache_type": "f32"}
    chat = tmp_path / "chat.json"
    chat.write_text('{"image": "image.png", "prompt": "Look: <image>What is in it?"}')
    [reply] = ggufsmith.generate_text(files(name)[0], files=chat, **options).sequences
    probabilities = their_logits_with(name, load_as_stated(vision_model(name)), [*ids, *reply.ids], image)[
        -4:-1
    ].softmax(1)
    np.testing.assert_allclose(reply.probs, probabilities.amax(1), rtol=0.01)


@pytest.mark.full
@pytest.mark.parametrize("name", VISION_MODELS)
def test_llama_cpps_logits_after_an_image_are_transformers(newest, vision_model, files, tmp_path, name):
    """It puts the tokens around an image itself, so this checks ours too."""
    image = drawing(VISION_MODELS[name].sizes[0], 0)
    encoder, ids = asked(files(name)[0], image, tmp_path)
    expected = their_logits_with(name, load_as_stated(vision_model(name)), ids, image)[-1].numpy()
    if name == "gemma4-unified":
        expected = our_logits(open_model(files(name)[0]), encoder, ids)[-1]
    vocabulary = encoder.tokenizer.vocabulary
    placeholder = "\n\n{}\n\n" if name == "gemma3" else "{}"
    text = (
        f"user\nLook: {placeholder}What is in it?{vocabulary.tokens[vocabulary.special_id('eos')]}assistant\n"
    )
    assert error(newest.last_logits(*files(name), np.array(image), text), expected) < 0.005


@pytest.mark.parametrize("size", [(50, 64), (200, 20), (640, 481)])
def test_an_image_is_cut_and_labelled_as_by_the_processor(vision_model, files, tmp_path, size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(vision_model("idefics3"))
    processor = transformers.Idefics3Processor(processor_of("idefics3"), tokenizer, image_seq_len=16)
    image = drawing(size, 0)
    _, ids = asked(files("idefics3")[0], image, tmp_path)
    expected = processor(text="user\nLook: <image>What is in it?<|end|>assistant\n", images=[image])
    assert [processor.image_token_id if id < 0 else id for id in ids] == expected["input_ids"][0]


@pytest.mark.full
def test_lfm2s_tiles_are_labelled_as_by_the_processor_and_llama_cpp(newest, vision_model, files, tmp_path):
    image = drawing((320, 110), 0)
    encoder, ids = asked(files("lfm2")[0], image, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(vision_model("lfm2"))
    processor = transformers.Lfm2VlProcessor(processor_of("lfm2"), tokenizer)
    text = f"user\nLook: {{}}What is in it?{tokenizer.eos_token}assistant\n"
    [expected] = processor(text=[text.format("<image>")], images=[image])["input_ids"]
    assert tokenizer.convert_tokens_to_ids("<|img_row_1_col_3|>") in expected
    assert [processor.image_token_id if id < 0 else id for id in ids] == list(expected)
    logits = our_logits(open_model(files("lfm2")[0]), encoder, ids)[-1]
    assert error(newest.last_logits(*files("lfm2"), np.array(image), text), logits) < 0.005


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma4", "gemma4-unified"])
def test_llama_cpps_audio_embeddings_are_transformers(newest, vision_model, files, name):
    time = np.arange(25_600) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.05, len(time))
    audio = (0.3 * np.sin(2000 * time + 3000 * time**2) + noise).astype(np.float32)
    kind = (
        transformers.Gemma4AudioFeatureExtractor
        if name == "gemma4"
        else transformers.Gemma4UnifiedAudioFeatureExtractor
    )
    with torch.no_grad():
        inputs = kind()([audio], return_tensors="pt")
        expected = (
            load_vision_model(vision_model(name))
            .model.get_audio_features(**inputs, return_dict=True)
            .pooler_output
        )
    found = newest.projected(*files(name), audio)
    assert error(found, expected.reshape(-1, 256).numpy()[: len(found)]) < 0.002


@pytest.mark.full
@pytest.mark.parametrize("type", ["f16", "bf16", "q8_0"])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_llama_cpp_runs_every_type(newest, llama, vision_model, files, tmp_path, name, type):
    image = drawing(VISION_MODELS[name].sizes[0], 0)
    pixels = np.array(image)
    model, projector = ggufsmith.convert_model(vision_model(name), tmp_path, mmproj_type=type).files
    exact = newest.projected(*files(name), pixels)
    assert error(newest.projected(model, projector, pixels), exact) < 0.1
    if type == "f16" and name not in LACKED_BY_BUILD_9222:
        image.save(tmp_path / "p.png")
        options = "--image", tmp_path / "p.png", "-p", "What?", "-n", 1, "--jinja", "--no-warmup", "-t", 1
        llama.run("mtmd-cli", "-m", model, "--mmproj", projector, *options)


def test_every_tower_has_a_model():
    types = {form.model_type for form in VISION_MODELS.values()}
    assert all(types & {*tower.model_types} for tower in TOWERS)
