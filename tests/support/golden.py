"""The small models whose quantized files have golden digests.

`python -m support.golden`, run in tests/, records the digests again after a computation was changed on
purpose. Each model is stored without its matrices, which are made here from integers alone, so they depend on
no version of torch or transformers.
"""

import hashlib
import json
import lzma
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import ggufsmith
from ggufsmith.base import records
from ggufsmith.formats.source import constant_tensor
from support.chats import chat, json_lines
from support.ggufs import rewrite, stored

FOLDER = Path(__file__).parents[1] / "golden"
DIGESTS = FOLDER / "digests.json"
MODELS = "dense", "experts", "hybrid", "vision"
EFFORTS = "fast", "balanced", "best"
PRESETS = {"dense": "Q3_K_M", "experts": "IQ3_M", "hybrid": "Q4_K_M", "vision": "Q4_0"}


def random_bytes(name, shape):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(int(np.prod(shape))), np.uint8).reshape(
        shape
    )


def random_matrix(name, shape):
    """Bell-shaped values, with a deviation of about 0.036."""
    return (random_bytes(name, (4, *shape)).sum(0, dtype=np.float32) - 510) / 4096


def _fill(metadata, tensors):
    for name, tensor in tensors.items():
        if len(tensor.shape) > 1 and not tensor.read_all().any():
            tensors[name] = constant_tensor(random_matrix(name, tensor.shape))


def build(name, folder):
    """Writes a model's GGUF, and the projector of a vision model beside it."""
    for packed in FOLDER.glob(f"*{name}*.gguf.xz"):
        hollow = folder / "hollow.gguf"
        hollow.write_bytes(lzma.decompress(packed.read_bytes()))
        rewrite(hollow, folder / packed.stem, _fill)
    return folder / f"{name}.gguf"


def _image_chats(folder):
    Image.fromarray(random_bytes("image", (32, 32, 3))).save(folder / "image.png")
    question = [{"type": "image", "image": "image.png"}, {"type": "text", "text": "What is in this image?"}]
    chats = [chat(question, f"It shows {count} squares of many colours.") for count in range(24)]
    return json_lines(folder / "chats.jsonl", chats)


def outcome(name, effort, folder):
    """The digest of a quantized file's tensors, and its KL divergence."""
    calibration = _image_chats(folder) if name == "vision" else None
    options = {"preset": PRESETS[name], "effort": effort, "calibration": calibration, "device": "cpu"}
    file = ggufsmith.quantize_model(
        build(name, folder), folder / f"{effort}.gguf", chunks=3, validation_chunks=1, **options
    )
    digest = hashlib.sha256()
    for tensor, (type, data) in stored(file.path).items():
        digest.update(f"{tensor} {type.name}".encode() + data)
    return {"sha256": digest.hexdigest(), "kld": float(f"{file.validation.kld:.6g}")}


def _record():
    files = {}
    for name in MODELS:
        for effort in EFFORTS:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["GGUFSMITH_CACHE"] = folder
                files[f"{name} {effort}"] = outcome(name, effort, Path(folder))
    earlier = json.loads(DIGESTS.read_text())
    if files != earlier["files"] and earlier["cache version"] == records._METHOD:
        raise SystemExit(
            "A computation has changed. Raise _METHOD in base/records.py, so that no older result is used."
        )
    DIGESTS.write_text(json.dumps({"cache version": records._METHOD, "files": files}, indent=2) + "\n")


if __name__ == "__main__":
    _record()
