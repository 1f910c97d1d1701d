"""No option is accepted and then ignored.

Each option of each command is given on top of some ordinary command lines. It must change the outcome or be
refused in all of them, and change the outcome in at least one. A new option fails until VALUES has it.
"""

import hashlib
import json
import logging
import os
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from support.option_inputs import OptionInputs

from ggufsmith import GgufsmithError
from ggufsmith.base.machine import thread_count
from ggufsmith.base.memory import MemoryBudget
from ggufsmith.base.records import key_of
from ggufsmith.cache.store import cache_entry
from ggufsmith.cli.commands import commands
from ggufsmith.formats.blocks import Q8_0
from ggufsmith.kernels.codec import Encoder
from ggufsmith.kernels.cpu_ops import CpuOps
from ggufsmith.kernels.suite import selections
from ggufsmith.kernels.suite.weights import dequant

# The ways in which each command is used. A name in braces is one of support/option_inputs.py.
USES = {
    "quantize": [
        "{model} --chunks 1",
        "{model} -t Q4_0 --calibration none --no-validate",
        "{model} -t Q4_0 --imatrix {imatrix} --text {text} --validation-chunks 1",
    ],
    "convert": ["{checkpoint}", "{model}", "{adapter} --adapter-only"],
    "imatrix": ["{model} -o i.gguf -f {text} --chunks 1", "{imatrix} {imatrix} -o i.gguf"],
    "batch": ["{job} --dry-run"],
    "compare": [
        "{quantized} --reference {model} --chunks 1",
        "{quantized_encoder} --reference {encoder} -f {sentences} --chunks 1",
    ],
    "evaluate": ["{quantized} -f {few_chats} -n 4", "{quantized} -f {hellaswag} --hellaswag"],
    "acceptance": ["{drafting} --chunks 1"],
    "perplexity": [
        "{quantized} -f {text} --chunks 1",
        "{quantized} --kl-divergence-base {base_file} --kl-divergence",
    ],
    "embed": ["{model} -p 'names refer to objects'"],
    "rerank": ["{reranker} -q names -p 'names refer to objects and to their values' -p 'a b'"],
    "generate": ["{model} -p 'the value of the value of' -n 24"],
    "passkey": ["{model} --length 200"],
    "inspect": ["{model}"],
    "verify": ["{quantized}"],
    "split": ["{model} --split-max-tensors 8"],
    "merge": ["{shard}"],
    "edit": ["{model} -o edited.gguf --set general.author=str:someone"],
    "cache": ["list"],
    "tokenize": ["{model} -f {text}"],
    "doctor": ["--device cpu"],
    "list": ["presets"],
}

