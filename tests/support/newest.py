"""The newest llama.cpp, inside llama-cpp-python, as an oracle.

Run as a program, it answers pickled calls. Each runs in a fork, since llama.cpp aborts on what it dislikes.
"""

import ctypes
import functools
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
    """The newest llama.cpp. Its methods are the functions below."""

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
    options.vocab_only = vocab_only
    options.check_tensors = True
    options.use_extra_bufts = False
    loaded = lib.llama_model_load_from_file(model, options)
    assert loaded
    return loaded


@functools.cache  # for one call, since each has its own process
def _vocabulary(model):
    return lib.llama_model_get_vocab(_load(model, vocab_only=True))


def tokenize(model, text, *, special=True):
    data = text.encode()
    ids = (ctypes.c_int32 * (4 * len(data) + 8))()
    return ids[: lib.llama_tokenize(_vocabulary(model), data, len(data), ids, len(ids), special, special)]


def special_ids(model):
    vocabulary = _vocabulary(model)
    count = ctypes.c_int32()
    suppressed = lib.llama_vocab_get_suppress_tokens(vocabulary, ctypes.byref(count))
    tokens = range(lib.llama_vocab_n_tokens(vocabulary))
    return {
        "eot": lib.llama_vocab_eot(vocabulary),
        "ending": {token for token in tokens if lib.llama_vocab_is_eog(vocabulary, token)},
        "suppressed": [suppressed[index] for index in range(count.value)],
    }


def reading(model, text):
    """All that the file's vocabulary decides."""
    return {"ids": tokenize(model, text), **special_ids(model)}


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


def _decode(context, tokens, states=None, start=0):
    batch = lib.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    if states is not None:
        batch.embd = states.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    for i, token in enumerate(tokens):
        batch.token[i] = token
        batch.pos[i] = start + i
        batch.logits[i] = True
        batch.n_seq_id[i] = 1
        batch.seq_id[i][0] = 0
    assert lib.llama_decode(context, batch) == 0


def _run(model, tokens, lora, **settings):
    loaded = _load(model)
    context = _context(loaded, len(tokens), **settings)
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


def draft_logits(model, tokens, drafter=None):
    """The logits of the first MTP layer, from each token's last state and the token after it.

    That layer may be in a file of its own, the `drafter`.
    """
    loaded = _load(model, load_mtp=True)
    main = _context(loaded, len(tokens))
    count = len(tokens) - 1
    lib.llama_set_embeddings_nextn(main, True, False)
    _decode(main, tokens)
    last = np.ctypeslib.as_array(
        lib.llama_get_embeddings_nextn(main), (count, lib.llama_model_n_embd_out(loaded))
    )
    loaded = _load(os.fsencode(drafter), load_mtp=True) if drafter else loaded
    draft = _context(loaded, len(tokens), ctx_type=lib.LLAMA_CONTEXT_TYPE_MTP)
    _decode(draft, tokens[1:], last)
    return _logits_of(draft, loaded, count)


def _logits_of(context, loaded, count):
    size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(loaded))
    return np.ctypeslib.as_array(lib.llama_get_logits(context), (count, size)).copy()


def assistant_logits(model, tokens, drafter):
    """An assistant's logits for the token after the last, and the state that it hands to its next draft."""
    loaded = _load(model)
    width = lib.llama_model_n_embd(loaded)
    main = _context(loaded, 256)
    assistant = _load(os.fsencode(drafter), load_mtp=True)
    draft = _context(assistant, 256, ctx_type=lib.LLAMA_CONTEXT_TYPE_MTP, ctx_other=main)
    for context in (main, draft):
        lib.llama_set_embeddings_nextn(context, True, False)
    *read, anchor = tokens
    _decode(main, read)
    last = np.ctypeslib.as_array(lib.llama_get_embeddings_nextn(main), (len(read), width))[-1:]
    _decode(draft, [anchor], last, start=len(read))
    state = np.ctypeslib.as_array(lib.llama_get_embeddings_nextn(draft), (width,)).copy()
    return _logits_of(draft, loaded, 1)[0], state


def _stated(loaded, key):
    value = ctypes.create_string_buffer(64)
    lib.llama_model_meta_val_str(loaded, key.encode(), value, len(value))
    return value.value.decode()


