"""The steps that a projector's tower is made of. Each takes a grid of vectors, and gives one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ggufsmith.arch.config import MOST_LAYERS, Config, Keys
from ggufsmith.arch.projectors.windows import WINDOW_PERIOD, Windows
from ggufsmith.arch.settings import Settings, Wanted, invalid

BOUNDS = "input_min", "input_max", "output_min", "output_max"
_MERGER = "merger_length"
CLASS_TOKEN = "v.class_embd", "v.class_position_embd.weight"
_KV_HEADS = "attention.head_count_kv"
_TANH_GELU = "gelu_pytorch_tanh", "gelu_new", "gelu_fast"


@dataclass(frozen=True)
class TowerSettings(Settings):
    """A tower's metadata. Keys are without the tower's prefix, unless they start with a dot."""

    modality: str = "vision"
    merge_key: str = ""
    usual_merge: int | None = None
    merged_size: bool = False

    def name(self, key: str) -> str:
        return f"clip{key}" if key.startswith(".") else f"clip.{self.modality}.{key}"

    def holds(self, name: str, wanted: Wanted) -> bool:
        return wanted if isinstance(wanted, bool) else self.present(name, wanted, 0)

    @property
    def depth(self) -> int:
        blocks = self.count_or_zero("block_count")
        if blocks > MOST_LAYERS:
            raise invalid(f"its tower has {blocks} layers")
        return blocks

    @property
    def patch(self) -> int:
        return self.count("patch_size")

    @property
    def side(self) -> int:
        """The side, in patches, of the square that the tower was trained on."""
        unit = self.patch * (self.merge if self.merged_size else 1)
        return self.count("image_size", least=unit) // unit

    @property
    def merge(self) -> int:
        """How many patches along each axis become one token."""
        return self.count(self.merge_key, self.usual_merge)

    @property
    def heads(self) -> int:
        return self.count("attention.head_count")

    @property
    def text_width(self) -> int:
        return self.count("projection_dim")


@dataclass(frozen=True)
class TowerSlot:
    """A tensor that a tower needs. `name` is without its suffix, unless the tensor is `bare`.

    A `clamped` matrix has bounds for its inputs and outputs. Only a matrix that is `multiplied` may have
    another type than float32, and it cannot be quantized if it is `transposed` first.
    """

    name: str
    shape: tuple[int, ...]
    bias: Wanted = False
    clamped: Wanted = False
    multiplied: bool = False
    transposed: bool = False
    bare: bool = False

    @property
    def weight(self) -> str:
        return self.name if self.bare else f"{self.name}.weight"

    def tensors(self, s: TowerSettings) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield self.weight, self.shape
        bias = f"{self.name}.bias"
        if s.holds(bias, self.bias):
            yield bias, self.shape[:1]
        names = (f"{self.name}.{bound}" for bound in BOUNDS)
        yield from ((name, (1,)) for name in names if s.holds(name, self.clamped))


@dataclass(frozen=True)
class TowerStep:
    """One step of a tower, from [rows, columns, width] to another such grid."""

    def keys(self, config: Config) -> Keys:
        return {}

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        """The step's tensors, for input vectors of that width."""
        return iter(())

    def width(self, s: TowerSettings, width: int) -> int:
        """The width of the step's output vectors."""
        return width


def slots_of(steps: Sequence[TowerStep], s: TowerSettings, width: int) -> Iterator[TowerSlot]:
    for step in steps:
        yield from step.slots(s, width)
        width = step.width(s, width)


@dataclass(frozen=True)
class Patches(TowerStep):
    """The patch embedding, with a kernel for each of a still image's `frames`.

    `signed` pixels run from -1 to 1.
    """

    bias: bool = False
    frames: int = 1
    signed: bool = False

    @property
    def kernels(self) -> list[str]:
        return ["v.patch_embd.weight", *(f"v.patch_embd.weight.{frame}" for frame in range(1, self.frames))]

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        shape = s.hidden, 3, s.patch, s.patch
        yield TowerSlot("v.patch_embd", shape, self.bias)
        yield from (TowerSlot(name, shape, bare=True) for name in self.kernels[1:])

    def width(self, s: TowerSettings, width: int) -> int:
        return s.hidden


@dataclass(frozen=True)
class Positions(TowerStep):
    """Learned position embeddings, from a square that is resized to the grid, or a table for each of two
    `axes`.

    The `filter` "corners" is bilinear, and aligns the centres of the corner patches. The others align the
    edges of the square. A `flat` square is stored as a matrix. If `swapped`, the square is resized to the
    transposed grid, whose embeddings the patches then take in turn.
    """

    axes: bool = False
    filter: Literal["corners", "bilinear", "antialiased", "bicubic"] = "corners"
    flat: bool = True
    swapped: bool = False

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        if self.axes:
            yield TowerSlot("v.position_embd", (2, s.count_or_zero("position_count"), width))
        else:
            yield TowerSlot("v.position_embd", (s.side**2, width) if self.flat else (s.side, s.side, width))

    def keys(self, config: Config) -> Keys:
        return {"position_count": config.count("position_embedding_size")} if self.axes else {}


