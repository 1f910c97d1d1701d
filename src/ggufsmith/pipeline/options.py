"""The options of `quantize`, in groups. A stage gets only the groups that it needs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from ggufsmith.base.errors import OptionError
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.machine import Resources
from ggufsmith.base.options import (
    Count,
    Paths,
    as_paths,
    changed_flags,
    choose,
    option,
    options_of,
    refuse_unused,
    take,
)
from ggufsmith.base.progress import log
from ggufsmith.convert.lora.merging import merge_adapters
from ggufsmith.data.files import is_table
from ggufsmith.data.texts import Texts, require_text_for_all, with_chats_to_hold_out
from ggufsmith.evaluate.gate import Gate
from ggufsmith.evaluate.scorers import ScorerSpec, find_scorer
from ggufsmith.export.edits import Edits
from ggufsmith.export.writer import refuse_modelfile_for_drafter, require_modelfile
from ggufsmith.formats.mtp import as_drafter, is_drafter
from ggufsmith.formats.shards import Splitting
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.opening import ModelOptions
from ggufsmith.pipeline.running import BUILT_IN_IS_PARSED
from ggufsmith.quant.efforts import BALANCED, EFFORTS, FAST, Effort, Reads
from ggufsmith.quant.target import DEFAULT_PRESET, Target, TargetOptions, refuse_requantizing


@dataclass
class CalibrationOptions:
    title: ClassVar[str] = "Calibration"

    effort: str | None = option(
        None,
        "How much work goes into rounding. Default: balanced, or fast with --imatrix.",
        choices=[*EFFORTS],
        scope="file",
    )
    imatrix: StrPath | None = option(None, "Use this imatrix, and do not calibrate.", "FILE")
    calibration: Paths | None = option(
        None, "Text or chats to calibrate on, or `none`. Default: the built-in text.", "FILE"
    )
    chunks: Count = option(
        None, "How many chunks of 512 tokens to use, or `all`. Default: 32 to calibrate, 8 to validate.", "N"
    )
    parse_special: bool | None = option(
        None, "Parse control tokens in a text. Default: only if the text holds rendered chats."
    )
    seed: int = option(0, "The random seed, which picks a text's chunks or the sampled tokens.")

    def __post_init__(self) -> None:
        self.paths = as_paths(self.calibration)
        self.without_data = any(str(path).lower() == "none" for path in self.paths)

    @property
    def takes_imatrix(self) -> bool:
        """Whether the effort can round by a given imatrix. An unknown effort is refused elsewhere."""
        effort = EFFORTS.get((self.effort or FAST.name).lower(), FAST)
        return effort.reads <= Reads.IMATRIX

    def imatrix_replaces_text(self, target: TargetOptions) -> bool:
        """Whether a given imatrix leaves the calibration text with no use."""
        return self.imatrix is not None and not target.spends_a_size


@dataclass
class ValidationOptions:
    title: ClassVar[str] = "Validation"

    validate: bool = option(True, "Measure the file against the original.")
    text: StrPath | None = option(
        None,
        "Text, chats or records of prompts to validate on. "
        "Default: a fifth of the calibration's chats, or the built-in text.",
        "FILE",
    )
    validation_chunks: Count = option(
        None,
        "How many chunks to validate on, or `all`. Default: --chunks, or all of --text with a gate.",
        "N",
    )
    scorer: ScorerSpec | None = option(
        None,
        "What makes a reply right: json, exact, number, contains, regex:PATTERN or FILE.py:FUNCTION. "
        "Default: replies are compared as by json, and also judged by their likelihood and faults.",
        "SCORER",
    )

    @property
    def unused(self) -> list[str]:
        """The names of the given options that --no-validate leaves with no effect."""
        if self.validate:
            return []
        return [name for name in ("text", "validation_chunks", "scorer") if getattr(self, name) is not None]


@dataclass
class OutputOptions:
    title: ClassVar[str] = "Output"

    output: StrPath | None = option(
        None,
        "The file or folder to write. Default: <Model>-<TYPE>.gguf in the current folder.",
        "OUT",
        flag="-o --output",
        scope="run",
    )
    split_max_size: int | str | None = option(
        None, "Write shards of at most this size, such as 48GB.", "SIZE", scope="file"
    )
    metadata_shard: bool = option(
        False, "Keep the metadata in a first shard of its own, which is quick to replace.", scope="file"
    )
    modelfile: bool = option(False, "Write an Ollama Modelfile beside the output.", scope="file")
    system: str | None = option(None, "A system prompt for the Modelfile.", "TEXT", scope="file")
    save_recipe: StrPath | None = option(
        None, "Write the types as a recipe, even in a dry run.", "FILE", scope="run"
    )
    dry_run: bool = option(
        False, "Print each tensor's type and the file's size, and write no model.", scope="run"
    )
    force: bool = option(False, "Replace an existing output.", scope="run")

    def __post_init__(self) -> None:
        self.splitting = Splitting.of(self.split_max_size, metadata_shard=self.metadata_shard)
        require_modelfile(self.system, self.modelfile)


GROUPS = Target, CalibrationOptions, ValidationOptions, Gate, OutputOptions, ModelOptions, Edits, Resources
OPTIONS = options_of(*GROUPS)
TEXT_OPTIONS = "chunks", "seed", "parse_special", "activations"  # which count only where a model reads a text


class Unused(NamedTuple):
    """A given option that would have no effect. `remedy` is what would give it one."""

    name: str
    cause: str
    remedy: str | None = None


class QuantizeOptions:
    """All the groups, from the arguments of `quantize_model` by name."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.model: StrPath = given["model"]
        self.resources = take(Resources, given)
        self.target = take(Target, given)
        self.calibration = take(CalibrationOptions, given)
        self.validation = take(ValidationOptions, given)
        self.gate = take(Gate, given)
        self.output = take(OutputOptions, given)
        self.opening = take(ModelOptions, given)
        self.edits = take(Edits, given)

    @property
    def file_settings(self) -> str:
        """The options that decide the file's bytes. The others may change when a stopped run is resumed."""
        output = self.output
        groups = self.target, self.calibration, replace(self.opening, stream=None), self.edits
        layout = output.splitting, output.modelfile, output.system, output.save_recipe
        return repr((self.model, groups, layout, self.resources.activations))

    @property
    def keyed_files(self) -> dict[str, StrPath]:
        """The given recipe and imatrix, by their options' names. Their content decides the file's bytes."""
        files = {"recipe": self.target.recipe, "imatrix": self.calibration.imatrix}
        return {name: path for name, path in files.items() if path is not None}

    @property
    def depends_on_projector(self) -> bool:
        """Whether the output depends on any projector: --fit leaves room for it, and a Modelfile names it."""
        return self.target.fit is not None or self.output.modelfile

    @property
    def _validates_all(self) -> bool:
        """Whether a gate has a given text, all of which is then evaluated."""
        return bool(self.gate.flags) and self.validation.text is not None

    @property
    def _validation_chunks(self) -> Count:
        if self.validation.validation_chunks is not None:
            return self.validation.validation_chunks
        return "all" if self._validates_all else self.calibration.chunks

    @cached_property
    def texts(self) -> Texts:
        calibration = self.calibration
        calibration_paths = [] if calibration.without_data else calibration.paths
        given = as_paths(self.validation.text)
        # Chats are held out even with --no-validate, so that validating never changes a file's bytes.
        held_out = [] if given else with_chats_to_hold_out(calibration_paths)
        return Texts(
            calibration_paths,
            given or held_out,
            calibration.chunks,
            self._validation_chunks,
            seed=calibration.seed,
            parse_special=calibration.parse_special,
            is_implied=bool(held_out),
        )

    @property
    def _flag_that_needs_replies(self) -> str | None:
        if self.gate.counts_replies:
            return self.gate.flags[-1]
        return None if self.validation.scorer is None else "--scorer"

    @property
    def measures_types(self) -> bool:
        """Whether types are measured. By default they are, unless the model is not to be run on a text."""
        runs = self.calibration.imatrix is None and not self.calibration.without_data
        return self.target.must_measure or (self.target.is_default and runs)

    @property
    def effort(self) -> Effort:
        calibration = self.calibration
        given = calibration.imatrix is not None
        without_data = calibration.without_data
        none_and_more = without_data and (given or len(calibration.paths) > 1)
        if none_and_more or (calibration.paths and calibration.imatrix_replaces_text(self.target)):
            raise OptionError(
                "--imatrix, --calibration FILE and `--calibration none` exclude each other", "Give one."
            )
        if without_data and self.target.spends_a_size:
            raise OptionError(
                "a budget, or a preset's size with measured types, is spent by what the model does on a text",
                "Drop `--calibration none`.",
            )
        if not calibration.effort:
            return FAST if given or without_data else BALANCED
        effort = EFFORTS[choose("effort", calibration.effort, *EFFORTS)]
        if not calibration.takes_imatrix and (given or without_data):
            flag = "--imatrix" if given else "`--calibration none`"
            raise OptionError(
                f"--effort {effort.name} measures how a matrix's inputs vary together, "
                f"which {flag} cannot tell it",
                f"Drop {flag}, or use --effort fast.",
            )
        return effort

    def check(self) -> None:
        """Refuses groups that contradict each other, whatever the model."""
        texts = self.texts
        _ = self.effort  # which refuses what contradicts it
        if self.target.rotate:
            self._check_rotation()
        require_text_for_all(self.calibration.chunks, [*self.calibration.paths, *texts.validation])
        require_text_for_all(self.validation.validation_chunks, texts.validation)
        flags = self.gate.flags
        if flags and not self.validation.validate:
            raise OptionError(f"{flags[0]} needs the validation that --no-validate turns off", "Drop one.")
        unused = [OPTIONS[name].changing_flag for name in self.validation.unused]
        refuse_unused(unused, "--no-validate turns validation off")
        find_scorer(self.validation.scorer)  # which refuses one that cannot be loaded
        flag = self._flag_that_needs_replies
        if flag and not texts.validation:
            raise OptionError(f"{flag} counts the replies of chats", "Give them with --text.")
        if flag and self.opening.stream:
            raise OptionError(
                f"{flag} needs the original to write replies, which a streamed model cannot",
                "Drop --stream, or gate with --max-kld.",
            )
        if flag and all(path.is_file() and not is_table(path) for path in texts.validation):
            raise OptionError(
                f"{flag} counts replies, and --text has none",
                'Give chats, or a .jsonl file with {"prompt": "..."} on each line.',
            )

    def _check_rotation(self) -> None:
        if self.calibration.without_data:
            raise OptionError(
                "--rotate needs a text or an imatrix, since rotated weights lose more if rounded to nearest",
                "Drop --rotate or `--calibration none`.",
            )

    def unused_for(self, purposes: Collection[str]) -> Iterator[Unused]:
        """The given options about texts that a file would ignore, if it reads texts for those `purposes`."""
        values = vars(self.calibration) | vars(self.resources)

        def given(*names: str) -> list[str]:
            return [name for name in names if changed_flags(OPTIONS, values, name)]

        if not purposes:
            for name in given(*TEXT_OPTIONS):
                yield Unused(name, "this run neither calibrates nor validates")
        if given("parse_special") and not (self.texts.calibration or self.texts.validation):
            yield Unused("parse_special", BUILT_IN_IS_PARSED, "Give a text")
        if given("chunks") and "calibration" not in purposes:
            if self.validation.validation_chunks is not None:
                yield Unused("chunks", "this run does not calibrate, and --validation-chunks is given")
            if self._validates_all:
                cause = "this run does not calibrate, and a gate evaluates all of --text"
                yield Unused("chunks", cause, "For a sample, give --validation-chunks")

    def refuse_unused_for(self, purposes: Collection[str]) -> None:
        """Refuses what `unused_for` finds. A job does not, since its other files may use those options."""
        for unused in self.unused_for(purposes):
            refuse_unused([OPTIONS[unused.name].changing_flag], unused.cause, unused.remedy)

    def open_source(self) -> WeightSource:
        source, _ = self.open_with_target()
        return source

    def open_with_target(self) -> tuple[WeightSource, WeightSource | None]:
        """What is to be written and, if that is a drafter, the target if one is known."""
        opening = replace(self.opening, stream=False) if self._flag_that_needs_replies else self.opening
        opened = self.edits.apply(opening.open(self.model))
        if not self.target.allow_requantize:
            refuse_requantizing(opened, "Or pass --allow-requantize.")
        source, target = opening.with_target(merge_adapters(opened))
        refuse_modelfile_for_drafter(source, self.output.modelfile)
        if target:
            self._fit_a_drafter()
        elif is_drafter(source):
            self._do_without_running(source)
        return source, target

    def _fit_a_drafter(self) -> None:
        """A drafter does not change what its target writes, so it has no divergence to measure or spend."""
        effort = (self.calibration.effort or FAST.name).lower()
        unfit = {
            "a budget or `--types measured`": self.target.must_measure,
            f"--effort {effort}": effort != FAST.name,
            "--rotate": self.target.rotate,
            "--scorer": self.validation.scorer is not None,
            **dict.fromkeys(self.gate.flags, True),
        }
        for flag, is_given in unfit.items():
            if is_given:
                raise OptionError(
                    f"{flag} is for a whole model, and a drafter is rounded by its imatrix to given types",
                    "Drop it, and give a preset with -t.",
                )
        self.calibration = replace(self.calibration, effort=FAST.name)
        if self.target.is_default:
            self.target = replace(self.target, preset=DEFAULT_PRESET)

    def _do_without_running(self, source: WeightSource) -> None:
        """A drafter cannot be run without its target, so by default it is rounded as llama-quantize does.

        Options that ask for a run stay, and the runtime refuses them.
        """
        calibration = self.calibration
        asks_to_calibrate = (
            self.target.must_measure
            or calibration.paths
            or calibration.chunks is not None
            or calibration.effort not in (None, FAST.name)
        )
        if calibration.imatrix is None and not asks_to_calibrate:
            self.calibration = replace(calibration, calibration="none")
        if not (self.gate.flags or self.validation.text or self.validation.validation_chunks):
            self.validation = replace(self.validation, validate=False)
        vars(self).pop("texts", None)  # it was cached from the earlier options
        log.info(f"{as_drafter(source)}, so without --drafts-for it is neither calibrated nor validated")
