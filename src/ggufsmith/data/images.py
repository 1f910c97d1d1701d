"""From the images of a chat to ids among its tokens, and from those back to pixels."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from ggufsmith.arch.projectors.registry import vision_tower
from ggufsmith.arch.projectors.sizing import View
from ggufsmith.arch.projectors.steps import TowerSettings
from ggufsmith.arch.projectors.tower import Tower
from ggufsmith.base.arrays import Floats
from ggufsmith.base.errors import InputError
from ggufsmith.base.records import key_of
from ggufsmith.cache.keys import source_key
from ggufsmith.data.image_files import image_digest, read_image
from ggufsmith.formats.image_ids import VIEWS, image_id
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.chat import Chat, ImageSource

if TYPE_CHECKING:
    from PIL.Image import Image

Piece = str | list[int]


def pixels_of(image: "Image", view: View, tower: Tower) -> Floats:
    """[height, width, 3], from 0 to 1."""
    from PIL.Image import Resampling

    resampling = Resampling[view.filter or tower.sizing.filter]
    for size in view.sizes:
        if tower.sizing.width_first:
            image = image.resize((size[0], image.height), resampling)
        image = image.resize(size, resampling)
    pixels = np.array(image.crop(view.box), np.float32)
    left, top = (view.box or (0, 0))[:2]
    pixels[image.height - top :] = pixels[:, image.width - left :] = view.fill
    return pixels / np.float32(255)


class Images:
    """The images that a model has been given. Its projector is opened for the first image."""

    def __init__(self, model: WeightSource) -> None:
        self._model = model
        self._read = lru_cache(1)(read_image)
        self._views: dict[int, tuple[ImageSource, View]] = {}
        self._pieces: dict[ImageSource, list[Piece]] = {}

    @cached_property
    def projector(self) -> WeightSource:
        if not self._model.projector:
            raise InputError(
                f"there is an image, and {self._model.label} has no vision projector",
                "A GGUF needs its mmproj-<Model>-<TYPE>.gguf beside it, or --mmproj. "
                "If the model takes no images, leave them out.",
            )
        return self._model.projector()

    @cached_property
    def _tower(self) -> Tower:
        return vision_tower(self.projector)

    @cached_property
    def _settings(self) -> TowerSettings:
        s = self._tower.check(self.projector)
        metadata = self._model.metadata
        width, branches = (
            metadata.read(f"{metadata.architecture}.{key}", int, 0)
            for key in ("embedding_length", "n_deepstack_layers")
        )
        if (s.text_width, self._tower.branches(s)) != (width, branches):
            raise InputError(
                f"{self.projector.label} does not fit {self._model.label}", "Give that model's own."
            )
        return s

    @cached_property
    def _key(self) -> str:
        return source_key(self.projector)

    def require_projector(self) -> None:
        """Refuses a model that has no projector that fits it."""
        _ = self._settings

    def pixels(self, view: int) -> Floats:
        image, cut = self._views[view]
        return pixels_of(self._read(image), cut, self._tower)

    def columns(self, view: int) -> int:
        return 1 + max(column for _, column in self._tower.grid(self._settings, *self._views[view][1].size))

    def _of(self, image: ImageSource) -> list[Piece]:
        if image not in self._pieces:
            tower = self._tower
            pieces = list[Piece]()
            digest = image_digest(image)
            for index, view in enumerate(tower.sizing.views(self._settings, self._read(image).size)):
                number = int(key_of(self._key, digest, index), 16) % VIEWS
                grid = tower.grid(self._settings, *view.size)
                self._views[number] = image, view
                pieces += [view.label, [image_id(number, *place) for place in grid]]
            self._pieces[image] = [tower.framing.opening, *pieces, tower.framing.closing]
        return self._pieces[image]

    def encode(self, chat: Chat, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a chat that has images. `text` is the chat as its template prints it."""
        try:
            placeholder = self._tower.framing.placeholder
            first, *others = text.split(placeholder)
            if len(others) != len(chat.images):
                raise InputError(
                    f"the chat has {len(chat.images)} images, "
                    f"and its template prints {len(others)} {placeholder}",
                    f"Take {placeholder} out of the chat's text, or give a template that prints images.",
                )
            pieces = [
                piece
                for image, after in zip(chat.images, others, strict=True)
                for piece in (*self._of(image), after)
            ]
        except InputError as error:
            raise InputError(
                f"{chat.place}: {error.message}" if chat.place else error.message, error.hint
            ) from error
        ids: list[int] = []
        waiting = first
        for piece in pieces:
            if isinstance(piece, str):
                waiting += piece
            else:
                ids += encode(waiting) + piece
                waiting = ""
        return ids + encode(waiting)
