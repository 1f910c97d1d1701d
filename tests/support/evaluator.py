"""llama.cpp's results on a file, token by token."""

import numpy as np
import torch

import ggufsmith
from ggufsmith.arch.registry import is_encoder
from ggufsmith.pipeline.opening import open_model
from ggufsmith.quant.presets import PRESETS
from ggufsmith.tokenizer.encoder import Tokenizer
from support.texts import PROSE


class Evaluator:
    """Compares them with a function from tokens to logits, or to an encoder's states."""

    def __init__(self, llama, text):
        self.llama = llama
        self.text = text

    def quantize(self, model, out, preset):
        self.llama.run("quantize", model, out, preset, 1)

    def errors(self, model, results_of, *flags):
        source = open_model(model)
        if is_encoder(source):
            tokens, expected = self.llama.states(model, " ".join(PROSE[:400].split()))
            found = results_of(torch.from_numpy(tokens))
        else:
            tokens, expected = self.llama.log_probs(model, self.text, flags=flags)
            prefix = Tokenizer(source.metadata).prefix
            tokens[:, : len(prefix)] = prefix
            found = results_of(torch.from_numpy(tokens))[:, 64:-1].log_softmax(-1)
            found = found.maximum(found.amax(-1, keepdim=True) - 16)  # the floor of llama.cpp's file
        return np.sqrt(((found.numpy() - expected) ** 2).mean(-1)).ravel()

    def agrees(self, model, results_of):
        """A close choice of expert can flip. In half precision that is likely, and moves all later tokens."""
        routed = any("_exps" in name for name in open_model(model).tensors)
        flags = ("-fa", "off", "-ctk", "f32", "-ctv", "f32") if routed else ()
        errors = self.errors(model, results_of, *flags)
        close = errors < 0.005
        # In single precision, one token of one family was seen to flip.
        assert (~close).sum() <= routed, f"{errors[~close]}, where the median is {np.median(errors)}"


class NewestEvaluator(Evaluator):
    """An evaluator for the families that build 9222 lacks. Its cache is of float32."""

    def quantize(self, model, out, preset):
        self.llama.quantize(model, out, PRESETS[preset].file_type)

    def errors(self, model, results_of, *flags):
        tokens = torch.tensor([ggufsmith.tokenize_file(model, self.text)[:128]])
        if is_encoder(open_model(model)):
            expected = self.llama.states(model, tokens[0].tolist())
            return np.sqrt(((results_of(tokens)[0].numpy() - expected) ** 2).mean(-1))
        expected = torch.from_numpy(self.llama.logits(model, tokens[0].tolist()))
        return (
            (results_of(tokens)[0].log_softmax(-1) - expected.log_softmax(-1))
            .square()
            .mean(-1)
            .sqrt()
            .numpy()
        )
