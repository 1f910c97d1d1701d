"""How often a model finds the right answer likeliest."""

from collections.abc import Sequence

import numpy as np
import torch

from ggufsmith.base.arrays import Floats
from ggufsmith.data.tasks import Task, encode_task
from ggufsmith.evaluate.predictions import predict
from ggufsmith.runtime.model import Model
from ggufsmith.tokenizer.encoder import Tokenizer


def marks(model: Model, tasks: Sequence[Task]) -> Floats:
    """1 for each task that it gets right, and 0 for the others."""
    tokenizer = Tokenizer(model.source.metadata)
    encoded = [encode_task(tokenizer, task) for task in tasks]
    passages = [passage for answers in encoded for answer in answers for passage in answer]
    predicted = iter(predict(model, passages))
    means = (
        [float(torch.cat([next(predicted).log_probs for _ in answer]).mean()) for answer in answers]
        for answers in encoded
    )
    return np.array(
        [np.argmax(each) in task.right for task, each in zip(tasks, means, strict=True)], np.float32
    )
