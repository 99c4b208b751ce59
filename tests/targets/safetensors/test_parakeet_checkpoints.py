import io
import os
import tarfile

import numpy as np
import pytest
import yaml

import samebits
from samebits import InputError
from samebits.layers.slots import slots
from samebits.targets.safetensors.sentencepieces import tokenizer_json
from tests.models.parakeets import loaded, tiny, upstream

TEXTS = ["the cat sat on the mat", "a rat ate the hat", "that  is a tale, told at sea "] * 4
NEMO_NAMES = {
    "subsampling.layers": "pre_encode.conv",
    "subsampling.linear": "pre_encode.out",
    "relative_k_proj": "linear_pos",
    "q_proj": "linear_q",
    "k_proj": "linear_k",
    "v_proj": "linear_v",
    "o_proj": "linear_out",
    "attn.bias_": "attn.pos_bias_",
    "conv.norm": "conv.batch_norm",
    "ctc_head": "decoder.decoder_layers.0",
    "decoder.embedding": "decoder.prediction.embed",
    "decoder.lstm": "decoder.prediction.dec_rnn.lstm",
    "decoder.decoder_projector": "joint.pred",
    "encoder_projector": "joint.enc",
    "joint.head": "joint.joint_net.2",
}
NEMO_CONFIG = """
sample_rate: 16000
model_defaults: {enc_hidden: 24, tdt_durations: [0, 1, 2, 3, 4]}
tokenizer: {type: bpe, model_path: "nemo:0123456789abcdef0123456789abcdef_tokenizer.model"}
preprocessor: {sample_rate: "${sample_rate}", window_size: 0.025, features: 16, n_fft: 512, dither: 1.0e-05}
encoder:
  feat_in: ${model.preprocessor.features}
  n_layers: 2
  d_model: ${model.model_defaults.enc_hidden}
  subsampling: dw_striding
  subsampling_factor: 8
  subsampling_conv_channels: 6
  ff_expansion_factor: 1
  n_heads: 2
  att_context_size: [-1, -1]
  conv_kernel_size: 5
"""


def sentencepiece_model(kind="bpe", size=30, texts=TEXTS, **options):
    import sentencepiece

    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=file,
        model_type=kind,
        vocab_size=size,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


def pickled(value):
    import torch

    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def members(theirs):
    state = {}
    for name, tensor in theirs.state_dict().items():
        for ours, nemos in NEMO_NAMES.items():
            name = name.replace(ours, nemos)
        state[name] = tensor
    state["preprocessor.featurizer.window"] = tensor
    pieces = sentencepiece_model(size=11, texts=["a cat", "a hat", "that cat"], bos_id=-1, eos_id=-1)
    return {
        "./model_config.yaml": NEMO_CONFIG.encode(),
        "./model_weights.ckpt": pickled(state),
        "./0123456789abcdef0123456789abcdef_tokenizer.model": pieces,
    }


def archive(path, contents, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, data in contents.items():
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname = tarfile.SYMTYPE, data
                tar.addfile(info)
            else:
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    return path


@pytest.fixture(scope="module")
def ctc_members():
    return members(upstream("CTC"))


@pytest.mark.parametrize("head", [None, "CTC", "TDT", "RNNT"])
def test_transformers_reads_what_it_wrote_and_what_we_made(tmp_path, head):
    import torch

    theirs = upstream(head)
    samebits.export(loaded(theirs, tmp_path / "theirs"), tmp_path / "ours", "safetensors")
    again = type(theirs).from_pretrained(tmp_path / "ours")
    assert all(torch.equal(tensor, again.state_dict()[name]) for name, tensor in theirs.state_dict().items())

    new = tiny(head=head and head.lower(), decoder_hidden_size=8 if head in ("TDT", "RNNT") else 640)
    samebits.export(new, tmp_path / "new", "safetensors")
    again, report = type(theirs).from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values()), report
    assert samebits.verify(tmp_path / "new", against=new).passed


