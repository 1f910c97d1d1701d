"""The `inspect` command. It is apart from the others so that it can start without them."""

from typing import Any

from ggufsmith.cli.options import command, model, revision, show
from ggufsmith.pipeline.inspect import inspect_model


@command(inspect_model)
@model
@revision
def inspect(as_json: bool, **options: Any) -> None:
    """Describe a model or an imatrix."""
    show(inspect_model(**options), as_json)