# What to give each option, after its flag. A flag needs no entry. "command option" takes precedence.
VALUES = {
    "activations": "float",
    "accept_differences": "norm_topk_prob",
    "answer_tokens": "a",
    "base": "{other_checkpoint}",
    "bpw": "5",
    "cache_type": "q4_0",
    "calibration": "{text}",
    "chat_template": "{template}",
    "chunks": "2",
    "context": "16",
    "depths": "0.3",
    "device": "mps",
    "drafter": "{other_mtp}",
    "drafts_for": "{drafting}",
    "effort": "best",
    "file": "{lines}",
    "files": "{lines}",
    "fit": "30MB",
    "frequency_penalty": "5",
    "group_size": "4",
    "group_width": "32",
    "images": "{image}",
    "imatrix": "{other_imatrix}",
    "keep": "1",
    "kl_divergence_base": "base.bin",
    "lengths": "150",
    "llama_cpp": "{absent}",
    "load_state": "{other_models_state}",
    "lora": "{lora}",
    "max_changed": "0",
    "max_worse": "0",
    "max_kld": "0",
    "max_size": "1",
    "memory": "3GB",
    "metadata": "general.version=str:2",
    "min_expected": "1",
    "scorer": "regex:.?",
    "min_p": "0.01",
    "mirostat": "2",
    "mirostat_entropy": "1",
    "mirostat_rate": "1",
    "mmproj": "{other_projector}",
    "mmproj_type": "f32",
    "mtp_from": "{with_mtp}",
    "name": "Other",
    "output": "other.gguf",
    "output_tensor_type": "Q8_0",
    "override_kv": "llama.attention.layer_norm_rms_epsilon=float:0.5",
    "passages": "more",
    "pooling": "mean",
    "presence_penalty": "5",
    "preset": "Q5_0",
    "prompts": "more",
    "query": "objects",
    "ram": "100MB",
    "recipe": "{quantized}",
    "reference": "{model}",
    "remove": "general.name",
    "repeat_penalty": "5",
    "repeat_window": "1",
    "repo": "me/other",
    "rerank_prompt": "a",
    "revision": "other",
    "rope_freq_base": "3",
    "rope_freq_scale": "0.1",
    "save_recipe": "recipe.toml",
    "save_state": "saved.state",
    "seed": "1",
    "size": "900kB",
    "split_max_size": "300kB",
    "split_max_tensors": "5",
    "split_rule": "qwen2",
    "stops": "e",
    "system": "'Be brief.'",
    "tasks": "5",
    "temperature": "2",
    "tensor_types": "attn_q=Q8_0",
    "text": "{other_text}",
    "texts": "{other_text}",
    "threads": str(thread_count(None) + 1),
    "token_embedding_type": "Q8_0",
    "tokens": "2",
    "top_k": "20",
    "top_p": "0.9",
    "type": "f16",
    "types": "preset",
    "typical": "0.9",
    "validation_chunks": "2",
    "wait": "1",
    "acceptance reference": "{other_mtp}",
    "convert drafts_for": "{model}",
    "compare output": "plot.svg",
    "compare reference": "{quantized}",
    "embed context": "3",
    "embed texts": "more",
    "evaluate file": "{other_chats}",
    "passkey context": "150",
    "rerank context": "9",
    "rerank base": "{reranker}",
    "batch memory": "100MB",
    "rerank override_kv": "modern-bert.attention.layer_norm_epsilon=float:0.5",
    "rerank reference": "{reranker}",
}

_VISION_PROMPT = "{vision} -p what --image {image} -n 8"
_SAMPLING = "{model} -p 'the value of' -n 24 --temperature 1"
_QUICK = "-t Q4_0 --calibration none --no-validate"