@pytest.mark.parametrize(("head", "mode"), [("CTC", "w:gz"), ("TDT", "w"), ("RNNT", "w")])
def test_an_archive_gives_the_same_model_as_the_checkpoint(tmp_path, head, mode):
    theirs = upstream(head)
    model, wanted = (
        samebits.load(archive(tmp_path / "m.nemo", members(theirs), mode)),
        loaded(theirs, tmp_path / "hf"),
    )
    assert {**vars(model.config), "blank_token_id": model.config.blank} == vars(wanted.config)
    for path, slot in slots(wanted).items():
        np.testing.assert_array_equal(slots(model)[path].value(), slot.value())
    assert model.detokenize(model.tokenize("THAT HAT")) == "that hat"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "unigram", "size": 22},
        {"size": 290, "byte_fallback": True},
        {"user_defined_symbols": ["<|en|>"]},
    ],
)
def test_the_tokenizer_gives_sentencepieces_ids(options):
    import sentencepiece
    from tokenizers import Tokenizer

    data = sentencepiece_model(**options)
    theirs, ours = (
        sentencepiece.SentencePieceProcessor(model_proto=data),
        Tokenizer.from_buffer(tokenizer_json(data)),
    )
    for text in [*TEXTS[:3], " the  \ufb01sh ate zz", "toasted tomatoes, é"]:
        assert ours.encode(text).ids == theirs.encode(text), text
    assert ours.decode(theirs.encode("that cat, at sea")) == "that cat, at sea"
    if options.get("byte_fallback"):
        assert ours.decode(theirs.encode("é zoo")) == "é zoo"


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_digits_and_punctuation_keep_their_spaces_as_in_sentencepiece(kind):
    """Parakeet v3 defines each digit as a symbol. Its hub tokenizer, and stored ones, add them as tokens."""
    import sentencepiece
    from tokenizers import AddedToken, Tokenizer

    texts = ["In 1990, it cost $3.50 at 4th st.", "7 hats; 22 cats!", "a1 2b - 3", "1990"]
    data = sentencepiece_model(kind, 35, texts * 3, user_defined_symbols=list("0123456789"))
    theirs, ours = (
        sentencepiece.SentencePieceProcessor(model_proto=data),
        Tokenizer.from_buffer(tokenizer_json(data)),
    )
    assert [ours.encode(text).ids for text in texts] == theirs.encode(texts)
    ours.add_tokens([AddedToken(digit, normalized=False) for digit in "0123456789"])
    assert ours.decode(ours.encode("In 1990").ids) == "In1990"
    model = tiny(head="ctc", vocab_size=37)
    model.assets = model.assets.updated({"tokenizer.json": ours.to_str().encode()})
    assert list(map(model.tokenize, texts)) == theirs.encode(texts)
    assert list(map(model.detokenize, theirs.encode(texts))) == texts


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_a_pickle_runs_no_code(tmp_path, ctc_members):
    contents = {**ctc_members, "./model_weights.ckpt": pickled({"a": Payload(tmp_path / "ran")})}
    with pytest.raises(InputError, match=r"model_weights.ckpt: holds something other than tensors"):
        samebits.load(archive(tmp_path / "m.nemo", contents))
    assert not (tmp_path / "ran").exists()


def config_with(section, **changes):
    config = yaml.safe_load(NEMO_CONFIG)
    return {"./model_config.yaml": yaml.safe_dump({**config, section: config[section] | changes}).encode()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"../outside": b"x"}, "'../outside' leaves its folder"),
        (lambda: {"/outside": b"x"}, "'/outside' leaves its folder"),
        (lambda: {"./link": "../outside"}, "is a link"),
        (lambda: {"./model_weights.ckpt": pickled({"step": 3})}, "step is of type int; only named tensors"),
        (lambda: {"./model_weights.ckpt": pickled([])}, "holds a list"),
        (lambda: {"./model_weights.ckpt": pickled({})[:99]}, "is truncated"),
        (lambda: {"./model_config.yaml": b"[]"}, "no `encoder` section"),
        (lambda: config_with("encoder", att_context_size=[70, 13]), r"att_context_size is \[70, 13\]"),
        (lambda: config_with("encoder", n_layers=1), "unknown tensor encoder.layers.1"),
        (lambda: config_with("encoder", d_model="wide"), "d_model is 'wide'; it must be a number"),
        (lambda: config_with("preprocessor", sample_rate=8000), "sampling_rate: 8000 is not allowed"),
        (lambda: config_with("preprocessor", log_zero_guard_value=0.01), "log_zero_guard_value is 0.01"),
        (lambda: config_with("preprocessor", log_zero_guard_value="tiny"), "log_zero_guard_value is 'tiny'"),
        (lambda: config_with("preprocessor", mel_norm=None), "mel_norm is None"),
        (lambda: config_with("preprocessor", exact_pad=True), "exact_pad is True"),
        (lambda: config_with("preprocessor", window_stride=None, n_window_stride=80), "hop_length: 80"),
        (lambda: config_with("tokenizer", model_path="nemo:gone"), "has no gone"),
        (lambda: config_with("tokenizer", model_path="model_config.yaml"), "not a SentencePiece model"),
    ],
)
def test_a_bad_archive_is_refused(tmp_path, ctc_members, change, message):
    with pytest.raises(InputError, match=message):
        samebits.load(archive(tmp_path / "m.nemo", ctc_members | change()))
    assert [path.name for path in tmp_path.iterdir()] == ["m.nemo"]


@pytest.mark.parametrize(
    ("settings", "samples"),
    [
        ({"log_zero_guard_value": 5.96e-8, "mel_norm": "slaney", "exact_pad": False}, 400),
        ({"window_size": None, "n_window_size": 512}, 512),
    ],
)
def test_the_front_end_is_read_however_it_is_spelled(tmp_path, ctc_members, settings, samples):
    model = samebits.load(archive(tmp_path / "m.nemo", ctc_members | config_with("preprocessor", **settings)))
    assert model.assets.json("preprocessor_config.json")["win_length"] == samples


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("size", [100, 20_000])
def test_a_truncated_archive_is_refused(tmp_path, ctc_members, mode, size):
    path = archive(tmp_path / "m.nemo", ctc_members, mode)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InputError, match=r"m.nemo: is truncated"):
        samebits.load(path)
