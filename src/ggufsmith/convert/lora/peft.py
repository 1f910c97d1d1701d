"""Reads an adapter that PEFT saved."""

import math
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ggufsmith.arch.config import Config
from ggufsmith.base.errors import InputError, UnsupportedError, listing
from ggufsmith.convert.lora.adapter import Adapter, Factors, Update, part
from ggufsmith.convert.stored import CheckpointTensor
from ggufsmith.convert.tensor_names import short_name, text_weights

_MERGE_IT = "Merge it with PEFT's merge_and_unload, and convert the result."
_VARIANTS = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
_UNDERSTOOD = {"use_dora", "use_rslora", "megatron_config", "runtime_config"}
_OF_THE_START = {"eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"}
_STACKED = "gate_up_proj", "up_proj", "down_proj"  # in the order in which modules declare them
_WRAPPED = ".base_layer"
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


def _check(config: Config) -> None:
    if config.values.get("peft_type") != "LORA":
        raise config.unsupported("peft_type", f"Only LORA is read. {_MERGE_IT}")
    if config.values.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise config.unsupported("task_type", _MERGE_IT)
    for key, value in config.values.items():
        if value and _VARIANTS.fullmatch(key) and key not in _UNDERSTOOD | _OF_THE_START:
            raise config.unsupported(key, _MERGE_IT)
    if config.values.get("init_lora_weights") not in (None, True, False, "gaussian", "eva", "orthogonal"):
        raise config.unsupported("init_lora_weights", f"It may have changed the base's weights. {_MERGE_IT}")


def _patterned(config: Config, key: str, patterns: str, target: str) -> Config:
    """The config with the value of `key` that is meant for one module or parameter."""
    try:
        for pattern, value in config.section(patterns).items():
            if re.match(rf"(.*\.)?({pattern})$", target):
                return Config(config.label, {key: value}, {key: f"{patterns}[{pattern!r}]"})
    except re.error as error:
        raise config.invalid(patterns, "keyed by regular expressions") from error
    return config


def _rank_and_scale(config: Config, target: str) -> tuple[int, np.float32]:
    rank = _patterned(config, "r", "rank_pattern", target).count("r")
    alphas = _patterned(config, "lora_alpha", "alpha_pattern", target)
    alpha = 0 if alphas.values.get("lora_alpha") == 0 else alphas.real("lora_alpha")
    return rank, np.float32(alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank))


def _parameters(config: Config, module: str) -> list[str]:
    targets = config.values.get("target_parameters") or []
    if not isinstance(targets, list):
        raise config.invalid("target_parameters", "a list")
    own = _STACKED if module.endswith(".experts") else ("weight",)
    return [name for name in own if any(f".{module}.{name}".endswith(f".{end}") for end in targets)]


def _flipped(config: Config, inputs_first: bool) -> bool:
    """Until 0.19.1, PEFT took some experts' outputs for their inputs."""
    version = tuple(map(int, re.findall(r"\d+", str(config.values.get("peft_version")))[:3]))
    return version == (0, 19, 0) or (version < (0, 19) and not inputs_first)