# Further command lines, in which an option has something to act on.
WHERE_IT_ACTS = {
    "quantize": {
        "accept_differences": f"{{differing}} {_QUICK}",
        "allow_requantize": f"{{quantized}} {_QUICK}",
        "base": f"{{adapter}} {_QUICK}",
        "repo": f"{{model}} {_QUICK} -t Q8_0",
        "unified": "{model} --fit 4.5MB --context 64 --effort fast --chunks 1 --no-validate",
        "cache_type context ram": "{experts} --fit 30MB --effort fast --chunks 1 --no-validate",
        "force": f"{{model}} {_QUICK} -o taken.gguf",
        "mmproj mmproj_type": f"{{vision}} {_QUICK}",
        "mtp mtp_only": f"{{with_mtp}} {_QUICK}",
        "mtp_from": f"{{without_mtp}} {_QUICK}",
        "drafts_for": "{other_mtp} -t Q4_0 --chunks 1",
        "pad_embeddings": f"{{short_of_rows}} {_QUICK}",
        "parse_special": "{model} -t Q4_0 --effort fast --calibration {text} --chunks 1 --no-validate",
        "split_rule": f"{{checkpoint}} {_QUICK}",
        "strict": "{odd} -t Q4_K_M --calibration none --no-validate",
        "system": f"{{model}} {_QUICK} --modelfile",
        "min_expected max_changed max_worse scorer": "{model} -t Q4_0 --calibration none --text {few_chats}",
        "validate": "{model} -t Q4_0 --calibration none",
    },
    "convert": {
        "accept_differences": "{differing}",
        "adapter_only base": "{adapter}",
        "force": "{model} -o taken.gguf",
        "mmproj mmproj_type": "{vision}",
        "mtp mtp_only": "{with_mtp}",
        "mtp_from": "{without_mtp}",
        "drafts_for": "{dflash}",
        "pad_embeddings": "{short_of_rows}",
        "system": "{model} --modelfile",
    },
    "imatrix": {
        "base": "{adapter} -o i.gguf --chunks 1",
        "force": "{imatrix} -o taken.gguf",
        "mmproj": "{vision} -o i.gguf -f {image_chats} --chunks 1",
    },
    "compare": {
        "base": "{quantized} --reference {adapter} --chunks 1",
        "force": "{quantized} --reference {model} --chunks 1 -o taken.png",
        "parse_special": "{quantized} --reference {model} -f {text} --chunks 1",
        "scorer": "{quantized} --reference {model} -f {few_chats}",
    },
    "evaluate": {
        "base": "{quantized} -f {few_chats} -n 4 --reference {adapter}",
        "hellaswag": "{quantized} -f {hellaswag}",
        "max_changed max_worse": "{quantized} -f {chats} -n 4 --reference {model}",
        "mmproj": "{vision} -f {image_chats} -n 16",
    },
    "perplexity": {
        "base": "{adapter} -f {text} --chunks 1",
        "force": "{model} -f {text} --chunks 1 --kl-divergence-base taken.gguf",
        "kl_divergence": "{model} --kl-divergence-base {base_file}",
        "mmproj": "{vision} -f {image_chats} --chunks 1",
    },
    "embed": {"base": "{adapter} -p names"},
    "rerank": {"base": "{rerankers_adapter} -q names -p objects"},
    "batch": {"dry_run memory device": "job.toml", "force": "job.toml --dry-run"},
    "generate": {
        "base": "{adapter} -p names -n 8",
        "context_shift keep": "{model} -p 'the value of' -n 24 --context 12",
        "force": "{model} -p names -n 1 --save-state taken.gguf",
        "images": "{vision} -p what -n 8",
        "mirostat_entropy mirostat_rate": f"{_SAMPLING} --mirostat 2",
        "mmproj": _VISION_PROMPT,
        "repeat_window": "{model} -p 'the value of' -n 64 --repeat-penalty 0.2",
        "seed": _SAMPLING,
    },
    "passkey": {
        "base": "{adapter} --length 200",
        "group_size group_width": "{model} --length 200 --group-size 2 --group-width 64",
    },
    "verify": {"base": "{quantized} --reference {adapter}"},
    "split": {"force": "{model} --split-max-tensors 999 -o taken.gguf"},
    "merge": {"force": "{shard} -o taken.gguf", "system": "{shard} --modelfile"},
    "edit": {
        "force": "{model} --name Other -o taken.gguf",
        "in_place": "own.gguf --name Other",
        "system": "{model} -o edited.gguf --modelfile",
    },
    "cache": {"max_size": "prune"},
}

# These allow, limit or require something that a run may meet anyway. It has then obeyed them.
CONDITIONS = {
    *("force", "strict", "allow_requantize", "accept_differences", "pad_embeddings", "threads", "memory"),
    *("context_shift", "ignore_eos", "mtp", "quantize mmproj", "convert mmproj"),
    *("keep", "group_size", "convert base", "types", "batch device"),
}
# Their effect needs more than a command line, and other tests show it. Here they need only not be ignored.
SHOWN_ELSEWHERE = {
    "revision": "cli/test_revisions.py",
    "answer_tokens": "convert/test_logit_rerankers.py",
    "rerank_prompt": "convert/test_logit_rerankers.py",
    "device": "pipeline/test_devices.py",
    "llama_cpp": "pipeline/test_verify_in_llama_cpp.py",
    "load_state": "pipeline/test_generate.py",
    "ignore_eos": "pipeline/test_generate.py",
    "winogrande": "evaluate/test_tasks.py",
    "multiple_choice": "evaluate/test_tasks.py",
    "scheduler": "batch/test_processes.py",
    "wait": "batch/test_processes.py",
    "upload": "batch/test_upload.py",
    "private": "batch/test_second_day.py",
    "delete_uploaded": "batch/test_second_day.py",
    "stream": "convert/test_streaming.py",
}
# These act by refusing, or cannot act on the tiny models: no encoder takes a GGUF adapter.
REFUSING = "quantize strict", "batch memory", "rerank lora"
# They need a cluster or the Hub even to be tried.
NOT_TRIED = "scheduler", "upload"

OPTIONS = [
    (name, option)
    for name, command in commands.commands.items()
    for option in command.params
    if isinstance(option, click.Option) and option.name not in NOT_TRIED
]


def words_for(command, option):
    """The words that give an option a value other than its default."""
    if option.is_flag:
        return option.secondary_opts[:1] if option.default is True else option.opts[:1]
    value = VALUES.get(f"{command} {option.name}") or VALUES[option.name]
    return [option.opts[0], *shlex.split(value)]


