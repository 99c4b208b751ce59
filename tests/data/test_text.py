import collections
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from samebits.data import midi, text_files
from samebits.data.text import new_tokenizer, read_windows
from samebits.data.text_tokens import TextCodec
from samebits.data.text_windows import Packer
from samebits.errors import InputError
from tests.data.text_samples import VOCAB, make_codec, prose, turns, write_rows

CODEC = make_codec()
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def read(path, length=64, codec=CODEC, vocab=VOCAB, **options):
    return read_windows(path, length, vocab, lambda: codec, **options).windows


def documents(windows):
    """The ids and the scored ids of each packed document."""
    return [
        (w["ids"][w["segments"] == n].tolist(), w["ids"][(w["segments"] == n) & w["scored"]].tolist())
        for w in windows
        for n in range(1, w["segments"].max() + 1)
    ]


def decoded(windows):
    return [tuple(CODEC.tokenizer.decode(ids, False) for ids in pair) for pair in documents(windows)]


def test_plain_text_is_one_stream_in_consecutive_windows(tmp_path):
    (path := tmp_path / "a.raw").write_text(text := prose(40_000), encoding="utf-8")
    ids = CODEC.tokenizer.encode(text).ids
    assert len(text) > 2 * 65_536 and len(ids) % 64 > 1
    assert documents(read(path)) == [(ids[n : n + 64], ids[n + 1 : n + 64]) for n in range(0, len(ids), 64)]


def sentencepiece_like():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([prose(300), "=" * 40], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def with_trimmed_offsets():
    tokenizer = make_codec().tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    return tokenizer


@pytest.mark.parametrize("tokenizer", [CODEC.tokenizer, sentencepiece_like(), with_trimmed_offsets()])
@pytest.mark.parametrize("size", [331, 1500, 4001])
def test_text_read_in_blocks_has_the_tokens_of_the_whole(tokenizer, size):
    text = prose(2000, size) + "=" * 3001 + "世界" * 1500 + " " * 50 + prose(1000)
    parts = TextCodec(tokenizer, {}).encode_stream(text[n : n + size] for n in range(0, len(text), size))
    assert [i for part in parts for i in part] == tokenizer.encode(text, add_special_tokens=False).ids


def test_a_tokenizers_own_opening_token_starts_each_document(tmp_path):
    tokenizer = sentencepiece_like()
    (tmp_path / "a.txt").write_text("the cat")
    write_rows(tmp_path / "b.jsonl", [{"text": "a mat"}])
    found = [ids for ids, _ in documents(read(tmp_path, codec=TextCodec(tokenizer, {})))]
    assert found == [tokenizer.encode("the cat").ids, [*tokenizer.encode("a mat").ids, 1]]


def test_each_kind_of_row_scores_what_it_should(tmp_path):
    rows = [
        {"text": "a cat", "id": 7, "messages": None},
        {"text": ""},
        {"prompt": "the cat ", "completion": "sat"},
        {"messages": turns("on", "a mat", "on", "it's")},
        {"prompt": turns("a", "cat", "the"), "completion": turns("", "mat")[1:]},
    ]
    user, assistant = (
        "<|im_start|>user\n{}<|im_end|>\n".format,
        "<|im_start|>assistant\n{}<|im_end|>\n".format,
    )
    assert decoded(read(write_rows(tmp_path / "a.jsonl", rows), 256)) == [
        ("a cat<|endoftext|>", " cat<|endoftext|>"),
        ("the cat sat<|endoftext|>", "sat<|endoftext|>"),
        (
            user("on") + assistant("a mat") + user("on") + assistant("it's"),
            "a mat<|im_end|>\nit's<|im_end|>\n",
        ),
        (user("a") + assistant("cat") + user("the") + assistant("mat"), "mat<|im_end|>\n"),
    ]


def test_ids_need_no_tokenizer(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6, dtype=np.uint16))
    np.save(tmp_path / "b.npy", np.arange(10, 18).reshape(2, 4))
    masked = {"input_ids": [0, 7, 8, 9], "attention_mask": [0, 1, 1, 1], "labels": [-100, -100, -100, 9]}
    write_rows(tmp_path / "c.jsonl", [{"ids": [3.0, 2]}, masked, [5, 5, 5, 5]])
    assert sorted(documents(read(tmp_path, 4, codec=None))) == [
        ([0, 1, 2, 3], [1, 2, 3]),
        ([3, 2], [2]),
        ([4, 5], [5]),
        ([5, 5, 5, 5], [5, 5, 5]),
        ([7, 8, 9], [9]),
        ([10, 11, 12, 13], [11, 12, 13]),
        ([14, 15, 16, 17], [15, 16, 17]),
    ]
    assert new_tokenizer(tmp_path, VOCAB) == {}