@dataclass(frozen=True)
class TowerNorm(TowerStep):
    """A norm, which has no weight unless it has a name. A `centered` norm has a bias too."""

    name: str = ""
    centered: bool = False
    epsilon: float = 0
    wanted: Wanted = True

    def is_present(self, s: TowerSettings) -> bool:
        return s.holds(f"{self.name}.weight", self.wanted)

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        if self.name and self.is_present(s):
            yield TowerSlot(self.name, (width,), self.centered)


@dataclass(frozen=True)
class Merge(TowerStep):
    """The joining of each square of adjacent vectors into one vector.

    The values of each vector stay together or, `by_channel`, those of each channel. With `pixels`, the input
    is pixels, and a square spans that many patches.
    """

    by_channel: bool = False
    pixels: bool = False

    def side(self, s: TowerSettings) -> int:
        return s.merge * (s.patch if self.pixels else 1)

    def width(self, s: TowerSettings, width: int) -> int:
        return width * self.side(s) ** 2


@dataclass(frozen=True)
class Pool(TowerStep):
    """The mean of each square of adjacent vectors, times the root of their width if `root_scaled`."""

    root_scaled: bool = False


@dataclass(frozen=True)
class Dense(TowerStep):
    """A linear map to the text model's width, the tower's, its own or the same.

    A `transposed` matrix is stored as [inputs, outputs].
    """

    name: str
    to: Literal["text", "tower", "own", "same"] = "text"
    bias: Wanted = False
    transposed: bool = False

    def keys(self, config: Config) -> Keys:
        return {_MERGER: config.count("projection_hidden_dim")} if self.to == "own" else {}

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        shape = (width, self.width(s, width)) if self.transposed else (self.width(s, width), width)
        yield TowerSlot(self.name, shape, self.bias, multiplied=True, transposed=self.transposed)

    def width(self, s: TowerSettings, width: int) -> int:
        widths = {"text": s.text_width, "tower": s.hidden, "own": s.count_or_zero(_MERGER), "same": width}
        return widths[self.to]


@dataclass(frozen=True)
class Gelu(TowerStep):
    """GELU, in its tanh form in llama.cpp, and exact in an original model."""


@dataclass(frozen=True)
class Standardize(TowerStep):
    """Subtracts a bias and multiplies by a scale, if the tower has those."""

    names = "v.std_bias", "v.std_scale"

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        if s.holds(self.names[0], "standardize"):
            yield from (TowerSlot(name, (width,), bare=True) for name in self.names)


@dataclass(frozen=True)
class RowBreaks(TowerStep):
    """Puts a token's embedding between the rows."""

    name = "v.token_embd.img_break"

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        yield TowerSlot(self.name, (width,), bare=True)


@dataclass(frozen=True)
class GridRope:
    """2D RoPE: half of a head's pairs are rotated by a patch's row, and the others by its column.

    The column's pairs come first if `columns_first`. A value's partner is adjacent ("interleaved"), or lies a
    "half" or a "quarter" of the head on. If `staggered`, the second axis has the frequencies between those of
    the first.
    """

    partner: Literal["interleaved", "half", "quarter"]
    base: float = 10000
    columns_first: bool = False
    staggered: bool = False


def convolution_flag(layer: int) -> str:
    """The flag that a config derives for a layer which has a convolution in place of attention."""
    return f"layer_{layer}_is_convolved"


