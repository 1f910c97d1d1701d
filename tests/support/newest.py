"""The newest llama.cpp, inside llama-cpp-python, as an oracle.

Run as a program, it answers pickled calls. Each runs in a fork, since llama.cpp aborts on what it dislikes.
"""

import ctypes
import os
import pickle
import re
import subprocess
import sys
import tempfile
import traceback

import numpy as np


class Refused(Exception):
    """llama.cpp did not load or run a file. The message is the end of its log."""


class Newest:
    """Its methods are the functions below."""

    def __init__(self):
        command = [sys.executable, "-P", __file__]
        self._server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self._server.communicate()

    def __getattr__(self, name):
        def call(model, *arguments, **options):
            pickle.dump((name, (os.fsencode(model), *arguments), options), self._server.stdin)
            self._server.stdin.flush()
            result, log = pickle.load(self._server.stdout)
            if result is None:
                raise Refused(log[-1500:])
            return result

        return call


def _load(model, *, vocab_only=False, load_mtp=False):
    options = lib.llama_model_default_params()
    options.load_mtp = load_mtp
    options.vocab_only, options.check_tensors, options.use_extra_bufts = vocab_only, True, False
    loaded = lib.llama_model_load_from_file(model, options)
    assert loaded
    return loaded


def _vocabulary(model):
    return lib.llama_model_get_vocab(_load(model, vocab_only=True))


def tokenize(model, text, *, special=True):
    data = text.encode()
    ids = (ctypes.c_int32 * (4 * len(data) + 8))()
    return ids[: lib.llama_tokenize(_vocabulary(model), data, len(data), ids, len(ids), special, special)]


def special_ids(model):
    vocabulary, count = _vocabulary(model), ctypes.c_int32()
    suppressed = lib.llama_vocab_get_suppress_tokens(vocabulary, ctypes.byref(count))
    tokens = range(lib.llama_vocab_n_tokens(vocabulary))
    return {
        "eot": lib.llama_vocab_eot(vocabulary),
        "ending": {token for token in tokens if lib.llama_vocab_is_eog(vocabulary, token)},
        "suppressed": [suppressed[index] for index in range(count.value)],
    }


def _context(loaded, length, **settings):
    options = lib.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = length
    options.n_threads = options.n_threads_batch = 1
    options.flash_attn_type = options.type_k = options.type_v = 0  # off, and float32
    for name, value in settings.items():
        setattr(options, name, value)
    context = lib.llama_init_from_model(loaded, options)
    assert context
    return context


def _decode(context, tokens, states=None):
    batch = lib.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    if states is not None:
        batch.embd = states.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.logits[i] = token, i, True
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
    assert lib.llama_decode(context, batch) == 0


def _run(model, tokens, lora, **settings):
    context = _context(loaded := _load(model), len(tokens), **settings)
    if lora:
        adapter = lib.llama_adapter_lora_init(loaded, os.fsencode(lora))
        assert adapter
        adapters = (lib.llama_adapter_lora_p_ctypes * 1)(adapter)
        lib.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1))
    _decode(context, tokens)
    return loaded, context


def logits(model, tokens, lora=None):
    """[tokens, vocabulary] for a list of ids."""
    loaded, context = _run(model, tokens, lora)
    size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(loaded))
    return np.ctypeslib.as_array(lib.llama_get_logits(context), (len(tokens), size)).copy()


def draft_logits(model, tokens):
    """Of the first prediction layer, from each token's last state and the token after it."""
    main, count = _context(loaded := _load(model, load_mtp=True), len(tokens)), len(tokens) - 1
    lib.llama_set_embeddings_nextn(main, True, False)
    _decode(main, tokens)
    last = np.ctypeslib.as_array(
        lib.llama_get_embeddings_nextn(main), (count, lib.llama_model_n_embd_out(loaded))
    )
    _decode(draft := _context(loaded, len(tokens), ctx_type=lib.LLAMA_CONTEXT_TYPE_MTP), tokens[1:], last)
    size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(loaded))
    return np.ctypeslib.as_array(lib.llama_get_logits(draft), (count, size)).copy()


def states(model, tokens):
    loaded, context = _run(model, tokens, None, embeddings=True, pooling_type=0)
    shape = len(tokens), lib.llama_model_n_embd(loaded)
    return np.ctypeslib.as_array(lib.llama_get_embeddings(context), shape).copy()


