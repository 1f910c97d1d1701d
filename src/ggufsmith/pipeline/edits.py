"""Changes to the metadata that a file is written with."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.base.errors import InputError, OptionError, nearest
from ggufsmith.base.inputs import StrPath, as_path, read_json, read_text, refuse_stand_in
from ggufsmith.base.progress import log
from ggufsmith.formats.metadata import Metadata
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.assignments import assignment
from ggufsmith.pipeline.options import one_or_many
from ggufsmith.pipeline.verifying.soundness import Finding, examine, lacked_as_phi3
from ggufsmith.tokenizer.vocabulary import Vocabulary

_NAME, _TEMPLATE = "general.name", "tokenizer.chat_template"

_STRUCTURE = re.compile(
    r"general\.(architecture|type|alignment|quantization_version)|split\..*|tokenizer\.ggml\.model"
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
    if not isinstance(template := read_json(path).get("chat_template"), str):
        raise InputError(f"{path} has no single chat_template", "Save the template alone, as a .jinja file.")
    return template


def _refuse_misreading(old: Metadata, new: Metadata, findings: Sequence[Finding]) -> None:
    """`findings` are those before the change. Sizes may change in a model that they do not fit."""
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


def _fit_name(old: Metadata, new: Metadata) -> None:
    if old.get(_NAME) == new.get(_NAME) or "tokenizer.ggml.tokens" not in old:
        return
    name = new.read(_NAME, str, "")
    vocabulary = Vocabulary.from_metadata(old)
    if lacked_as_phi3(vocabulary):  # the old name is what is wrong
        vocabulary = replace(vocabulary, strips_after_special=False)
    if (fitting := vocabulary.fitting_name(name)) != name:
        log.warning(f"the model is named {fitting!r}, since llama.cpp tokenizes by whether a name has Phi-3")
        new.put(_NAME, fitting)


@dataclass(frozen=True)
class Edits:
    """`files` are those that were read for them."""

    rules: Sequence[str]
    removed: Sequence[str]
    texts: dict[str, str]
    files: tuple[Path, ...]

    @classmethod
    def of(
        cls, name: str | None, rules: Sequence[str], template: StrPath | None, removed: Sequence[str] = ()
    ) -> "Edits":
        files = () if template is None else (as_path(template),)
        texts = {_TEMPLATE: _read_template(files[0])} if files else {}
        return cls(
            one_or_many(rules), one_or_many(removed), texts | ({} if name is None else {_NAME: name}), files
        )

    def __bool__(self) -> bool:
        return bool(self.rules or self.removed or self.texts)

    def _edited(self, old: Metadata) -> Metadata:
        new = Metadata(old)
        for key in self.removed:
            if key not in old:
                raise OptionError(f"the model has no key {key} to remove", nearest(key, old)[:200])
            new.pop(key, None)
        for rule in self.rules:
            key, new[key] = assignment(new, rule, "--set")
            if key in self.texts:
                raise OptionError(f"{key} is given twice: by --set, and by its own option", "Drop one.")
        for key, text in self.texts.items():
            new.put(key, text)
        for key, value in new.items():
            if value is not old.get(key) and re.search("[\ud800-\udfff]", f"{key}{value.data}"):
                raise OptionError(
                    f"the text given for {key!a} is not UTF-8", "Check the terminal's encoding."
                )
        _fit_name(old, new)
        return new

    def apply(self, source: WeightSource) -> WeightSource:
        """Refuses a change that adds a fault. Those that the model has already do not stand in the way."""
        if not self:
            return source
        edited, before = replace(source, metadata=self._edited(source.metadata)), examine(source)
        _refuse_misreading(source.metadata, edited.metadata, before)
        sound = {found.check for found in before if found.status in ("ok", "warning")} - {"chat template"}
        for found in examine(edited):
            if found in before:
                continue
            if found.status == "failed" or (found.status == "skipped" and found.check in sound):
                raise OptionError(f"after that change, {found.detail}", "Correct it. Nothing was written.")
            if found.status == "warning":
                log.warning(found.detail)
        return edited