@dataclass(frozen=True)
class Blocks(TowerStep):
    """Transformer layers in which all patches attend to each other, or those within `windows`.

    `classic` layers have layer norms, biases and no gate. A `sandwich` norms queries, keys, values and each
    sublayer's result, and does not scale its scores. `classed` layers begin with a class token and a norm of
    all tokens, drop that token at the end, and scale each sublayer's result.

    `biased` layers have biases, with RMS norms and a gate. In `hybrid` layers, attention has grouped heads
    and norms its queries and keys, or a gated 3 x 3 convolution takes its place.

    After some layers the states also go through a `branch`, whose results follow the tower's own. The
    branch's names have `{}` for the layer.
    """

    classic: bool = False
    fused: bool = False
    sandwich: bool = False
    classed: bool = False
    biased: bool = False
    hybrid: bool = False
    always_gelu: bool = False  # llama.cpp ignores the keys that name another activation
    rope: GridRope | None = None
    windows: Windows | None = None
    branch: tuple[TowerStep, ...] = ()
    inner_key: str = ""  # our own key for the MLP's width, where other converters misstate the usual one

    def keys(self, config: Config) -> Keys:
        if not self.hybrid:
            config.one_of("num_key_value_heads", config.heads)
        if config.heads * config.head_dim != config.count("hidden_size"):
            raise config.unsupported("head_dim", "llama.cpp needs a tower's heads to fill hidden_size.")
        if self.rope:
            rope = Config(config.label, {**config.values, **config.section("rope_parameters")})
            rope.one_of("rope_theta", self.rope.base)
        others = () if self.always_gelu else ("silu", "quick_gelu")
        activation = config.one_of("hidden_act", *_TANH_GELU, "gelu", *others)
        keys = {
            "block_count": config.layers,
            "feed_forward_length": config.count("intermediate_size"),
            "attention.head_count": config.heads,
            ".use_silu" if activation == "silu" else ".use_gelu": activation != "quick_gelu",
            **(self.windows.keys(config) if self.windows else {}),
        }
        if self.hybrid:
            keys[_KV_HEADS] = config.kv_heads
        if self.inner_key:
            keys[self.inner_key] = config.count("intermediate_size")
        if not self.branch:
            return keys
        layers = config.numbers("deepstack_visual_indexes")
        if layers != sorted({*layers} & {*range(config.layers)}):
            raise config.invalid("deepstack_visual_indexes", "a rising list of the tower's layers")
        return {**keys, "is_deepstack_layers": [layer in layers for layer in range(config.layers)]}

    def branching(self, s: TowerSettings) -> list[int]:
        marks = s.metadata.read(s.name("is_deepstack_layers"), list, []) if self.branch else []
        return [layer for layer, mark in enumerate(marks) if mark]

    def kv_heads(self, s: TowerSettings) -> int:
        return s.count(_KV_HEADS) if self.hybrid else s.heads

    def is_convolved(self, s: TowerSettings, layer: int) -> bool:
        return self.hybrid and s.holds(f"v.blk.{layer}.conv2d_in_proj.weight", convolution_flag(layer))

    def _matrices(self, s: TowerSettings, layer: int, width: int) -> dict[str, tuple[int, int]]:
        kv_width = width // s.heads * self.kv_heads(s)
        if self.is_convolved(s, layer):
            mixer = {"conv2d_in_proj": 3 * width, "conv2d_out_proj": width}
        elif self.fused:
            mixer = {"attn_qkv": 3 * width, "attn_out": width}
        else:
            mixer = {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width, "attn_out": width}
        inner = s.count_or_zero(self.inner_key) if self.inner_key else s.count("feed_forward_length")
        matrices = {name: (rows, width) for name, rows in mixer.items()}
        matrices |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
        if not self.classic:
            matrices["ffn_gate"] = inner, width
        return matrices

    def _layer_slots(self, s: TowerSettings, layer: int, width: int) -> Iterator[TowerSlot]:
        prefix = f"v.blk.{layer}."
        if self.classed:
            yield from (TowerSlot(prefix + name, (width,)) for name in ("ls1", "ls2"))
        for name, shape in self._matrices(s, layer, width).items():
            bias = self.classic or self.biased
            yield TowerSlot(prefix + name, shape, bias, "use_clipped_linears", multiplied=True)
        norms = {"ln1": width, "ln2": width}
        if self.sandwich:
            norms |= {"attn_post_norm": width, "ffn_post_norm": width}
        if self.is_convolved(s, layer):
            yield TowerSlot(f"{prefix}conv2d_spatial", (width, 1, 3, 3))
        elif self.sandwich or self.hybrid:
            norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), width // s.heads)
        yield from (TowerSlot(prefix + name, (size,), self.classic) for name, size in norms.items())

    def slots(self, s: TowerSettings, width: int) -> Iterator[TowerSlot]:
        if width % s.heads or s.heads % self.kv_heads(s) or (self.rope and width // s.heads % 4):
            raise invalid(f"a tower of the width {width} cannot have {s.heads} heads")
        if not self.windows:
            s.refuse(WINDOW_PERIOD, unless=0)
        if self.classed:
            yield from (TowerSlot(name, (width,), bare=True) for name in CLASS_TOKEN)
            yield TowerSlot("v.pre_ln", (width,), bias=True)
        for layer in range(s.depth):
            yield from self._layer_slots(s, layer, width)
        for layer in self.branching(s):
            yield from (replace(x, name=x.name.format(layer)) for x in slots_of(self.branch, s, width))
