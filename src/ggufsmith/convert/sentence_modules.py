"""The files in which sentence-transformers describes what surrounds a model."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, parse_json, read_json, read_text
from ggufsmith.formats.original import Difference

_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_INPUTS = "sentence_bert_config.json"
SENTENCE_FILES = (
    _MODULES,
    _SETTINGS,
    _INPUTS,
    *(f"*_{x}/config.json" for x in ("Pooling", "Dense", "LogitScore")),
)


def _optional(path: Path) -> Config:
    return Config(str(path), read_json(path) if path.exists() else {})


@dataclass(frozen=True)
class Module:
    """One step of a model, by its class in sentence-transformers."""

    kind: str
    folder: Path

    def config(self) -> Config:
        path = self.folder / "config.json"
        return Config(str(path), read_json(path))


def _read_modules(folder: Path) -> list[Module]:
    path = folder / _MODULES
    if not path.exists():
        pooling = folder / "1_Pooling"
        return [Module("Pooling", pooling)] if (pooling / "config.json").exists() else []
    modules: Any = parse_json(read_text(path), str(path), DOWNLOAD_AGAIN)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise InputError(f"{path} is not a list of modules", DOWNLOAD_AGAIN)
    return [
        Module(str(module.get("type")).rpartition(".")[2], folder / Path(str(module.get("path", ""))).name)
        for module in modules
    ]


@dataclass(frozen=True)
class SentenceModules:
    """The sentence-transformers files of a folder.

    `settings` are the whole model's, and `inputs` its first module's. Both are empty for a checkpoint that
    sentence-transformers did not save.
    """

    folder: Path
    modules: list[Module]
    settings: Config
    inputs: Config

    @classmethod
    def read(cls, folder: Path) -> "SentenceModules":
        return cls(folder, _read_modules(folder), _optional(folder / _SETTINGS), _optional(folder / _INPUTS))

    def of_kind(self, kind: str) -> list[Module]:
        return [module for module in self.modules if module.kind == kind]

    @property
    def is_cross_encoder(self) -> bool:
        return self.settings.values.get("model_type") == "CrossEncoder" or bool(self.of_kind("LogitScore"))

    @property
    def default_prompt(self) -> str:
        name = str(self.settings.values.get("default_prompt_name"))
        return str(self.settings.section("prompts").get(name) or "")

    @property
    def modalities(self) -> Config:
        return Config(self.inputs.label, self.inputs.section("modality_config"))

    @property
    def takes_messages(self) -> bool:
        """Whether sentence-transformers passes every input through a chat template."""
        return "message" in self.modalities.values

    @property
    def has_structured_messages(self) -> bool:
        """Whether a message's content is a list of parts."""
        return self.modalities.section("message").get("format") == "structured"

    @property
    def is_multimodal(self) -> bool:
        return bool(self.modalities.values.keys() - {"text", "message"})

    @property
    def template_settings(self) -> Config:
        """The arguments with which a chat template is applied."""
        processing = Config(self.inputs.label, self.inputs.section("processing_kwargs"))
        return Config(processing.label, processing.section("chat_template"))

    def differences(self, config: Config, taken: Container[str]) -> Iterator[Difference]:
        """What sentence-transformers does to a text before the model, and to its result after. `taken` are
        the kinds of module, and the settings, that the file takes in."""
        for module in self.modules:
            if module.kind not in ("Transformer", "Pooling", "Normalize") and module.kind not in taken:
                yield Difference(
                    _MODULES, f"llama.cpp does not run its {module.kind} module.", followed=False
                )
        if self.default_prompt and "default_prompt_name" not in taken:
            text = "llama.cpp does not put its default prompt before a text."
            yield Difference("default_prompt_name", text, followed=False)
        if self.settings.has("truncate_dim"):
            yield Difference("truncate_dim", "llama.cpp does not shorten its embeddings.", followed=False)
        tokenizer = _optional(self.folder / "tokenizer_config.json")
        if self.inputs.flag("do_lower_case") and not tokenizer.values.get("do_lower_case"):
            yield Difference("do_lower_case", "llama.cpp does not lower-case its texts.", followed=False)
        if any(module.config().values.get("include_prompt") is False for module in self.of_kind("Pooling")):
            yield Difference("include_prompt", "llama.cpp pools a prompt's tokens too.", tolerated=True)
        most = self.inputs.count_or_zero("max_seq_length")
        if 0 < most < config.count_or_zero("max_position_embeddings"):
            text = f"sentence-transformers cuts a text to {most} tokens, and llama.cpp does not."
            yield Difference("max_seq_length", text, tolerated=True)
