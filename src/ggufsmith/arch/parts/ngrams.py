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
TOKEN_MAP = "engram.token_map"
_WIDTH = "embedding_length_per_layer_input"


@dataclass(frozen=True)
class HashedNgrams(Part):
    """Embeddings that a layer adds to each stream, under a gate that the stream sets.

    Each length of n-gram has several heads, and each head has its own range of rows.
    """

    streams: int = 0
    multipliers: tuple[int, ...] = ()  # of the token, and of each one before it
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    def _with_hash(self, s: Settings, earlier: int = 0) -> Self:
        """The keys list the constants of `earlier` layers first."""
        length = s.count("ple.ngram_size", least=2)
        heads = (length - 1) * s.count("ple.heads_per_ngram")

        def own(key: str, count: int, least: int) -> tuple[int, ...]:
            return tuple(s.at(earlier * count + i).count(key, least=least) for i in range(count))

        return replace(
            self,
            streams=stream_count(s),
            multipliers=own(MULTIPLIERS, length, 0),
            offsets=own(OFFSETS, heads, 0),
            sizes=own(SIZES, heads, 1),
        )

    @property
    def rows(self) -> int:
        return max(map(sum, zip(self.offsets, self.sizes, strict=True)))


@dataclass(frozen=True)
class NgramInput(HashedNgrams):
    """Qwen's form, which adds a convolution of the embeddings too. No n-gram reaches back past an `end`."""

    taps: int = 0
    end: int = 0
    image: int = 0  # the id that stands for an image's tokens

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
        part = self._with_hash(s)
        end = s.count("ple.eos_token_id", least=0)
        if len(part.sizes) * s.count(_WIDTH) != s.hidden:
            raise invalid(f"{len(part.sizes)} heads of n-grams do not fill its width")
        image = s.count_or_zero("ple.image_token_id") or end
        return replace(part, taps=s.count("ple.conv_kernel"), end=end, image=image)

    def slots(self, s: Settings) -> Iterator[Slot]:
        width = self.streams * s.hidden
        yield Slot(Role.LAYER_EMBEDDING, (self.rows, s.count(_WIDTH)), padded=True)
        yield Slot(Role.NGRAM_KEY, (width, s.hidden))
        yield Slot(Role.NGRAM_VALUE, (s.hidden, s.hidden), same_input_as=Role.NGRAM_KEY)
        for role in (Role.NGRAM_NORM_KEY, Role.NGRAM_NORM_QUERY, Role.NGRAM_NORM_CONV):
            yield Slot(role, (width,))
        yield Slot(Role.NGRAM_CONV1D, (width, self.taps))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        width = self.streams * s.hidden
        yield Footprint(state=(self.taps - 1) * len(self.multipliers) * width, working=6 * width)


@dataclass(frozen=True)
class Engram(HashedNgrams):
    """DeepSeek's form, in which several layers have their rows in one table. Cheng et al., arXiv 2601.07372.

    It hashes `classes` of tokens that read alike. Before a text's start stands the class `padding`.
    """

    classes: tuple[int, ...] = ()  # of each token
    padding: int = 0
    table_rows: int = 0

    def keys(self, config: Config) -> Keys:
        layers = config.numbers("engram_layer_ids", [])
        if not layers:
            return {}
        return {
            "ple.layers": layers,
            "ple.ngram_size": config.count("engram_max_ngram_size"),
            "ple.heads_per_ngram": config.count("engram_n_heads"),
            "engram.pad_token_id": config.count_or_zero("engram_pad_token_id"),
            _WIDTH: config.count("engram_head_dim"),
        }

    def sized(self, s: Settings) -> Self | None:
        layers = s.metadata.read(s.name("ple.layers"), list, [])
        if layers != [layer for layer in range(s.layers) if layer in layers]:
            raise s.unsupported("ple.layers")
        if s.layer not in layers:
            return None
        classes = s.metadata.read(s.name(TOKEN_MAP), list)
        if len(classes) != s.vocabulary or not all(type(x) is int and x >= 0 for x in classes):
            raise invalid(f"{s.name(TOKEN_MAP)} lacks a class for some token")
        return replace(
            self._with_hash(s, layers.index(s.layer)),
            classes=tuple(classes),
            padding=s.at(s.count("engram.pad_token_id", least=0)).count(TOKEN_MAP, least=0),
            table_rows=max(self._with_hash(s, earlier).rows for earlier in range(len(layers))),
        )

    def slots(self, s: Settings) -> Iterator[Slot]:
        yield Slot(Role.LAYER_EMBEDDING, (self.table_rows, s.count(_WIDTH)), padded=True)
        yield Slot(Role.ENGRAM_KV, ((self.streams + 1) * s.hidden, len(self.sizes) * s.count(_WIDTH)))
        yield Slot(Role.ENGRAM_GATE, (self.streams, s.hidden))

    def footprints(self, s: Settings) -> Iterator[Footprint]:
        yield Footprint(state=2 * len(self.multipliers), working=4 * self.streams * s.hidden)