def test_each_midi_file_is_a_document(tmp_path):
    pieces = [[6, 0, note, 17_227, 16_903, 1] for note in (510, 523)]
    for name, ids in zip(("a.mid", "b.MIDI"), pieces, strict=True):
        midi.write_midi(ids, tmp_path / name)
    (tmp_path / "credits.txt").write_text("Played by somebody.")
    assert [ids for ids, _ in documents(read(tmp_path, codec=None, vocab=midi.VOCAB_SIZE))] == pieces
    assert new_tokenizer(tmp_path, VOCAB) == {}
    with pytest.raises(InputError, match="MIDI needs 17727 tokens, and the model has 320"):
        read(tmp_path)


@seeded
@given(st.integers(2, 20), st.lists(st.lists(st.booleans(), max_size=50), max_size=150))
def test_packing_scores_every_wanted_token_once_after_its_own_predecessor(length, masks):
    packer, wanted = Packer(length), []
    for number, mask in enumerate(masks):
        packer.add_document(ids := 100 * number + np.arange(len(mask)), np.array(mask, bool))
        wanted += [i for i, scored in zip(ids[1:], mask[1:], strict=True) if scored]
    pieces = documents(packer.finish())
    assert collections.Counter(i for _, scored in pieces for i in scored) == collections.Counter(wanted)
    for ids, scored in pieces:
        assert (np.diff(ids) == 1).all() and scored and ids[0] not in scored


def test_a_limit_takes_the_first_windows_and_reads_no_further(tmp_path):
    (tmp_path / "a.txt").write_text(prose(500), encoding="utf-8")
    assert documents(read(tmp_path, limit=3)) == documents(read(tmp_path))[:3]
    path = write_rows(tmp_path / "b.jsonl", [[1, 2], [3, 4], [5, 6], "a bad row"])
    assert [ids for ids, _ in documents(read(path, 2, limit=2))] == [[1, 2], [3, 4]]


def test_packing_leaves_little_padding():
    packer = Packer(256)
    for size in np.random.default_rng(0).integers(2, 200, 2000):
        packer.add_document(np.ones(size))
    assert np.mean([w["segments"] != 0 for w in packer.finish()]) > 0.97


def test_a_long_prompt_loses_its_start_and_says_so(tmp_path, caplog):
    row = {"input_ids": list(range(10)), "labels": [-100] * 8 + [8, 9]}
    assert documents(read(write_rows(tmp_path / "a.jsonl", [row]), 8)) == [(list(range(2, 10)), [8, 9])]
    assert "longer than 8 tokens" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL", "a.json", "rows.txt"])
