"""SentencePiece's tokenizer.model."""

from pathlib import Path

from gguf import TokenType

from ggufsmith.base.errors import InputError, UnsupportedError
from ggufsmith.base.inputs import DOWNLOAD_AGAIN
from ggufsmith.tokenizer.stored import Context, StoredTokenizer
from ggufsmith.tokenizer.vocabulary import SENTENCEPIECE, SPACE, UNIGRAM


def read_sentencepiece(path: Path, context: Context) -> StoredTokenizer:
    try:
        from sentencepiece import SentencePieceProcessor
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    except ImportError:
        raise UnsupportedError(
            f"reading {path} needs the sentencepiece and protobuf packages",
            "Run `pip install sentencepiece protobuf`.",
        ) from None
    try:
        model = ModelProto.FromString(SentencePieceProcessor(model_file=str(path)).serialized_model_proto())
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path} is not a SentencePiece model", DOWNLOAD_AGAIN) from error
    normalizer = model.normalizer_spec
    normalizer.add_dummy_prefix &= context.options.get("add_prefix_space") is not False
    stored = StoredTokenizer(
        model=UNIGRAM if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM else SENTENCEPIECE,
        tokens={},
        original=lambda: SentencePieceProcessor(model_proto=model.SerializeToString()).encode,
        defaults={"add_bos_token": True},
        add_space_prefix=normalizer.add_dummy_prefix,
        squeeze_spaces=normalizer.remove_extra_whitespaces,
        charsmap=normalizer.precompiled_charsmap,
    )
    for index, piece in enumerate(model.pieces):
        token, type = piece.piece, TokenType(piece.type)  # GGUF took its numbers from SentencePiece
        if type == TokenType.USER_DEFINED:
            if stored.add_space_prefix:
                type = TokenType.NORMAL  # else llama.cpp puts a space after it
            else:
                token = token.replace(SPACE, " ")
        stored.tokens[index] = token
        stored.scores[index] = piece.score
        stored.types[index] = type
    return stored
