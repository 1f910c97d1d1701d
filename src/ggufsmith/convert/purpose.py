"""What a checkpoint is for: writing text, embedding it, or scoring it.

Its class, sentence-transformers' files, its card and its chat templates all have a say, in that order. A
reranker that answers yes or no has the config and the weights of a chat model.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.arch.config import Config
from ggufsmith.arch.family import NOVEMBER_2026, Family
from ggufsmith.arch.parts.pooling import POOLING_TYPES, RANK, FoldedRanker
from ggufsmith.arch.registry import is_known_class
from ggufsmith.base.errors import OptionError, UnsupportedError
from ggufsmith.base.options import one_or_many
from ggufsmith.base.progress import log
from ggufsmith.convert import folded_head
from ggufsmith.convert.card import CARD, card_texts, front_matter
from ggufsmith.convert.rerank_prompt import has_both_placeholders, pair_templates
from ggufsmith.convert.sentence_modules import SentenceModules
from ggufsmith.formats.original import Difference
from ggufsmith.tokenizer.huggingface import chat_templates

_POOLING_MODES = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_RANKING_TASK = "text-ranking"
_EMBEDDING_TASKS = "sentence-similarity", "feature-extraction"
_SCORING_CLASS = re.compile(r"Classification|QuestionAnswering|MultipleChoice|Reward|Rerank|Ranking")
_WRITING_CLASSES = "ForCausalLM", "ForConditionalGeneration"
_SUBMODELS = "text_config", "vision_config", "audio_config"
_TITLE = re.compile(rb"^# +(\S+)", re.MULTILINE)
_CONVERTED_RERANKERS = (
    "Those that are converted have one label, in BERT, RoBERTa, XLM-RoBERTa or ModernBERT, or score by the "
    f"logits of tokens, in qwen3, qwen3vl or a text model of {', '.join(folded_head.ARCHITECTURES)}."
)


@dataclass(frozen=True)
class RerankOptions:
    """What the user states of a reranker. It comes before what the checkpoint's files do."""

    answers: Sequence[str] = ()
    prompt: str | None = None

    @classmethod
    def of(cls, answers: str | Sequence[str], prompt: str | None) -> "RerankOptions | None":
        answers = [*one_or_many(answers)]
        if len(answers) > 2 or len(set(answers)) < len(answers):
            raise OptionError(
                f"--answer-token takes one token or two different ones, and not {answers}",
                "Give the token for a relevant passage, and then any for an irrelevant one.",
            )
        if prompt is not None and not has_both_placeholders(prompt):
            raise OptionError(
                "--rerank-prompt lacks {query} or {document}", "Put each where the model reads that text."
            )
        return cls(answers, prompt) if answers or prompt else None


@dataclass(frozen=True)
class Purpose:
    """What the file is to do. `pooling` is llama.cpp's number, or 0 for a state for each token. A `headless`
    class predicts none. `dense` are the folders of the dense modules that the file takes in, which map to
    `dense_width` and back."""

    pooling: int
    headless: bool
    differences: list[Difference]
    sentence: SentenceModules
    dense: Sequence[Path] = ()
    dense_width: int = 0
    given: RerankOptions = RerankOptions()

    @property
    def settings(self) -> dict[str, Any]:
        """The purpose as config values, which a family's parts read."""
        return {"pooling_type": self.pooling, "ranks": self.pooling == RANK, "dense_width": self.dense_width}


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


def _dense_modules(sentence: SentenceModules, family: Family) -> tuple[list[Path], int]:
    """The folders of the dense modules and the width between them, if llama.cpp can run them."""
    dense = sentence.of_kind("Dense")
    kinds = [module.kind for module in sentence.modules]
    if not family.stream.dense_modules or len(dense) != 2 or kinds[1:4] != ["Pooling", "Dense", "Dense"]:
        return [], 0
    first, second = (module.config() for module in dense)
    for module in (first, second):
        is_linear = str(module.values.get("activation_function")).endswith("Identity")
        if not is_linear or module.values.get("bias", True) or module.flag("use_residual"):
            return [], 0
    if first.count("in_features") != second.count("out_features"):
        return [], 0
    return [module.folder for module in dense], first.count("out_features")


def _stated_task(folders: Sequence[Path]) -> str:
    """The `pipeline_tag` of the model's card. An adapter's counts only if it is of ranking or embedding,
    since PEFT writes text-generation there whatever the base is for."""
    *of_adapter, of_model = (
        "".join(card_texts(front_matter(folder / CARD).get("pipeline_tag"))) for folder in folders
    )
    return next((task for task in of_adapter if task in (_RANKING_TASK, *_EMBEDDING_TASKS)), of_model)


def _is_called_a_reranker(folders: Sequence[Path], hub_ids: Sequence[str]) -> bool:
    """Whether the model or its base has that word in its name, on the Hub or in its card."""
    names = list(hub_ids)
    for card in (folder / CARD for folder in folders):
        if card.is_file():
            names += card_texts(front_matter(card).get("base_model"))
            names += [title.decode(errors="replace") for title in _TITLE.findall(card.read_bytes())[:1]]
    return any("reranker" in name.lower() for name in names)


def _answers_pairs(
    family: Family, sentence: SentenceModules, task: str, folders: Sequence[Path], hub_ids: Sequence[str]
) -> bool:
    """Whether a language model was trained to score a query and a passage."""
    if isinstance(family.stream.ranker, FoldedRanker):  # such a family has no usual answers or prompt
        return sentence.is_cross_encoder
    if sentence.is_cross_encoder or task == _RANKING_TASK:
        return True
    if any(pair_templates(chat_templates(folder)) for folder in folders):
        return True
    if not _is_called_a_reranker(folders, hub_ids):
        return False
    if task in ("", "text-classification"):
        return True
    log.warning(
        f"the model has a reranker's name, but its card says {task}; "
        "if it is a reranker, put `pipeline_tag: text-ranking` in its README.md"
    )
    return False