def _read_update(
    adapter: Adapter, config: Config, tensors: dict[str, CheckpointTensor], stem: str, name: str
) -> None:
    """Reads the update of one weight into the adapter. `name` is the weight's full name."""
    embeds = f"{stem}.lora_embedding_A" in tensors
    form = "{}.lora_embedding_{}" if embeds else "{}.lora_{}.weight"
    a, b = (part(adapter.label, tensors, form.format(stem, side), 2) for side in "AB")
    module, _, parameter = name.rpartition(".")
    rank, scale = _rank_and_scale(config, name if _parameters(config, module) else module)
    experts = () if parameter == "weight" else (a.shape[0] // rank,)
    if not a.shape[0] == b.shape[1] == rank * math.prod(experts):
        raise InputError(
            f"{config.label} gives {stem} the rank {rank}, "
            f"but its tensors are {list(a.shape)} and {list(b.shape)}",
            "Restore the r and rank_pattern that it was trained with.",
        )

    def factors() -> Factors:
        left = b.array() * scale
        right = a.array()
        if experts:
            return left.reshape(len(left), rank, -1).transpose(2, 0, 1), right.reshape(*experts, rank, -1)
        return (right.T, left.T) if embeds else (left, right)

    update = Update(name, factors, flipped=(lambda first: _flipped(config, first)) if experts else None)
    if config.flag("use_dora"):
        key = f"{stem}.lora_magnitude_vector"
        lengths = part(adapter.label, tensors, key if key in tensors else f"{key}.weight", 1)
        update = replace(update, magnitudes=lengths, by_input=embeds)
    if config.flag("lora_bias") and not embeds:
        bias = part(adapter.label, tensors, f"{stem}.lora_B.bias", 1)
        adapter.shifts[short_name(f"{module}.bias")] = lambda: bias.array() * scale
    adapter.updates[short_name(name)] = update


def _read_rows(adapter: Adapter, config: Config, tensors: dict[str, CheckpointTensor], name: str) -> None:
    """PEFT calls them deltas, and they are the new rows themselves."""
    module = name.removesuffix(_TOKEN_ROWS)
    rows = part(adapter.label, tensors, name, 2)
    key = "trainable_token_indices"
    tokens = config.values.get(key)
    if isinstance(tokens, dict):
        tokens = next((ids for end, ids in tokens.items() if f".{module}".endswith(f".{end}")), None)
    if not isinstance(tokens, list) or [*map(type, tokens)] != [int] * rows.shape[0]:
        raise config.invalid(key, f"a list of the {rows.shape[0]} tokens that {module} has rows for")
    adapter.rows[short_name(f"{module}.weight")] = tokens, rows


def read_peft(label: str, config: Config, tensors: dict[str, CheckpointTensor]) -> Adapter:
    _check(config)
    of_text = text_weights(tensors)
    others = {name: tensor for name, tensor in tensors.items() if name not in of_text}
    return replace(_read(label, config, of_text), towers=_read(label, config, others) if others else None)


def _read(label: str, config: Config, tensors: dict[str, CheckpointTensor]) -> Adapter:
    base, revision = (config.values.get(key) for key in ("base_model_name_or_path", "revision"))
    adapter = Adapter(
        label, base and str(base), revision and str(revision), config.flag("ensure_weight_tying")
    )
    wrappers = defaultdict(list)  # several parameters of a module are wrapped in turn, the first innermost
    for name in sorted(tensors, key=len, reverse=True):
        if found := re.fullmatch(r"(.*)\.lora_(A\.weight|embedding_A)", name):
            wrappers[found[1].replace(_WRAPPED, "")].append(found[1])
    for module, stems in wrappers.items():
        parameters = _parameters(config, module) or ["weight"]
        if len(parameters) != len(stems):
            raise config.unsupported("target_parameters", f"It does not account for {module}. {_MERGE_IT}")
        for stem, parameter in zip(stems, parameters, strict=True):
            _read_update(adapter, config, tensors, stem, f"{module}.{parameter}")
    for name in [name for name in tensors if name.endswith(_TOKEN_ROWS)]:
        _read_rows(adapter, config, tensors, name)
    if others := sorted(name for name in tensors if "lora_" in name):
        raise UnsupportedError(
            f"{label} has tensors that its config does not use: {listing(others)}", _MERGE_IT
        )

    copied = tuple(map(str, config.values.get("modules_to_save") or ()))
    for name in sorted(tensors, key=len):
        plain = re.sub(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.)", "", name)
        is_copy = ".original_module." not in name and plain.rpartition(".")[0].endswith(copied)
        (adapter.trained if is_copy else adapter.saved)[short_name(plain)] = tensors[name]
    return adapter
