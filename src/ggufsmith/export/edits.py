"""What the user changes in a model: its metadata, and the adapters that it runs with."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ggufsmith.arch.registry import family_of_gguf
from ggufsmith.base.errors import InputError, OptionError, UnsupportedError, nearest
from ggufsmith.base.inputs import StrPath, as_path, read_json, read_text, refuse_stand_in
from ggufsmith.base.options import Paths, as_paths, one_or_many, option, options_of
from ggufsmith.base.progress import log
from ggufsmith.formats.keys import required_kind, standard_kinds
from ggufsmith.formats.lora_file import with_adapter
from ggufsmith.formats.metadata import DTYPES, Kind, Metadata, Value
from ggufsmith.formats.source import WeightSource
from ggufsmith.tokenizer.vocabulary import Vocabulary
from ggufsmith.verify.soundness import Finding, examine, lacked_as_phi3

_KINDS = {"int": Kind.UINT32, "float": Kind.FLOAT32, "str": Kind.STRING} | {
    kind.name.lower(): kind for kind in DTYPES
}
_FORM = "Write it as KEY=TYPE:VALUE, where TYPE is int, float, bool or str."


def _parsed(text: str, kind: Kind) -> bool | int | float | str:
    if kind == Kind.STRING:
        return text
    if kind == Kind.BOOL:
        return bool(("false", "true").index(text.strip().lower()))
    dtype = DTYPES[kind]
    with np.errstate(over="ignore"):
        value: int | float = dtype.type(float(text) if dtype.kind == "f" else int(text)).item()
    if not math.isfinite(value):
        raise ValueError
    return value


def _assignment(metadata: Metadata, rule: str, option: str) -> tuple[str, Value]:
    """KEY=VALUE or KEY=TYPE:VALUE. A key that the model has keeps its kind, unless llama.cpp needs another.
    Only a key that is neither there nor standard needs a TYPE."""
    key, equals, text = rule.partition("=")
    key = key.strip()
    type, colon, rest = text.partition(":")
    if not (key and equals):
        raise OptionError(f"cannot read {option} {rule}", _FORM)
    stated = _KINDS.get(type.strip().lower()) if colon else None
    old = metadata.get(key)
    if old and isinstance(old.data, list):
        raise OptionError(f"{option} cannot change {key}, which is an array", "Change single values.")
    architecture = metadata.read("general.architecture", str, "unknown")
    standard = standard_kinds(architecture)
    kinds = required_kind(architecture, key), old.kind if old else None, standard.get(key), stated
    kind = next((kind for kind in kinds if kind is not None), None)
    if kind is None:
        close = nearest(key, [*metadata, *standard])[:200]
        raise OptionError(f"the model has no key {key}", f"{close} To add it: {_FORM}")
    try:
        return key, Value(kind, _parsed(rest if stated is not None else text, kind))
    except (ValueError, OverflowError):
        raise OptionError(f"{option} {rule} is no {kind.name.lower()}, as {key} must be", _FORM) from None


_NAME = "general.name"
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp's converter cuts these from the name of the checkpoint's folder, which a new name is to hide.
_PARTS_OF_NAME = "general.basename", "general.finetune"

_STRUCTURE = re.compile(
    r"general\.(architecture|type|alignment|quantization_version)|split\..*|tokenizer\.ggml\.model"
    r"|prism\.hadamard\..*"
)
_RECORDS = re.compile(r"general\.file_type|quantize\..*")
# After the architecture's prefix. Wrong sizes can still fit the tensors, which are then misread.
_SIZES = re.compile(
    r"(block|expert|expert_shared|leading_dense_block)_count|vocab_size|nextn_predict_layers|ssm\.\w+"
    r"|\w*(embedding|feed_forward)_length\w*|attention\.(head_count|(key|value)_length|\w+_rank)\w*"
    r"|rope\.dimension_count\w*"
)
# Without any other key of the model or its tokenizer, llama.cpp would take a default in silence.
_REMOVABLE = re.compile(r"rope\.scaling\.\w+|(?!bos|eos)\w+_token_id")


def _read_template(path: Path) -> str:
    """Jinja, or a JSON file that holds it as transformers saves it."""
    if path.suffix.lower() != ".json":
        refuse_stand_in(path)
        return read_text(path)
    template = read_json(path).get("chat_template")
    if not isinstance(template, str):
        raise InputError(f"{path} has no single chat_template", "Save the template alone, as a .jinja file.")
    return template


def _refuse_misreading(old: Metadata, new: Metadata, findings: Sequence[Finding]) -> None:
    """Refuses a change of metadata that would have the model misread.

    `findings` are those before the change. Sizes may change in a model that they do not fit.
    """
    prefix = f"{old.architecture}."
    repairing = any(found.check == "tensors" and found.status == "failed" for found in findings)
    for key in old | new:
        if old.get(key) == new.get(key):
            continue
        own = key.removeprefix(prefix).removeprefix("tokenizer.ggml.")
        resized = _SIZES.fullmatch(own) and not (key in old and key in new and old[key].data == new[key].data)
        if _STRUCTURE.fullmatch(key) or (resized and not repairing):
            raise OptionError(
                f"{key} says how the model is stored, and llama.cpp would misread it after a change",
                "Leave that key, or correct the checkpoint and convert it again.",
            )
        if key in new and _RECORDS.fullmatch(key):
            raise OptionError(f"{key} records how the file was made", "It can be removed, but not set.")
        if key not in new and own != key and not _REMOVABLE.fullmatch(own):
            raise OptionError(f"without {key}, llama.cpp would guess or refuse", "Set it to another value.")


def _checked(source: WeightSource, metadata: Metadata) -> WeightSource:
    """The source with that metadata, unless the metadata adds a fault.

    Those that the model has already do not stand in the way.
    """
    edited = replace(source, metadata=metadata)
    before = examine(source)
    _refuse_misreading(source.metadata, metadata, before)
    passed = {found.check for found in before if found.status in ("ok", "warning")} - {"chat template"}
    for found in examine(edited):
        if found in before:
            continue
        if found.status == "failed" or (found.status == "skipped" and found.check in passed):
            raise OptionError(f"after that change, {found.detail}", "Correct it. Nothing was written.")
        if found.status == "warning":
            log.warning(found.detail)
    return edited


def _fit_name(old: Metadata, new: Metadata) -> None:
    if old.get(_NAME) == new.get(_NAME) or "tokenizer.ggml.tokens" not in old:
        return
    name = new.read(_NAME, str, "")
    vocabulary = Vocabulary.from_metadata(old)
    if lacked_as_phi3(vocabulary):  # the old name is what is wrong
        vocabulary = replace(vocabulary, strips_after_special=False)
    fitting = vocabulary.fitting_name(name)
    if fitting != name:
        log.warning(f"the model is named {fitting!r}, since llama.cpp tokenizes by whether a name has Phi-3")
        new.put(_NAME, fitting)


def _scaled(given: StrPath) -> tuple[Path, float]:
    name, _, scale = str(given).rpartition(":")
    if not name or as_path(given).exists():
        return as_path(given), 1.0
    with suppress(ValueError):
        if math.isfinite(float(scale)):
            return as_path(name), float(scale)
    raise OptionError(
        f"--lora {given} is no file, and {scale!r} is no scale", "Write it as FILE or FILE:0.5."
    )


@dataclass
class Edits:
    """The first four are llama.cpp's options for one run, and are taken as given. The others are for a file,
    and are refused if they add a fault. `remove` is for `edit` alone."""

    title: ClassVar[str] = "Changes to the model"

    lora: Paths = option((), "Apply this LoRA adapter, in GGUF format.", "FILE[:SCALE]")
    override_kv: Sequence[str] = option(
        (), "Override a metadata key, as llama.cpp's option does.", "KEY=TYPE:VALUE"
    )
    rope_freq_base: float | None = option(None, "Override the base frequency of RoPE.", "X")
    rope_freq_scale: float | None = option(None, "Multiply RoPE's positions by this factor.", "X")
    name: str | None = option(None, "The name that programs show for the model.", "NAME")
    metadata: Sequence[str] = option((), "Set a metadata key in the file.", "KEY=[TYPE:]VALUE", flag="--set")
    chat_template: StrPath | None = option(
        None, "Replace the model's chat template with this Jinja file.", "FILE"
    )
    remove: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, value in (("base", self.rope_freq_base), ("scale", self.rope_freq_scale)):
            if value is not None and not 1e-30 < value < 1e30:
                raise OptionError(
                    f"--rope-freq-{name} is {value}, but must be a positive number", "Correct it."
                )
        self.files = as_paths(self.chat_template)
        self._adapters = [_scaled(given) for given in one_or_many(self.lora)]
        self._texts = {_TEMPLATE: _read_template(self.files[0])} if self.files else {}
        if self.name is not None:
            self._texts[_NAME] = self.name

    @property
    def sets_keys(self) -> bool:
        return bool(self.metadata or self.remove or self._texts)

    def apply(self, source: WeightSource) -> WeightSource:
        if self.sets_keys:
            source = _checked(source, self._edited(source.metadata))
        if self.override_kv or self.rope_freq_base or self.rope_freq_scale:
            source = replace(source, metadata=self._overridden(source.metadata))
            with suppress(UnsupportedError):  # which only running it need refuse
                rotates = family_of_gguf(source.metadata).check(source).rotates
                if (self.rope_freq_base or self.rope_freq_scale) and not rotates:
                    raise OptionError(
                        f"{source.label} has no rotary positions", "Drop the --rope-freq options."
                    )
        for path, scale in self._adapters:
            source = with_adapter(source, path, scale)
        return source

    def _overridden(self, old: Metadata) -> Metadata:
        new = Metadata(old)
        for rule in one_or_many(self.override_kv):
            key, new[key] = _assignment(new, rule, "--override-kv")
            if key not in old:
                log.warning(f"the model has no key {key}, so --override-kv adds it")
        prefix = f"{new.architecture}.rope."
        if self.rope_freq_base:
            new.put(prefix + "freq_base", float(self.rope_freq_base))
        if self.rope_freq_scale:
            new.put(prefix + "scaling.factor", 1 / self.rope_freq_scale)
            if new.find(prefix + "scaling.type", str) in (None, "none"):
                new.put(prefix + "scaling.type", "linear")
        return new

    def _edited(self, old: Metadata) -> Metadata:
        new = Metadata(old)
        for key in one_or_many(self.remove):
            if key not in old:
                raise OptionError(f"the model has no key {key} to remove", nearest(key, old)[:200])
            new.pop(key, None)
        for rule in one_or_many(self.metadata):
            key, new[key] = _assignment(new, rule, "--set")
            if key in self._texts:
                raise OptionError(f"{key} is given twice: by --set, and by its own option", "Drop one.")
        for key, text in self._texts.items():
            new.put(key, text)
        for key, value in new.items():
            if value is not old.get(key) and re.search("[\ud800-\udfff]", f"{key}{value.data}"):
                raise OptionError(
                    f"the text given for {key!a} is not UTF-8", "Check the terminal's encoding."
                )
        if old.get(_NAME) != new.get(_NAME):
            for key in _PARTS_OF_NAME:
                if key in new and new[key] is old.get(key):
                    del new[key]
        _fit_name(old, new)
        return new


FILE_EDITS = options_of(Edits, only=("name", "metadata", "chat_template"))