def block_logits(model, tokens, drafter):
    """DFlash's logits [block, vocabulary] for the block that begins with the last token."""
    loaded = _load(model)
    main = _context(loaded, 256)
    dflash = _load(os.fsencode(drafter))
    draft = _context(dflash, 256, ctx_other=main)
    lib.llama_set_causal_attn(draft, _stated(dflash, "dflash.attention.causal") == "true")
    layers = lib.llama_model_target_layer_ids(dflash)[: lib.llama_model_target_layer_ids_n(dflash)]
    for layer in layers:
        lib.llama_set_embeddings_layer_inp(main, layer, True)
    *read, anchor = tokens
    _decode(main, read)
    shape = len(read), lib.llama_model_n_embd(loaded)
    inputs = [np.ctypeslib.as_array(lib.llama_get_embeddings_layer_inp(main, at), shape) for at in layers]
    features = np.concatenate(inputs, 1)

    batch = lib.llama_batch_init(len(read), features.shape[1], 1)
    batch.n_tokens = len(read)
    batch.embd = features.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    positions = np.tile(np.arange(len(read), dtype=np.int32), 4)  # M-RoPE has four for each token
    batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
    for i in range(len(read)):
        batch.logits[i] = False
        batch.n_seq_id[i] = 1
        batch.seq_id[i][0] = 0
    assert lib.llama_decode(draft, batch) == 0

    size = int(_stated(dflash, "dflash.block_size"))
    mask = lib.llama_vocab_mask(lib.llama_model_get_vocab(dflash))
    _decode(draft, [anchor, *[mask] * (size - 1)], start=len(read))
    return _logits_of(draft, loaded, size)


def states(model, tokens):
    loaded, context = _run(model, tokens, None, embeddings=True, pooling_type=0)
    shape = len(tokens), lib.llama_model_n_embd_out(loaded)
    return np.ctypeslib.as_array(lib.llama_get_embeddings(context), shape).copy()


def embedding(model, tokens):
    """Pooled as the file says."""
    loaded, context = _run(model, tokens, None, embeddings=True)
    shape = (lib.llama_model_n_embd_out(loaded),)
    return np.ctypeslib.as_array(lib.llama_get_embeddings_seq(context, 0), shape).copy()


def score(model, tokens):
    """A reranker's, for a pair."""
    return float(lib.llama_get_embeddings_seq(_run(model, tokens, None, embeddings=True)[1], 0)[0])


def scores(model, pairs):
    """A reranker's, for pairs that share one batch, as they may in a server."""
    count = sum(map(len, pairs))
    context = _context(_load(model), count, embeddings=True, n_seq_max=len(pairs), kv_unified=True)
    batch = lib.llama_batch_init(count, 0, 1)
    batch.n_tokens = count
    tokens = ((sequence, *each) for sequence, ids in enumerate(pairs) for each in enumerate(ids))
    for i, (sequence, position, token) in enumerate(tokens):
        batch.token[i] = token
        batch.pos[i] = position
        batch.logits[i] = True
        batch.n_seq_id[i] = 1
        batch.seq_id[i][0] = sequence
    assert lib.llama_decode(context, batch) == 0
    return [float(lib.llama_get_embeddings_seq(context, sequence)[0]) for sequence in range(len(pairs))]


def _chunks(model, projector, media, text):
    """A prompt as llama.cpp's chunks.

    `media` is an image's [height, width, 3] bytes, or float32 audio samples.
    """
    loaded = _load(model)
    options = mtmd.mtmd_context_params_default()
    options.use_gpu = False
    options.warmup = False
    options.flash_attn_type = 0
    options.n_threads = 1
    context = mtmd.mtmd_init_from_file(os.fsencode(projector), loaded, options)
    assert context
    if media.ndim == 1:
        bitmap = mtmd.mtmd_bitmap_init_from_audio(len(media), np.ctypeslib.as_ctypes(media))
    else:
        bitmap = mtmd.mtmd_bitmap_init(*media.shape[1::-1], np.ctypeslib.as_ctypes(media.ravel()))
    data = text.encode().replace(b"{}", mtmd.mtmd_default_marker())
    chunks = mtmd.mtmd_input_chunks_init()
    given = mtmd.mtmd_input_text(data, len(data), False, True)
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(given), bitmaps, 1) == 0
    return loaded, context, chunks


def projected(model, projector, media):
    """[tokens, width]."""
    loaded, context, chunks = _chunks(model, projector, media, "{}")
    found = []
    width = lib.llama_model_n_embd_inp(loaded)
    for chunk in (mtmd.mtmd_input_chunks_get(chunks, i) for i in range(mtmd.mtmd_input_chunks_size(chunks))):
        if mtmd.mtmd_input_chunk_get_type(chunk):
            assert mtmd.mtmd_encode_chunk(context, chunk) == 0
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), width
            found.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy())
    return np.concatenate(found)


