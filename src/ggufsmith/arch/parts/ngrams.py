"""Embeddings of a token together with those just before it, in a table that is read by a hash."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from ggufsmith.arch.config import Config, Keys
from ggufsmith.arch.parts.base import Footprint, Part, Slot
from ggufsmith.arch.parts.hyper import stream_count
from ggufsmith.arch.settings import Settings, invalid
from ggufsmith.formats.roles import Role

MULTIPLIERS = "ple.layer_multipliers"
OFFSETS = "ple.head_offsets"
SIZES = "ple.head_vocab_sizes"
_WIDTH = "embedding_length_per_layer_input"


@dataclass(frozen=True)
class NgramInput(Part):
    """Hashed n-gram embeddings, which one layer adds to each stream.

    The stream gates the embeddings, and a convolution of them is added too. Each length of n-gram has several
    heads, and each head has its own range of rows. No n-gram reaches back past an `end` token.
    """

    streams: int = 0
    taps: int = 0
    end: int = 0
    image: int = 0  # the id that stands for an image's tokens
    multipliers: tuple[int, ...] = ()  # of the token, and of each one before it
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    def keys(self, config: Config) -> Keys:
        layers = config.numbers("ple_layer_ids", [])
        if not layers:
            return {}
        if len(set(layers)) > 1:
            raise config.unsupported("ple_layer_ids", "llama.cpp has n-gram embeddings in only one layer.")
        length = config.count("ngram_size")
        heads = config.count("heads_per_ngram")
        if length < 2:
            raise config.invalid("ngram_size", "at least 2")
        ends = config.plus({"ends": e if isinstance(e := config.values.get("eos_token_id"), list) else [e]})
        image = config.count_or_zero("image_token_id")
        return {
            "ple.layers": [int(layers[0]) - 1],
            "ple.ngram_size": length,
            "ple.heads_per_ngram": heads,
            "ple.conv_kernel": config.count("ple_conv_kernel_size"),
            "ple.eos_token_id": int(replace(ends, spellings={"ends": "eos_token_id"}).numbers("ends")[0]),
            **({"ple.image_token_id": image} if image else {}),
            _WIDTH: config.one_of("ple_embed_dim", config.count("hidden_size")) // (length - 1) // heads,
        }

    def sized(self, s: Settings) -> Self | None:
        if s.layer not in s.metadata.read(s.name("ple.layers"), list, []):
            return None
        length = s.count("ple.ngram_size", least=2)
        end = s.count("ple.eos_token_id", least=0)
        heads = (length - 1) * s.count("ple.heads_per_ngram")
        if heads * s.count(_WIDTH) != s.hidden:
            raise invalid(f"{heads} heads of n-grams do not fill its width")
        return replace(
            self,
            streams=stream_count(s),
            taps=s.count("ple.conv_kernel"),
            end=end,
            image=s.count_or_zero("ple.image_token_id") or end,
            multipliers=tuple(s.at(i).count(MULTIPLIERS, least=0) for i in range(length)),
            offsets=tuple(s.at(head).count(OFFSETS, least=0) for head in range(heads)),
            sizes=tuple(s.at(head).count(SIZES) for head in range(heads)),
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        rows = max(map(sum, zip(self.offsets, self.sizes, strict=True)))
        width = self.streams * s.hidden
        yield Slot(Role.LAYER_EMBEDDING, (rows, s.count(_WIDTH)), padded=True)
        yield Slot(Role.NGRAM_KEY, (width, s.hidden))
        yield Slot(Role.NGRAM_VALUE, (s.hidden, s.hidden), same_input_as=Role.NGRAM_KEY)
        for role in (Role.NGRAM_NORM_KEY, Role.NGRAM_NORM_QUERY, Role.NGRAM_NORM_CONV):
            yield Slot(role, (width,))
        yield Slot(Role.NGRAM_CONV1D, (width, self.taps))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        width = self.streams * s.hidden
        yield Footprint(state=(self.taps - 1) * len(self.multipliers) * width, working=6 * width)
