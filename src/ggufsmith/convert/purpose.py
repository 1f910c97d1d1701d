"""What a checkpoint is for, by its class and by sentence-transformers' files: writing text, embedding
it, or scoring it."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import Family
from ggufsmith.arch.parts.pooling import POOLING_TYPES, RANK
from ggufsmith.arch.registry import is_known_class
from ggufsmith.base.errors import InputError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN, parse_json, read_json, read_text
from ggufsmith.convert.reranker import is_reranker
from ggufsmith.formats.original import Difference

_MODULES, _PROMPTS, _INPUTS = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
PURPOSE_FILES = _MODULES, _PROMPTS, _INPUTS, "*_Pooling/config.json", "*_Dense/config.json"
_POOLING_MODES = {"mean": "mean", "cls": "cls", "lasttoken": "last"}


@dataclass(frozen=True)
class Purpose:
    """`pooling` is llama.cpp's number, or 0 for a state for each token. A `headless` class predicts none.
    `dense` are the folders of the dense modules that the file takes in, which map to `dense_width` and
    back."""

    pooling: int
    headless: bool
    differences: list[Difference]
    dense: Sequence[Path] = ()
    dense_width: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        """As a family's parts read them from a config."""
        return {"pooling_type": self.pooling, "ranks": self.pooling == RANK, "dense_width": self.dense_width}


def _optional(path: Path) -> Config:
    return Config(str(path), read_json(path) if path.exists() else {})


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    if not (path := folder / _MODULES).exists():
        return [("Pooling", "1_Pooling")] if (folder / "1_Pooling/config.json").exists() else []
    modules: Any = parse_json(read_text(path), str(path), DOWNLOAD_AGAIN)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise InputError(f"{path} is not a list of modules", DOWNLOAD_AGAIN)
    return [(str(m.get("type")).rpartition(".")[2], Path(str(m.get("path", ""))).name) for m in modules]


def _pooling_type(pooling: Config) -> int:
    flags = {
        key.removeprefix("pooling_mode_").split("_token")[0]
        for key, on in pooling.values.items()
        if on is True and "mode" in key
    }
    pooling = pooling.plus(
        {"pooling_mode": pooling.values.get("pooling_mode") or " and ".join(sorted(flags))}
    )
    return POOLING_TYPES[_POOLING_MODES[pooling.one_of("pooling_mode", *_POOLING_MODES)]]


def _dense_modules(folder: Path, family: Family) -> tuple[list[Path], int]:
    """Their folders and the width between them, if llama.cpp can run them."""
    places = [folder / place for kind, place in _modules(folder) if kind == "Dense"]
    kinds = [kind for kind, _ in _modules(folder)]
    if not family.stream.dense_modules or len(places) != 2 or kinds[1:4] != ["Pooling", "Dense", "Dense"]:
        return [], 0
    first, second = (Config(str(path), read_json(path)) for path in (p / "config.json" for p in places))
    for module in (first, second):
        is_linear = str(module.values.get("activation_function")).endswith("Identity")
        if not is_linear or module.values.get("bias", True) or module.flag("use_residual"):
            return [], 0
    keeps_width = first.count("in_features") == second.count("out_features")
    return (places, first.count("out_features")) if keeps_width else ([], 0)


def _around_the_model(
    folder: Path, pooling: Config, config: Config, taken: Container[str]
) -> Iterator[Difference]:
    """What sentence-transformers does to a text before the model, and to its embedding after."""
    for kind, _ in _modules(folder):
        if kind not in ("Transformer", "Pooling", "Normalize") and kind not in taken:
            yield Difference(_MODULES, f"llama.cpp does not run its {kind} module.", followed=False)
    prompts, inputs = _optional(folder / _PROMPTS), _optional(folder / _INPUTS)
    if prompts.section("prompts").get(str(prompts.values.get("default_prompt_name"))):
        text = "llama.cpp does not put its default prompt before a text."
        yield Difference("default_prompt_name", text, followed=False)
    if prompts.has("truncate_dim"):
        yield Difference("truncate_dim", "llama.cpp does not shorten its embeddings.", followed=False)
    if inputs.flag("do_lower_case") and not _optional(folder / "tokenizer_config.json").values.get(
        "do_lower_case"
    ):
        yield Difference("do_lower_case", "llama.cpp does not lower-case its texts.", followed=False)
    if pooling.values.get("include_prompt") is False:
        yield Difference("include_prompt", "llama.cpp pools a prompt's tokens too.", tolerated=True)
    if 0 < (most := inputs.count_or_zero("max_seq_length")) < config.count_or_zero("max_position_embeddings"):
        text = f"sentence-transformers cuts a text to {most} tokens, and llama.cpp does not."
        yield Difference("max_seq_length", text, tolerated=True)


def read_purpose(
    folders: list[Path], family: Family, config: Config, whole: Config, hub_ids: Sequence[str] = ()
) -> Purpose:
    """An adapter's folder comes before its base's. `config` is the text model's part of the `whole`."""
    classes = whole.values.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    folder = next(filter(_modules, folders), folders[-1])
    paths = [folder / place / "config.json" for kind, place in _modules(folder) if kind == "Pooling"]
    if is_reranker(None if paths else family.stream.ranker, whole, name, folders, hub_ids):
        return Purpose(RANK, True, [*_around_the_model(folder, Config("", {}), config, ["LogitScore"])])
    headless, differences = name.endswith("Model") and not name.endswith("LMHeadModel"), []
    if (
        name
        and (headless or whole.has("auto_map"))
        and not is_known_class(name)
        and not any(map(whole.has, ("text_config", "vision_config", "audio_config")))
    ):
        text = (
            f"Its class {name} has code of its own, and the file is a "
            f"plain {config.values.get('model_type')}."
        )
        differences.append(Difference("architectures", text, followed=False))
    pooling = Config(str(paths[0]), read_json(paths[0])) if paths else Config("", {})
    dense, width = _dense_modules(folder, family)
    differences += _around_the_model(folder, pooling, config, ["Dense"] if dense else [])
    return Purpose(_pooling_type(pooling) if paths else 0, headless, differences, dense, width)
