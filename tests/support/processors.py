"""transformers' image processors that need torchvision, with Pillow and torch in its place.

The choice of sizes, the cutting and the order of pixels remain transformers' own.
"""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from transformers import image_processing_backends

_TORCHVISION = "torchvision", "torchvision.transforms", "torchvision.transforms.v2"


class _WithoutTorchvision(image_processing_backends.TorchvisionBackend):
    def resize(self, image, size, resample=None, **options):
        images = [Image.fromarray(x.permute(1, 2, 0).numpy()) for x in image]
        images = [x.resize((size.width, x.height), resample) for x in images]  # torchvision's order
        resized = np.stack([x.resize((size.width, size.height), resample) for x in images])
        return torch.from_numpy(resized).permute(0, 3, 1, 2).contiguous()

    def pad(self, images, pad_size):
        height, width = images.shape[-2:]
        return torch.nn.functional.pad(images, (0, pad_size.width - width, 0, pad_size.height - height))

    def normalize(self, image, mean, std, **options):
        return (image - mean[:, None, None]) / std[:, None, None]


def torchvision_processor(model_type, name):
    """The class of that name. Its module imports torchvision only for annotations."""
    absent = [module for module in _TORCHVISION if module not in sys.modules]
    stand_in = SimpleNamespace(functional=SimpleNamespace(InterpolationMode=int))
    sys.modules.update(dict.fromkeys(absent, stand_in))
    try:
        module = importlib.import_module(f"transformers.models.{model_type}.image_processing_{model_type}")
    finally:
        for each in absent:
            del sys.modules[each]
    return type(name, (getattr(module, name), _WithoutTorchvision), {})
