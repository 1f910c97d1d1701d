"""The arguments of `quantize`, what they imply, and the model that they name."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ggufsmith.base.errors import OptionError, require_at_least
from ggufsmith.base.inputs import StrPath
from ggufsmith.base.progress import log
from ggufsmith.convert.checkpoint import Repairs
from ggufsmith.convert.lora.merging import merge_additions
from ggufsmith.formats.blocks import block_type
from ggufsmith.formats.plan import Plan
from ggufsmith.formats.shards import Splitting
from ggufsmith.formats.source import WeightSource
from ggufsmith.measure.needs import Estimator
from ggufsmith.pipeline.changes import Changes
from ggufsmith.pipeline.edits import Edits
from ggufsmith.pipeline.opening import open_model, require_expressible
from ggufsmith.pipeline.options import (
    EFFORTS,
    Count,
    Paths,
    Resources,
    as_paths,
    choose,
    chunk_count,
    one_or_many,
)
from ggufsmith.pipeline.target import Target
from ggufsmith.pipeline.texts import Texts
from ggufsmith.pipeline.writing import refuse_requantizing
from ggufsmith.quant.planner import Overrides, TypeOverride

if TYPE_CHECKING:
    from ggufsmith.pipeline.trial import Trial


@dataclass(frozen=True)
class Request:
    """Its fields are the parameters of `quantize_model`. A purpose is "calibration" or "validation"."""

    model: StrPath
    output: StrPath | None = None
    _: KW_ONLY
    preset: str | None = None
    size: int | str | None = None
    bpw: float | None = None
    fit: int | str | None = None
    context: int | None = None
    recipe: StrPath | None = None
    save_recipe: StrPath | None = None
    effort: str | None = None
    imatrix: StrPath | None = None
    calibration: Paths | None = None
    chunks: Count = None
    validation_chunks: Count = None
    parse_special: bool | None = None
    tensor_types: Sequence[str] = ()
    output_tensor_type: str | None = None
    token_embedding_type: str | None = None
    leave_output_tensor: bool = False
    pure: bool = False
    strict: bool = False
    allow_requantize: bool = False
    validate: bool = True
    text: StrPath | None = None
    max_kld: float | None = None
    activations: str = "int8"
    dry_run: bool = False
    base: StrPath | None = None
    lora: Paths = ()
    override_kv: Sequence[str] = ()
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    revision: str | None = None
    split_rule: str | None = None
    pad_embeddings: bool = False
    accept_differences: Sequence[str] = ()
    mtp: bool = True
    name: str | None = None
    metadata: Sequence[str] = ()
    chat_template: StrPath | None = None
    split_max_size: int | str | None = None
    modelfile: bool = False
    threads: int | None = None
    device: str = "auto"
    memory: int | str | None = None
    seed: int = 0
    force: bool = False

    @cached_property
    def resources(self) -> Resources:
        return Resources.of(self.threads, self.device, self.memory, self.activations)

    @cached_property
    def target(self) -> Target:
        overrides = Overrides(
            [TypeOverride.parse(rule) for rule in one_or_many(self.tensor_types)],
            block_type(self.token_embedding_type) if self.token_embedding_type else None,
            block_type(self.output_tensor_type) if self.output_tensor_type else None,
            self.leave_output_tensor,
            self.pure,
        )
        sizes = self.size, self.bpw, self.fit, self.context
        return Target.of(self.preset, self.recipe, *sizes, overrides, self.strict)

    @cached_property
    def edits(self) -> Edits:
        return Edits.of(self.name, self.metadata, self.chat_template)

    @cached_property
    def splitting(self) -> Splitting:
        return Splitting.of(self.split_max_size)

    @property
    def without_data(self) -> bool:
        return any(str(path).lower() == "none" for path in as_paths(self.calibration))

    def paths(self, purpose: str) -> list[Path]:
        """Without any, the model writes its own text."""
        return as_paths(self.calibration if purpose == "calibration" else self.text)

    @cached_property
    def texts(self) -> Texts:
        return Texts(
            [] if self.without_data else self.paths("calibration"),
            self.paths("validation"),
            self.chunks,
            self.chunks if self.validation_chunks is None else self.validation_chunks,
            seed=self.seed,
            parse_special=self.parse_special,
        )

    def estimator(self, source: WeightSource) -> Estimator:
        return Estimator(source, self.resources.threads, self.resources.memory)

    @cached_property
    def chosen_effort(self) -> str:
        given, texts, is_budget = self.imatrix is not None, self.paths("calibration"), self.target.is_budget
        if (self.without_data and (given or len(texts) > 1)) or (given and texts and not is_budget):
            raise OptionError(
                "--imatrix, --calibration FILE and `--calibration none` exclude each other", "Give one."
            )
        if self.without_data and is_budget:
            raise OptionError(
                "a budget is spent by what the model does on a text", "Drop `--calibration none`."
            )
        only_fast = given or self.without_data
        effort = choose("effort", self.effort or ("fast" if only_fast else "balanced"), *EFFORTS)
        if effort != "fast" and only_fast:
            option = "--imatrix" if given else "`--calibration none`"
            raise OptionError(
                f"--effort {effort} measures how a matrix's inputs vary together, "
                f"which {option} cannot tell it",
                f"Drop {option}, or use --effort fast.",
            )
        return effort

    def check(self) -> None:
        """Refuses what is wrong whatever the model."""
        for count, purposes in (
            (self.chunks, ("calibration", "validation")),
            (self.validation_chunks, ["validation"]),
        ):
            if count is not None and chunk_count(count) is None and not any(map(self.paths, purposes)):
                raise OptionError(
                    "`all` chunks are those of a text, and none is given", "Give one, or a number."
                )
        require_at_least(0, seed=self.seed)
        _ = self.resources, self.chosen_effort, self.edits, self.splitting
        if self.text is not None and not self.validate:
            log.warning("--text is not used, since --no-validate turns validation off")
        if self.max_kld is not None and not self.validate:
            raise OptionError("--max-kld needs the validation that --no-validate turns off", "Drop one.")
        if self.max_kld is not None and not self.max_kld >= 0:
            raise OptionError(f"--max-kld is {self.max_kld}, but a KL divergence is 0 or more", "Try 0.05.")


def open_source(request: Request) -> WeightSource:
    repairs = Repairs(request.split_rule, request.pad_embeddings, one_or_many(request.accept_differences))
    changes = Changes.of(request.lora, request.override_kv, request.rope_freq_base, request.rope_freq_scale)
    source = open_model(request.model, request.revision, repairs, mtp=request.mtp, base=request.base)
    require_expressible(source, repairs.accepted)
    source = changes.apply(request.edits.apply(source))
    if not request.allow_requantize:
        refuse_requantizing(source, "Or pass --allow-requantize.")
    return merge_additions(source)


@contextmanager
def open_trial(
    request: Request, source: WeightSource, purposes: Collection[str], plan: Plan | None = None
) -> Iterator["Trial"]:
    """Only this imports torch."""
    from ggufsmith.pipeline.session import open_session
    from ggufsmith.pipeline.trial import Trial

    with open_session(request.resources) as session:
        yield Trial(session, source, request.texts, purposes, plan)
