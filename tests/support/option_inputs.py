"""The files that the test of options gives to commands. Each is made when it is first asked for."""

import functools
import shutil

import numpy as np
import transformers
from PIL import Image

import ggufsmith
from support import adapters
from support.chats import WITH_TOOLS, chat, json_lines
from support.checkpoints import add_token, edit_json, edit_weights, random_model
from support.drafters import echoing, save_dflash
from support.jobs import write_job
from support.texts import PROSE

_SENTENCES = [" ".join(PROSE[at : at + 80].split()) for at in range(0, 20_000, 100)]


class OptionInputs:
    """The files that the tests of options need.

    `inputs["model"]` is the path that the method `model` makes. The arguments are conftest's fixtures.
    """

    def __init__(self, folder, checkpoint, gguf_of, vision_model):
        self._folder = folder
        self._checkpoint = checkpoint
        self._gguf_of = gguf_of
        self._vision_model = vision_model

    @functools.cache  # noqa: B019 (it lives as long as the tests do)
    def __getitem__(self, name):
        return getattr(self, name)(self._folder / name)

    def _written(self, path, content):
        path.write_text(content, encoding="utf-8")
        return path

    def _copy(self, name, path):
        return shutil.copytree(self._checkpoint(name), path)

    def _quantized(self, model, path, **options):
        options |= {"preset": "Q4_0", "calibration": "none", "validate": False}
        return ggufsmith.quantize_model(model, path.with_suffix(".gguf"), **options).path

    def text(self, path):
        return self._written(path, "<|end|>".join(_SENTENCES))

    def other_text(self, path):
        return self._written(path, "<|end|>".join(PROSE[50_000:70_000].split("\n")))

    def lines(self, path):
        return self._written(path, "\n".join(_SENTENCES[:2]))

    def template(self, path):
        return self._written(path.with_suffix(".jinja"), f"Hello. {WITH_TOOLS}")

    def chats(self, path, first=0, count=40):
        chats = [chat(sentence, " no") for sentence in _SENTENCES[first : first + count]]
        return json_lines(path.with_suffix(".jsonl"), chats)

    def few_chats(self, path):
        return self.chats(path, count=3)

    def other_chats(self, path):
        return self.chats(path, first=100, count=4)

    def chats_with_control_tokens(self, path):
        return json_lines(path.with_suffix(".jsonl"), [{"text": self["text"].read_text()}])

    def hellaswag(self, path):
        tasks = ([_SENTENCES[i], str(i % 4), *(s[:20] for s in _SENTENCES[i + 1 : i + 5])] for i in range(40))
        return self._written(path, "".join(f"{line}\n" for task in tasks for line in task))

    def image(self, path):
        pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path.with_suffix(".png"))
        return path.with_suffix(".png")

    def image_chats(self, path):
        question = [{"type": "image", "image": str(self["image"])}, {"type": "text", "text": "What is it?"}]
        return json_lines(
            path.with_suffix(".jsonl"), [chat(question, sentence) for sentence in _SENTENCES[:40]]
        )

    def checkpoint(self, path):
        return self._checkpoint("llama")

    def other_checkpoint(self, path):
        def change(weights):
            weights["model.layers.0.mlp.down_proj.weight"] *= 3

        edit_weights(self._copy("llama", path), change)
        return path

    def model(self, path):
        return self._gguf_of("llama")

    def quantized(self, path):
        return self._quantized(self["model"], path)

    def shard(self, path):
        return ggufsmith.split_model(self["model"], path.with_suffix(".gguf"), split_max_tensors=8).path

    def odd(self, path):
        return self._gguf_of("odd")

    def experts(self, path):
        return self._gguf_of("qwen3moe")

    def encoder(self, path):
        return self._gguf_of("bert")

    def quantized_encoder(self, path):
        return self._quantized(self["encoder"], path)

    def sentences(self, path):
        return self._written(path, "\n".join(f"{sentence} {sentence}" for sentence in _SENTENCES))

    def rerankers_adapter(self, path):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(self["reranker"])
        adapters.train(self["reranker"], path, model, target_modules=["Wo"])
        edit_json(
            path / "adapter_config.json", lambda config: config.update(base_model_name_or_path="/moved")
        )
        return path

    def reranker(self, path):
        config = transformers.AutoConfig.from_pretrained(self._copy("modern-bert", path), num_labels=1)
        random_model(config, transformers.AutoModelForSequenceClassification).save_pretrained(path)
        return path

    def differing(self, path):
        edit_json(self._copy("qwen3moe", path) / "config.json", lambda c: c.update(norm_topk_prob=False))
        return path

    def short_of_rows(self, path):
        add_token(self._copy("llama", path))
        return path

    def with_mtp(self, path):
        def add_layer(weights):
            for name in [name for name in weights if ".layers.1." in name]:
                weights["mtp.layers.0." + name.split(".layers.1.")[1]] = weights[name].clone()
            norm = next(tensor for name, tensor in weights.items() if name.endswith("model.norm.weight"))
            for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
                weights[f"mtp.{name}.weight"] = norm.clone()
            weights["mtp.fc.weight"] = norm.diag().repeat(1, 2)

        edit_weights(self._copy("qwen35", path), add_layer)
        edit_json(path / "config.json", lambda config: config.update(mtp_num_hidden_layers=1))
        return path

    def without_mtp(self, path):
        return self._gguf_of("qwen35")

    def drafting(self, path):
        """A model that accepts many of its MTP layer's tokens."""
        return echoing(self._copy("qwen35moe", path))

    def other_mtp(self, path):
        """It drafts other tokens than the MTP layer of `drafting`."""
        shutil.copytree(self["drafting"], path)
        edit_weights(path, lambda weights: weights["mtp.fc.weight"].neg_())
        return ggufsmith.convert_model(path, path.with_suffix(".gguf"), mtp_only=True).path

    def dflash(self, path):
        save_dflash(path)
        return path

    def vision(self, path):
        return self._vision_model("idefics3")

    def other_projector(self, path):
        def change(weights):
            for name in weights:
                weights[name] *= -5 if "connector" in name else 1

        edit_weights(shutil.copytree(self["vision"], path), change)
        return ggufsmith.convert_model(path, path).projector.path

    def adapter(self, path):
        adapters.train(self["checkpoint"], path)
        return path

    def lora(self, path):
        return ggufsmith.convert_model(self["adapter"], path.with_suffix(".gguf"), adapter_only=True).path

    def imatrix(self, path, text="text"):
        return ggufsmith.compute_imatrix(self["model"], path, texts=self[text], chunks=1).path

    def other_imatrix(self, path):
        return self.imatrix(path, "other_text")

    def base_file(self, path):
        ggufsmith.measure_perplexity(
            self["model"], self["text"], chunks=3, context=32, kl_divergence_base=path
        )
        return path

    def other_models_state(self, path):
        ggufsmith.generate_text(self["quantized"], "the value", tokens=1, save_state=path)
        return path

    def job(self, path):
        return write_job(path, {"source": self["model"], "presets": ["Q4_0"], "effort": "fast", "chunks": 1})

    def absent(self, path):
        return path
