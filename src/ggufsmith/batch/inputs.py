"""The keys of a step's inputs. A job notes them when it plans, and each step checks them."""

from collections.abc import Mapping
from pathlib import Path

from ggufsmith.base.digests import file_digest
from ggufsmith.base.errors import InputError
from ggufsmith.base.options import as_paths
from ggufsmith.base.records import key_of
from ggufsmith.batch.settings import Options
from ggufsmith.cache.keys import source_key
from ggufsmith.data.files import container_suffix, text_files
from ggufsmith.data.records import image_files
from ggufsmith.evaluate.scorers import function_in_a_file
from ggufsmith.formats.source import WeightSource

MODEL = "model"


def input_paths(arguments: Options) -> list[Path]:
    """The paths that a step reads, but for those that the model's own key covers."""
    paths = (
        path for key in ("calibration", "text", "imatrix", "recipe") for path in as_paths(arguments.get(key))
    )
    scorer = function_in_a_file(arguments.get("scorer"))
    scorer_files = [Path(scorer[0])] if scorer else []
    return [path for path in paths if str(path).lower() != "none"] + scorer_files


def path_key(path: Path, source: WeightSource) -> str:
    """A folder's files count in their order, and a file's suffix says how it is read. So do the images that
    they refer to, if it is a vision model."""
    images = image_files(path) if source.projector else []
    return key_of([(container_suffix(file), file_digest(file)) for file in (*text_files(path), *images)])


def model_key(source: WeightSource) -> str:
    return source_key(source, described=True)


def require_unchanged(inputs: Mapping[str, str], source: WeightSource) -> None:
    for name, key in inputs.items():
        if key != (model_key(source) if name == MODEL else path_key(Path(name), source)):
            raise InputError(
                f"{source.label if name == MODEL else name} changed while the job was running",
                "Run the job again, which makes its files from what is there now.",
            )
