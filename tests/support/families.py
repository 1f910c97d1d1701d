"""The family of a tiny model."""

from ggufsmith.arch.config import Config
from ggufsmith.arch.multimodal import text_config
from ggufsmith.arch.registry import family_of_config
from support.models import MODELS
from support.older import OLDER


def family_of(name):
    if name in OLDER:
        return family_of_config(text_config(Config(name, OLDER[name].config)))
    return family_of_config(Config(name, {"model_type": MODELS[name][0], **MODELS[name][2]}))
