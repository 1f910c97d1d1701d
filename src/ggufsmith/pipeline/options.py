"""The options of `quantize`, in groups. A stage gets only the groups that it needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
from ggufsmith.data.texts import Texts, chunk_count
from ggufsmith.evaluate.gate import Gate
from ggufsmith.export.edits import Edits
from ggufsmith.export.writer import require_modelfile
from ggufsmith.formats.mtp import holds_only_mtp
from ggufsmith.formats.plan import MEASURED
from ggufsmith.formats.shards import Splitting
from ggufsmith.formats.source import WeightSource
from ggufsmith.pipeline.opening import ModelOptions
from ggufsmith.pipeline.running import BUILT_IN_IS_PARSED
from ggufsmith.quant.efforts import BALANCED, EFFORTS, FAST, Effort, Reads
from ggufsmith.quant.target import Target, refuse_requantizing


@dataclass
class CalibrationOptions:
    effort: str | None = option(
        None,
        "How hard to round. Default: balanced, or fast with --imatrix.",
        choices=[*EFFORTS],
        scope="file",
    )
    imatrix: StrPath | None = option(None, "Use this imatrix, and do not calibrate.", "FILE")
    calibration: Paths | None = option(None, "A text, or `none`. Default: the built-in one.", "FILE")
    chunks: Count = option(None, "Of 512 tokens, or `all`. Default: 32 to calibrate, 8 to validate.", "N")
    parse_special: bool | None = option(
        None, "Read control tokens in a text as such. Default: where it holds rendered chats."
    )
    seed: int = option(0, "Chooses the chunks of a text.")

    def __post_init__(self) -> None:
        self.paths = as_paths(self.calibration)
        self.without_data = any(str(path).lower() == "none" for path in self.paths)


@dataclass
class ValidationOptions:
    validate: bool = option(True, "Measure the file against the original.")
    text: StrPath | None = option(None, "The text to validate on. Default: the built-in one.", "FILE")
    validation_chunks: Count = option(
        None, "In place of --chunks, for validation. Default with a gate: all of --text.", "N"
    )


@dataclass
class OutputOptions:
    output: StrPath | None = option(
        None, "A file or folder. Default: <Model>-<TYPE>.gguf here.", "OUT", flag="-o --output", scope="run"
    )
    split_max_size: int | str | None = option(
        None, "Write shards of at most this size, such as 48GB.", "SIZE", scope="file"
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
        self.splitting = Splitting.of(self.split_max_size)
        require_modelfile(self.system, self.modelfile)


GROUPS = Target, CalibrationOptions, ValidationOptions, Gate, OutputOptions, ModelOptions, Edits, Resources
OPTIONS = options_of(*GROUPS)


class QuantizeOptions:
    """From the arguments of `quantize_model`, by name."""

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
        groups = self.target, self.calibration, self.opening, self.edits
        layout = output.split_max_size, output.modelfile, output.system, output.save_recipe
        return repr((self.model, groups, layout, self.resources.activations))

    @property
    def _validates_all(self) -> bool:
        """Whether a gate has a given text to judge, which it then judges whole."""
        return bool(self.gate.flags) and self.validation.text is not None

    @property
    def _validation_chunks(self) -> Count:
        if self.validation.validation_chunks is not None:
            return self.validation.validation_chunks
        return "all" if self._validates_all else self.calibration.chunks

    @cached_property
    def texts(self) -> Texts:
        calibration = self.calibration
        return Texts(
            [] if calibration.without_data else calibration.paths,
            as_paths(self.validation.text),
            calibration.chunks,
            self._validation_chunks,
            seed=calibration.seed,
            parse_special=calibration.parse_special,
        )

    @property
    def measures_types(self) -> bool:
        """The default does, unless the model is not to be run on a text."""
        runs = self.calibration.imatrix is None and not self.calibration.without_data
        return self.target.must_measure or (self.target.is_default and runs)

    @property
    def effort(self) -> Effort:
        calibration, target = self.calibration, self.target
        measures = target.is_budget or target.types == MEASURED
        given, texts = calibration.imatrix is not None, calibration.paths
        without_data = calibration.without_data
        if (without_data and (given or len(texts) > 1)) or (given and texts and not measures):
            raise OptionError(
                "--imatrix, --calibration FILE and `--calibration none` exclude each other", "Give one."
            )
        if without_data and measures:
            raise OptionError(
                "a budget, or a preset's size with measured types, is spent by what the model does on a text",
                "Drop `--calibration none`.",
            )
        if not calibration.effort:
            return FAST if given or without_data else BALANCED
        effort = EFFORTS[choose("effort", calibration.effort, *EFFORTS)]
        if effort.reads > Reads.IMATRIX and (given or without_data):
            flag = "--imatrix" if given else "`--calibration none`"
            raise OptionError(
                f"--effort {effort.name} measures how a matrix's inputs vary together, "
                f"which {flag} cannot tell it",
                f"Drop {flag}, or use --effort fast.",
            )
        return effort

    def check(self) -> None:
        """Refuses groups that contradict each other, whatever the model."""
        texts, _ = self.texts, self.effort
        for count, paths in (
            (self.calibration.chunks, [*self.calibration.paths, *texts.validation]),
            (self.validation.validation_chunks, texts.validation),
        ):
            if count is not None and chunk_count(count) is None and not paths:
                raise OptionError(
                    "`all` chunks are those of a text, and none is given", "Give one, or a number."
                )
        if (flags := self.gate.flags) and not self.validation.validate:
            raise OptionError(f"{flags[0]} needs the validation that --no-validate turns off", "Drop one.")
        if self.gate.counts_replies and not texts.validation:
            raise OptionError(f"{flags[-1]} counts the replies of chats", "Give them with --text.")
        if not self.validation.validate:
            unused = changed_flags(OPTIONS, vars(self.validation), "text", "validation_chunks")
            refuse_unused(unused, "--no-validate turns validation off")

    def refuse_unused_for(self, purposes: Collection[str]) -> None:
        """Refuses the options about texts that a single file, which reads texts for those `purposes`, would
        ignore. In a job, other files may use them."""
        calibration = vars(self.calibration)
        if not purposes:
            unused = changed_flags(OPTIONS, calibration, "chunks", "seed", "parse_special")
            unused += changed_flags(OPTIONS, vars(self.resources), "activations")
            refuse_unused(unused, "this run neither calibrates nor validates")
        if not (self.texts.calibration or self.texts.validation):
            refuse_unused(
                changed_flags(OPTIONS, calibration, "parse_special"), BUILT_IN_IS_PARSED, "Give a text"
            )
        if "calibration" in purposes:
            return
        unused = changed_flags(OPTIONS, calibration, "chunks")
        if self.validation.validation_chunks is not None:
            refuse_unused(unused, "this run does not calibrate, and --validation-chunks is given")
        if self._validates_all:
            cause = "this run does not calibrate, and a gate judges all of --text"
            refuse_unused(unused, cause, "For a sample, give --validation-chunks")

    def open_source(self) -> WeightSource:
        source = self.edits.apply(self.opening.open(self.model))
        if not self.target.allow_requantize:
            refuse_requantizing(source, "Or pass --allow-requantize.")
        if holds_only_mtp(source):
            self._do_without_running(source)
        return merge_adapters(source)

    def _do_without_running(self, source: WeightSource) -> None:
        """A file of MTP layers alone cannot be run, so by default it is rounded as llama-quantize rounds it.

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
        log.info(f"{source.label} holds only MTP layers, so it is neither calibrated nor validated")
