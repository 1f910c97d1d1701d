"""Calibrates a model that sees with images and with text alone, and scores both on held-out chats about
images. docs/reference/vision.md has the method."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from harness import heading, row
from huggingface_hub import snapshot_download
from PIL import Image

import ggufsmith

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "Describe this image.", "What colours and shapes do you see?", "Where might this be, and why?"


def with_longest_edge(folder, pixels):
    """A copy of the model that scales each image to that size, and not to 2,048. At 512 it has 64 tokens."""
    files = ["*.json", "*.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(MODEL, allow_patterns=files), folder)
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"longest_edge": pixels}}))
    return folder


def write_chats(model, photos, crops, folder):
    """Each question about each random crop, with the model's own reply."""
    folder.mkdir()
    random, records = np.random.default_rng(0), []
    for number in range(crops):
        photo = Image.open(photos[number % len(photos)]).convert("RGB")
        size = np.array(photo.size) * random.uniform(0.6, 1)
        corner = (photo.size - size) * random.random(2)
        photo.crop((*corner, *corner + size)).save(folder / f"{number}.png")
        records += [{"image": f"{number}.png", "prompt": question} for question in QUESTIONS]
    (path := folder / "chats.json").write_text(json.dumps(records))
    replies = ggufsmith.generate_text(model, files=path, tokens=64, temperature=0.7).sequences
    chats = [
        record | {"completion": reply.text.strip()} for record, reply in zip(records, replies, strict=True)
    ]
    path.write_text(json.dumps(chats))
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder; every other photo is held out")
    photos = sorted(parser.parse_args().photos.iterdir())
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        model = with_longest_edge(work / "model", 512)
        seen = write_chats(model, photos[::2], 24, work / "seen")
        held_out = write_chats(model, photos[1::2], 12, work / "held-out")
        heading("Held-out chats about images", "calibration", "KL divergence", "same top token")
        for label, calibration in (("built-in text", None), ("chats with images", seen)):
            # With a text to validate on, no chat is held out of the calibration.
            options = {"calibration": calibration, "text": held_out, "validation_chunks": 1, "force": True}
            file = ggufsmith.quantize_model(model, work, **options)
            score = ggufsmith.measure_perplexity(file.path, held_out, reference=model)
            figures = f"{score.kld:.4f} ± {score.kld_error:.4f}", f"{score.same_top:.1%} of {score.tokens}"
            row(label, *figures)


if __name__ == "__main__":
    main()
