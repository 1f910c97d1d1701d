"""llama.cpp's programs, as oracles."""

import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import numpy as np


class LlamaCpp:
    def __init__(self, folder):
        self.folder = folder

    def run(self, program, *arguments):
        command = [self.folder / f"llama-{program}", *map(str, arguments)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, check=False
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    def tokenize(self, model, text, *flags):
        return json.loads(
            self.run(
                "tokenize", "-m", model, "-f", text, "--ids", "--no-escape", "--log-disable", *flags
            ).stdout
        )

    def planned_types(self, model, preset, *flags):
        done = self.run("quantize", "--dry-run", *flags, model, preset)
        lines = re.findall(
            r"\] (\S+) +- \[.*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", done.stderr + done.stdout
        )
        return {name: (new or old).upper() for name, old, new in lines}

    def states(self, model, text):
        """An encoder's, for each token. llama-embedding often exits before it has printed them all."""
        with tempfile.TemporaryDirectory() as folder:
            options = "--embedding", "--pooling", "none", "--embd-normalize", -1, "--save-logits", "-t", 1
            self.run("debug", "-m", model, "-p", text, *options, "--logits-output-dir", folder)
            tokens = np.fromfile(next(Path(folder).glob("*-tokens.bin")), "<i4")
            states = np.fromfile(next(Path(folder).glob("*-embeddings.bin")), "<f4")
        return tokens.astype(np.int64)[None], states.reshape(len(tokens), -1)

    def rerank(self, model, query, passages):
        """The scores from llama.cpp's server, which joins the two texts itself.

        It listens on a socket in a folder of its own.
        """
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            address = Path(folder, "server.sock")
            options = "-m", model, "--rerank", "--host", address, "-t", "1", "--no-warmup", "--log-disable"
            server = stack.enter_context(subprocess.Popen([self.folder / "llama-server", *options]))
            stack.callback(server.kill)
            while server.poll() is None:
                with closing(HTTPConnection("localhost")) as connection, suppress(OSError):
                    connection.sock = socket.socket(socket.AF_UNIX)
                    connection.sock.connect(str(address))
                    connection.request("POST", "/rerank", json.dumps({"query": query, "documents": passages}))
                    response = connection.getresponse()
                    if response.status != 503:  # it is still loading
                        results = sorted(json.load(response)["results"], key=lambda each: each["index"])
                        return [each["relevance_score"] for each in results]
                time.sleep(0.1)
        raise AssertionError("llama-server ended")

    def log_probs(self, model, text, context=128, chunks=2, flags=()):
        """Tokens [chunks, context] and log-probabilities [chunks, scored, vocabulary]."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "base")
            sizes = "-c", context, "-b", context, "--chunks", chunks, "-t", 1, *flags
            self.run(
                "perplexity",
                "-m",
                model,
                "-f",
                text,
                *sizes,
                "--check-tensors",
                "--no-warmup",
                "--kl-divergence-base",
                path,
            )
            data = path.read_bytes()
        _, vocabulary, chunks = np.frombuffer(data, "<i4", 3, 8)
        tokens = np.frombuffer(data, "<i4", chunks * context, 20).reshape(chunks, context)
        record = np.dtype(
            [("step", "<f4"), ("base", "<f4"), ("codes", "<u2", (vocabulary + vocabulary % 2,))]
        )
        records = np.frombuffer(data, record, offset=20 + tokens.nbytes).reshape(chunks, -1)
        values = records["base"][..., None] + records["step"][..., None] * records["codes"][..., :vocabulary]
        return tokens.astype(np.int64), values