def embedding(model, tokens):
    """Pooled as the file says."""
    loaded, context = _run(model, tokens, None, embeddings=True)
    shape = (lib.llama_model_n_embd(loaded),)
    return np.ctypeslib.as_array(lib.llama_get_embeddings_seq(context, 0), shape).copy()


def score(model, tokens):
    """A reranker's, for a pair."""
    return float(lib.llama_get_embeddings_seq(_run(model, tokens, None, embeddings=True)[1], 0)[0])


def _chunks(model, projector, media, text):
    """`media` is a picture's [height, width, 3] bytes, or a sound's float32 samples."""
    loaded, options = _load(model), mtmd.mtmd_context_params_default()
    options.use_gpu, options.warmup, options.flash_attn_type, options.n_threads = False, False, 0, 1
    context = mtmd.mtmd_init_from_file(os.fsencode(projector), loaded, options)
    assert context
    if media.ndim == 1:
        bitmap = mtmd.mtmd_bitmap_init_from_audio(len(media), np.ctypeslib.as_ctypes(media))
    else:
        bitmap = mtmd.mtmd_bitmap_init(*media.shape[1::-1], np.ctypeslib.as_ctypes(media.ravel()))
    data, chunks = text.encode().replace(b"{}", mtmd.mtmd_default_marker()), mtmd.mtmd_input_chunks_init()
    given, bitmaps = (
        mtmd.mtmd_input_text(data, len(data), False, True),
        (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap),
    )
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(given), bitmaps, 1) == 0
    return loaded, context, chunks


def projected(model, projector, media):
    """[tokens, width]."""
    loaded, context, chunks = _chunks(model, projector, media, "{}")
    found, width = [], lib.llama_model_n_embd_inp(loaded)
    for chunk in (mtmd.mtmd_input_chunks_get(chunks, i) for i in range(mtmd.mtmd_input_chunks_size(chunks))):
        if mtmd.mtmd_input_chunk_get_type(chunk):
            assert mtmd.mtmd_encode_chunk(context, chunk) == 0
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
            found.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy())
    return np.concatenate(found)


def last_logits(model, projector, media, text):
    """After a text that has {} for the picture."""
    loaded, seeing, chunks = _chunks(model, projector, media, text)
    context, end = _context(loaded, 512), lib.llama_pos()
    assert mtmd.mtmd_helper_eval_chunks(seeing, context, chunks, 0, 0, 512, True, ctypes.byref(end)) == 0
    size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(loaded))
    return np.ctypeslib.as_array(lib.llama_get_logits_ith(context, -1), (size,)).copy()


def quantize(model, out, file_type):
    options = lib.llama_model_quantize_default_params()
    options.ftype, options.nthread = file_type, 1
    assert lib.llama_model_quantize(model, os.fsencode(out), ctypes.byref(options)) == 0
    return out


def planned_types(model, file_type, importance=None):
    """`importance` has a float32 array for each tensor that an imatrix covers."""
    options = lib.llama_model_quantize_default_params()
    options.ftype, options.dry_run = file_type, True
    if importance:
        entries = (lib.llama_model_imatrix_data * (len(importance) + 1))()
        for entry, (name, values) in zip(entries, importance.items(), strict=False):
            entry.name, entry.size = name.encode(), values.size
            entry.data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        options.imatrix = entries
    assert lib.llama_model_quantize(model, b"", ctypes.byref(options)) == 0
    log = os.pread(2, 1 << 24, 0).decode(errors="replace")
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log)
    return {name: (new or old).upper() for name, old, new in lines}


def _answer(name, arguments, options):
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        if not (child := os.fork()):
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
            try:
                os.write(result.fileno(), pickle.dumps(globals()[name](*arguments, **options)))
            except Exception:
                traceback.print_exc(limit=-1)
            os._exit(0)
        os.waitpid(child, 0)
        result.seek(0), log.seek(0)
        return pickle.loads(result.read() or pickle.dumps(None)), log.read().decode(errors="replace")


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"
    import llama_cpp as lib
    from llama_cpp import mtmd_cpp as mtmd

    lib.llama_log_set(lib.llama_log_callback(0), None)  # its own, to standard error
    while sys.stdin.buffer.peek(1):
        pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.flush()
