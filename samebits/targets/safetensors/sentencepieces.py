"""A SentencePiece model as a `tokenizer.json` with the same ids."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from samebits.errors import InputError, require


def tokenizer_json(data: bytes) -> bytes:
    messages = require("sentencepiece.sentencepiece_model_pb2", "torch")
    try:
        model = messages.ModelProto.FromString(data)
    except require("google.protobuf.message", "torch").DecodeError:
        model = None
    if model is None or not model.pieces:
        raise InputError("is not a SentencePiece model")
    trainer, spec, kinds = model.trainer_spec, model.normalizer_spec, messages.ModelProto.SentencePiece
    if trainer.model_type == trainer.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in model.pieces]
        tokenizer = Tokenizer(models.Unigram(scores, trainer.unk_id, trainer.byte_fallback))
    elif trainer.model_type == trainer.BPE:
        tokenizer = Tokenizer(_bpe(model, kinds.NORMAL))
    else:
        raise InputError("is a word or character model; only BPE and unigram models are read")

    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    prefix = "always" if spec.add_dummy_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=prefix, split=trainer.split_by_whitespace
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Metaspace(prepend_scheme=prefix), decoders.ByteFallback()]
    )
    special = (kinds.UNKNOWN, kinds.CONTROL)
    tokenizer.add_special_tokens([piece.piece for piece in model.pieces if piece.type in special])
    # An added token takes away the space before it. Single characters, such as digits, are found without.
    symbols = [p.piece for p in model.pieces if p.type == kinds.USER_DEFINED and len(p.piece) > 1]
    tokenizer.add_tokens([AddedToken(symbol, normalized=False) for symbol in symbols])
    return tokenizer.to_str().encode()


def _bpe(model: Any, normal: int) -> models.BPE:
    """SentencePiece keeps no merges: it joins whichever neighbours make the piece with the best score."""
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    ranked = sorted((piece for piece in model.pieces if piece.type == normal), key=lambda piece: -piece.score)
    halves = ((p.piece[:cut], p.piece[cut:]) for p in ranked for cut in range(1, len(p.piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    trainer = model.trainer_spec
    return models.BPE(
        ids, merges, unk_token=trainer.unk_piece, fuse_unk=True, byte_fallback=trainer.byte_fallback
    )