def _own_code(hf_class: str, config: Config, whole: Config, *, headless: bool) -> Iterator[Difference]:
    is_known = is_known_class(hf_class) or is_known_class(hf_class.replace("TextModel", "Model"))
    is_custom = hf_class and (headless or whole.has("auto_map")) and not is_known
    if is_custom and not any(map(whole.has, _SUBMODELS)):
        model_type = config.values.get("model_type")
        text = f"Its class {hf_class} has code of its own, and the file is a plain {model_type}."
        yield Difference("architectures", text, followed=False)


def _unmet_task(task: str, family: Family, config: Config, *, headless: bool) -> Iterator[Difference]:
    """A model that is to rank or embed, by its card, and whose file would not."""
    writes = family.stream.head != "none" and not headless and config.values.get("is_causal") is not False
    if task == _RANKING_TASK:
        text = f"Its card calls it a reranker, and this {family.name} file would give no scores."
        if family.name in folded_head.ARCHITECTURES:
            text += " If it scores by the logits of tokens, pass --answer-token and --rerank-prompt."
        yield Difference("pipeline_tag", text)
    elif task in _EMBEDDING_TASKS and writes:
        text = (
            "Its card calls it an embedder, but no 1_Pooling/config.json says how, so the file writes text."
        )
        yield Difference("pipeline_tag", text)


def _can_answer(family: Family, whole: Config, hf_class: str, *, scores_a_pair: bool) -> bool:
    """Whether llama.cpp can score by the logits of this language model's answers."""
    ranker = family.stream.ranker
    if not isinstance(ranker, FoldedRanker):
        return bool(ranker and ranker.answers and (scores_a_pair or hf_class.endswith(_WRITING_CLASSES)))
    is_plain = not any(map(whole.has, _SUBMODELS)) and whole.values.get("is_causal") is not False
    return family.name in folded_head.ARCHITECTURES and is_plain and hf_class.endswith(_WRITING_CLASSES)


def _folded(family: Family) -> Iterator[Difference]:
    if isinstance(family.stream.ranker, FoldedRanker):
        text = (
            f"The file needs a llama.cpp of {NOVEMBER_2026} or later, as build 9222 gives every passage the "
            "same score. Its weights are transformed, so no GGUF adapter fits them."
        )
        yield Difference("pooling_type", text, tolerated=True)


def read_purpose(
    folders: list[Path],
    family: Family,
    config: Config,
    whole: Config,
    hub_ids: Sequence[str] = (),
    given: RerankOptions | None = None,
) -> Purpose:
    """A checkpoint's purpose. A head that is not converted is refused.

    An adapter's folder comes before its base's. `config` is the text model's part of the `whole`.
    """
    classes = whole.values.get("architectures")
    hf_class = str(classes[0]) if isinstance(classes, list) and classes else ""
    described = [SentenceModules.read(folder) for folder in folders]
    sentence = next((each for each in described if each.modules), described[-1])
    pooling = sentence.of_kind("Pooling")
    task = _stated_task(folders)

    ranker = None if pooling else family.stream.ranker
    labels = whole.count("num_labels", len(whole.section("id2label")) or 2)
    scores_a_pair = hf_class.endswith("ForSequenceClassification") and labels == 1
    can_answer = not pooling and _can_answer(family, whole, hf_class, scores_a_pair=scores_a_pair)
    if given and not can_answer:
        raise UnsupportedError(
            f"{whole.label} describes a model that llama.cpp cannot score by the logits of tokens",
            f"Drop --answer-token and --rerank-prompt. {_CONVERTED_RERANKERS}",
        )
    if given and given.answers and scores_a_pair:
        raise OptionError(f"{whole.label} describes a model with a head for scores", "Drop --answer-token.")
    if ranker and not ranker.answers and scores_a_pair:
        return Purpose(RANK, True, [*sentence.differences(config, [])], sentence)
    if can_answer and (given or _answers_pairs(family, sentence, task, folders, hub_ids)):
        differences = [*sentence.differences(config, ["LogitScore", "default_prompt_name"]), *_folded(family)]
        differences += _own_code(hf_class, config, whole, headless=False)
        return Purpose(RANK, True, differences, sentence, given=given or RerankOptions())
    if _SCORING_CLASS.search(hf_class) or sentence.is_cross_encoder:
        head = " and ".join([hf_class or family.hf_class, *(each.kind for each in sentence.modules[1:])])
        raise UnsupportedError(
            f"{whole.label} describes a classifier or reranker, {head}, whose head is not converted",
            _CONVERTED_RERANKERS,
        )

    headless = hf_class.endswith("Model") and not hf_class.endswith("LMHeadModel")
    dense, width = _dense_modules(sentence, family)
    differences = [*_own_code(hf_class, config, whole, headless=headless)]
    taken = ["Dense"] if dense else []
    taken += ["default_prompt_name"] if pooling and sentence.takes_messages else []
    differences += sentence.differences(config, taken)
    if not pooling:
        differences += _unmet_task(task, family, config, headless=headless)
        return Purpose(0, headless, differences, sentence)
    return Purpose(_pooling_type(pooling[0].config()), headless, differences, sentence, dense, width)