def test_windows_files_read_as_clean_ones(tmp_path, name, encoding):
    rows = [json.dumps({"text": prose(9, n) + "\u2028"}, ensure_ascii=False) for n in range(3)]
    text = "The " + prose(90) if name == "a.txt" else "\n\n".join(rows)
    (clean := tmp_path / ("clean.txt" if name == "a.txt" else "clean.jsonl")).write_text(
        text, encoding="utf-8"
    )
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert read(tmp_path / name).fingerprint == read(clean).fingerprint


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_as_its_rows(tmp_path, indent):
    rows = [{"text": "a cat"}, {"text": "the mat"}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    assert decoded(read(tmp_path / "a.json")) == decoded(read(write_rows(tmp_path / "b.jsonl", rows)))


BAD_ROWS = {
    b'{"text": "cut': "is not valid JSON",
    b'{"txet": "a"}': "the row has `txet`",
    b'{"prompt": "a"}': "the row has `prompt`",
    b'{"prompt": "a", "completion": ""}': "`completion` is empty",
    b'{"text": 5}': "`text` has to be text",
    b'"a"': "expected an object",
    b'{"text": "caf\xe9"}': "is not UTF-8",
    b'{"text": "\\ud83d"}': "the text has half of a surrogate pair",
    b'{"ids": [1, 320]}': "the id 320 is not one",
    b'{"ids": [1, -1]}': "the id -1 is not one",
    b'{"ids": [1, 2.5]}': "the ids have to be a list of whole numbers",
    b'{"ids": [1]}': "has nothing to predict",
    b'{"ids": [1, 2, 3], "labels": [2, 3, -100]}': "each label has to be its own id",
    b'{"messages": [{"role": "user", "content": "a"}]}': "the conversation has no assistant turn",
    b'{"messages": [{"role": "asistant", "content": "a"}]}': "message 1: unknown role 'asistant'",
    b'{"messages": [{"role": "user", "content": [{"url": "a"}]}]}': "message 1: `content` has to be text",
    b"[" * 100_000: "the JSON is nested too deeply",
}


def test_all_bad_rows_are_reported_together_or_skipped_and_counted(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b"\n".join([b'{"text": "a cat"}', *BAD_ROWS]))
    with pytest.raises(InputError) as error:
        read(path)
    for line, message in enumerate(BAD_ROWS.values(), start=2):
        assert f"a.jsonl, line {line}: {message}" in str(error.value)
    found = read_windows(path, 64, VOCAB, lambda: CODEC, skip_bad_rows=True)
    assert (len(documents(found.windows)), found.skipped) == (1, len(BAD_ROWS))
    assert "tokenizer.json" in new_tokenizer(path, VOCAB)


def test_a_row_past_the_size_limit_is_one_bad_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 40)
    path = write_rows(tmp_path / "a.jsonl", [{"text": "cat " * 50}, {"text": "a cat"}])
    found = read_windows(path, 64, VOCAB, lambda: CODEC, skip_bad_rows=True)
    assert (decoded(found.windows)[0][0], found.skipped) == ("a cat<|endoftext|>", 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "the file is empty"),
        ("a.txt", b"a", "nothing to predict"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.txt", b"one\ntwo\ncaf\xe9", "line 3: is not UTF-8"),
        ("a.txt", "a cat".encode("utf-16")[:-1], "truncated utf-16"),
        ("a.txt.gz", b"\x1f\x8b\x08\0\0\0", "unpack it"),
        ("a.csv", b"text\na cat", "tables are not read"),
        ("a.npy", b"\x93NUMPY\x01\0", "is truncated"),
        ("a.npy", np.ones(4), r"holds float64 \[4\]"),
        ("a.npy", np.array([{}]), "not a NumPy array of numbers"),
        ("a.npy", np.array([1, 2**40]), "the id 1099511627776"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InputError, match=f"(?s){name}.*{message}"):
        read(path)


def test_a_folder_says_what_it_leaves_out(tmp_path, caplog):
    (tmp_path / "README.md").write_text("About this data")
    with pytest.raises(InputError, match="has no data"):
        read(tmp_path)
    (tmp_path / "más").mkdir()
    (tmp_path / "más" / "a b.TXT").write_text("the cat")
    assert decoded(read(tmp_path))[0][0] == "the cat" and "not read as data: README.md" in caplog.text


def test_a_missing_template_is_not_a_bad_row_to_skip(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a cat"}, {"messages": turns("a", "b")}])
    with pytest.raises(InputError, match="has no chat template"):
        read(path, codec=TextCodec(CODEC.tokenizer, {}), skip_bad_rows=True)


def test_a_new_tokenizer_is_repeatable_and_loses_no_text(tmp_path):
    (tmp_path / "a.txt").write_text(prose(500), encoding="utf-8")
    contents = new_tokenizer(tmp_path, 280)
    tokenizer, unseen = Tokenizer.from_buffer(contents["tokenizer.json"]), " Ünseen\t\x01 ☃ "
    assert contents == new_tokenizer(tmp_path, 280) and "chat_template.jinja" not in contents
    assert tokenizer.get_vocab_size() == 280 and tokenizer.decode(tokenizer.encode(unseen).ids) == unseen
    with pytest.raises(InputError, match="vocab_size is 100; a new tokenizer needs at least 257"):
        new_tokenizer(tmp_path, 100)
    write_rows(tmp_path / "b.jsonl", [{"messages": turns("a", "b")}])
    assert "chat_template.jinja" in new_tokenizer(tmp_path, 280)


def test_windows_reach_worker_processes_and_the_fingerprint_follows_the_content(tmp_path):
    first, second = (read(write_rows(tmp_path / "a.jsonl", [[1, 2, last]])) for last in (3, 4))
    assert documents(pickle.loads(pickle.dumps(first))) == [([1, 2, 3], [2, 3])]
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize("shape", [(120,), (12, 10)])
def test_an_array_read_in_parts_gives_the_same_windows(tmp_path, monkeypatch, shape):
    np.save(path := tmp_path / "a.npy", np.arange(120).reshape(shape))
    whole = documents(read(path))
    monkeypatch.setattr("samebits.data.text._IDS_AT_ONCE", 25)
    assert documents(read(path)) == whole and sum(len(ids) for ids, _ in whole) == 120


@pytest.mark.slow
def test_memory_does_not_grow_with_the_data(tmp_path):
    def peak(copies):
        (tmp_path / "a.txt").write_text(prose(40_000) * copies, encoding="utf-8")
        write_rows(tmp_path / "b.jsonl", [{"text": prose(50)}] * 300 * copies)
        tracemalloc.start()
        try:
            read(tmp_path, 256)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10) < 1.2 * peak(1)