def last_logits(model, projector, media, text):
    """The logits after a text that has {} for the image."""
    loaded, vision_model, chunks = _chunks(model, projector, media, text)
    context = _context(loaded, 512)
    end = lib.llama_pos()
    assert (
        mtmd.mtmd_helper_eval_chunks(vision_model, context, chunks, 0, 0, 512, True, ctypes.byref(end)) == 0
    )
    size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(loaded))
    return np.ctypeslib.as_array(lib.llama_get_logits_ith(context, -1), (size,)).copy()


def quantize(model, out, file_type):
    options = lib.llama_model_quantize_default_params()
    options.ftype = file_type
    options.nthread = 1
    assert lib.llama_model_quantize(model, os.fsencode(out), ctypes.byref(options)) == 0
    return out


def planned_types(model, file_type, importance=None):
    """The types that llama.cpp plans for a model's tensors.

    `importance` has a float32 array for each tensor that an imatrix covers.
    """
    options = lib.llama_model_quantize_default_params()
    options.ftype = file_type
    options.dry_run = True
    if importance:
        entries = (lib.llama_model_imatrix_data * (len(importance) + 1))()
        for entry, (name, values) in zip(entries, importance.items(), strict=False):
            entry.name = name.encode()
            entry.size = values.size
            entry.data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        options.imatrix = entries
    assert lib.llama_model_quantize(model, b"", ctypes.byref(options)) == 0
    log = os.pread(2, 1 << 24, 0).decode(errors="replace")
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log)
    return {name: (new or old).upper() for name, old, new in lines}


def requested_tensors(model):
    """The names of all that it looks for, whether the file has them or not."""
    _load(model, load_mtp=True)
    log = os.pread(2, 1 << 24, 0).decode(errors="replace")
    return sorted(set(re.findall(r"create_tensor: loading tensor (\S+)", log)))


class _Tensor(ctypes.Structure):
    """The start of a ggml_tensor."""


_Tensor._fields_ = [
    ("type", ctypes.c_int32),
    ("buffer", ctypes.c_void_p),
    ("sizes", ctypes.c_int64 * 4),
    ("strides", ctypes.c_size_t * 4),
    ("op", ctypes.c_int32),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("sources", ctypes.POINTER(_Tensor) * 10),
    ("view_source", ctypes.c_void_p),
    ("view_offset", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
]


def _values(tensor, dtype):
    """A ggml tensor's values in numpy's order, with four axes."""
    sizes = tensor.sizes[::-1]
    strides = tensor.strides[::-1]
    span = 4 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return np.ndarray(sizes, dtype, ctypes.string_at(tensor.data, span), strides=strides)


def imatrix(model, tokens):
    """The entries that llama-imatrix collects with --process-output: the summed squares of each matrix's
    inputs as [matrices, columns], and the tokens that they are of."""
    op_name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int32)(("ggml_op_name", lib.llama_cpp._lib))
    entries = {}

    def collect(address, is_asking, _):
        node = _Tensor.from_address(address)
        op = op_name(node.op)
        if op not in (b"MUL_MAT", b"MUL_MAT_ID"):
            return not is_asking
        weight = node.sources[0].contents
        inputs = node.sources[1].contents
        name = weight.name.decode()
        if is_asking:
            is_listed = name.startswith("blk.") or name in ("output.weight", "token_embd.weight")
            return op == b"MUL_MAT_ID" or (is_listed and inputs.sizes[1] >= 16 and inputs.type == 0)
        squares = _values(inputs, np.float32) ** 2
        matrices = weight.sizes[2]
        if op == b"MUL_MAT_ID":
            experts = _values(node.sources[2].contents, np.int32)[0, 0]
            by_assignment = np.broadcast_to(squares[0], (*experts.shape, inputs.sizes[0]))
            sums = np.stack([by_assignment[experts == expert].sum(0) for expert in range(matrices)])
            counts = np.bincount(experts.ravel(), minlength=matrices)
        else:
            sums = squares.reshape(-1, matrices, *squares.shape[2:]).sum((0, 2)).reshape(1, -1)
            counts = np.array([squares.size // sums.size])
        known = entries.get(name, (0, 0))
        entries[name] = known[0] + sums, known[1] + counts
        return True

    _run(model, tokens, None, cb_eval=lib.ggml_backend_sched_eval_callback(collect))
    return entries


def _answer(name, arguments, options):
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        child = os.fork()
        if not child:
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
