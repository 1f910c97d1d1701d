"""Whatever key a projector has, our runtime gives the newest llama.cpp's embeddings, or refuses the file."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.gguf_keys import ChangingFile, keys_read, projector_keys
from support.multimodal import VISION_MODELS
from support.newest import Refused

import ggufsmith
from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.data.built_in.drawings import drawing
from ggufsmith.data.images import Images, pixels_of
from ggufsmith.formats.gguf_reader import read_gguf
from ggufsmith.formats.metadata import Kind, Value
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.runtime.layers.vision import VisionTower

pytestmark = pytest.mark.full

VALUES = {
    Kind.UINT32: [1, 2],
    Kind.FLOAT32: [0.5],
    Kind.BOOL: [False, True],
    Kind.STRING: ["bilinear", "lanczos"],
    Kind.INT32: [[0], [1]],
}


def views_of(projector, image):
    tower = vision_tower(projector)
    return tower.sizing.views(tower.check(projector), image.size)


def our_embeddings(model, projector, image):
    Images(replace(read_gguf(model), projector=lambda: projector)).require_projector()
    run = VisionTower(projector, CpuOps(1, False))
    pixels = [pixels_of(image, view, vision_tower(projector)) for view in views_of(projector, image)]
    return torch.cat([*map(run, pixels)]).numpy()


def is_close(found, expected):
    return found.shape == expected.shape and np.linalg.norm(found - expected) < 0.002 * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("name", VISION_MODELS)
def test_each_key_of_a_projector_is_obeyed_or_refused(newest, vision_model, tmp_path, out, name):
    model, projector = ggufsmith.convert_model(vision_model(name), tmp_path, mmproj_type="f32").files
    file = ChangingFile(projector, out)
    image = drawing(VISION_MODELS[name].sizes[0], 0)

    def theirs(changes):
        return newest.projected(model, file.write(changes), np.array(image))

    def complaint(changes):
        try:
            return None if np.array_equal(theirs(changes), usual) else ""
        except Refused:
            return ""

    usual = theirs({})
    assert is_close(our_embeddings(model, file.source, image), usual)
    read = keys_read(projector_keys(), file.source.metadata, complaint)
    assert read - file.source.metadata.keys(), "the search found no optional key"
    faults = []
    for key in sorted(read):
        stated = file.source.metadata.get(key)
        values = [Value(kind, data) for kind in VALUES for data in VALUES[kind]]
        for value in [None] * bool(stated) + [x for x in values if not stated or x.kind == stated.kind]:
            changed = replace(file.source, metadata=file.metadata({key: value}))
            try:
                if views_of(changed, image) != views_of(file.source, image):
                    continue  # we obey it, and a stated difference says that llama.cpp scales in its own way
                expected = theirs({key: value})
                found = our_embeddings(model, changed, image)
            except (Refused, ggufsmith.GgufsmithError):
                continue
            if np.isfinite(expected).all() and not is_close(found, expected):
                faults.append(f"{key} = {value and value.data}")
    assert not faults, "\n".join(faults)