def with_option(words, command, option):
    """The command line with that option, in place of any value that it had."""
    words = [*words]
    for flag in set(option.opts) & set(words):
        if not option.is_flag:
            del words[words.index(flag) : words.index(flag) + 2]
    return [*words, *words_for(command, option)]


def test_each_command_and_option_is_listed():
    assert USES.keys() == commands.commands.keys()
    assert all(words_for(command, option) for command, option in OPTIONS)
    assert all((Path(__file__).parents[1] / path).exists() for path in SHOWN_ELSEWHERE.values())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, checkpoint, gguf_of, vision_model):
    return OptionInputs(tmp_path_factory.mktemp("inputs"), checkpoint, gguf_of, vision_model)


@pytest.fixture
def outcome_of(inputs, tmp_path_factory, monkeypatch, caplog):
    """Runs a command in a new folder. Gives None if it is refused, and else all that it did."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(selections, "brief", lambda: [dequant(Q8_0, 2, 32)])
    monkeypatch.setattr(selections, "timed", lambda: [dequant(Q8_0, 4, 32)])
    resources = set()

    def note_arguments(kind):
        construct = kind.__init__

        def noting(self, *arguments, **keywords):
            given = (*arguments, *keywords.values())
            resources.add((kind, *(each for each in given if isinstance(each, int | float | MemoryBudget))))
            construct(self, *arguments, **keywords)

        monkeypatch.setattr(kind, "__init__", noting)

    for kind in (CpuOps, Encoder, ThreadPoolExecutor):
        note_arguments(kind)

    def run(command, words, option):
        words = [word.format_map(inputs) for word in words]
        folder = tmp_path_factory.mktemp("run")
        shutil.copy(inputs["quantized"], folder / "own.gguf")
        (folder / "taken.gguf").touch()
        (folder / "taken.png").touch()
        shutil.copy(inputs["job"], folder)
        if command == "batch" and option == "force":
            (folder / "quants/llama").mkdir(parents=True)
            (folder / "quants/llama/llama-Q4_0.gguf").write_text("someone's file")
        monkeypatch.setenv("GGUFSMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        if command == "cache":
            with cache_entry("costs", key_of("entry"), "model") as entry:
                (entry / "costs.json").write_text("{}")
        resources.clear()
        caplog.clear()
        with chdir(folder):
            result = CliRunner().invoke(
                commands, [command, *words, *([] if option == "as_json" else ["--json"])]
            )
        error = result.exception
        if error and not isinstance(error, GgufsmithError | SystemExit):
            raise error
        if error and not result.stdout:
            return None
        printed = result.stdout.replace(os.environ["GGUFSMITH_CACHE"], "").replace(str(folder), "")
        if command == "cache" and option != "as_json":
            printed = len(json.loads(printed)["entries"])
        files = {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in folder.rglob("*")
            if path.is_file()
        }
        used = set(resources) if option in ("threads", "memory", "activations") else None
        notes = caplog.messages if option == "show_cache" else None
        return printed, files, bool(error), used, notes

    return run


@pytest.mark.parametrize(
    ("command", "option"),
    [
        pytest.param(
            command,
            option,
            id=f"{command} {option.name}",
            marks=[] if command in ("perplexity", "merge") else [pytest.mark.full],
        )
        for command, option in OPTIONS
    ],
)
def test_an_option_changes_the_outcome_or_is_refused(outcome_of, command, option):
    further = [line for names, line in WHERE_IT_ACTS.get(command, {}).items() if option.name in names.split()]
    is_condition = bool(CONDITIONS & {option.name, f"{command} {option.name}"})
    has_acted = option.name in SHOWN_ELSEWHERE
    for line in [*USES[command], *further]:
        words = shlex.split(line)
        if words_for(command, option)[0] in words and option.is_flag:
            continue
        without = outcome_of(command, words, option.name)
        assert without or line in further, f"`{line}` is refused"
        given = outcome_of(command, with_option(words, command, option), option.name)
        assert given is None or given != without or is_condition, f"it is ignored in `{line}`"
        has_acted |= given != without and (given is not None or f"{command} {option.name}" in REFUSING)
    assert has_acted, "it is always refused"
