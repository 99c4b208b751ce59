"""Whisper's language and task, from wherever they are said, against transformers."""

import json

import pytest
import torch
import transformers

import samebits
from samebits import DataOptions, InputError
from samebits.data.error_rate import word_errors
from samebits.data.languages import language_code
from tests.multilingual import (
    ID,
    byte_tokenizer,
    save,
    sweep,
    upstream_features,
    upstream_loss,
    upstream_whisper,
)


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("audio") / "a.wav")


def loss(folder, rows, **options):
    return samebits.evaluate(folder, rows, teacher="none", options=DataOptions(**options))["loss"]


def expected(model, audio, *directions):
    return pytest.approx(upstream_loss(model, audio, "Tag", *directions).item(), abs=1e-4)


def test_every_name_that_transformers_takes_has_its_code():
    names = transformers.models.whisper.tokenization_whisper.TO_LANGUAGE_CODE
    assert {name: language_code(name.title()) for name in names} == names
    assert [code for code in names.values() if language_code(code) != code] == []


@pytest.mark.parametrize(
    ("settings", "directions"),
    [
        ({"language": "german", "task": "translate"}, ("de", "translate")),
        ({"language": "<|tr|>"}, ("tr",)),
        ({"forced_decoder_ids": [[1, ID["de"]], [2, ID["translate"]]]}, ("de", "translate")),
        ({"forced_decoder_ids": [[1, None], [2, ID["transcribe"]]]}, ("en",)),
    ],
)
def test_the_checkpoints_own_settings_count(settings, directions, audio, tmp_path):
    model = upstream_whisper(**settings)
    assert loss(save(model, tmp_path), [{"audio": audio, "text": "Tag"}]) == expected(
        model, audio, *directions
    )


def test_each_row_has_its_own_and_a_flag_overrides_them(audio, tmp_path, caplog):
    folder = save(model := upstream_whisper(language="en"), tmp_path / "model")
    rows = [
        {"audio": audio, "text": "Tag", **more}
        for more in ({"language": "German"}, {"locale": "tr-TR", "task": "translate"})
    ]
    both = (
        upstream_loss(model, audio, "Tag", "de") + upstream_loss(model, audio, "Tag", "tr", "translate")
    ) / 2
    found = samebits.evaluate(folder, rows, transcripts=tmp_path / "heard.jsonl")
    assert found["loss"] == pytest.approx(both.item(), abs=1e-4)
    heard = [json.loads(line)["heard"] for line in (tmp_path / "heard.jsonl").read_text().splitlines()]
    alone = [
        samebits.transcribe(folder, audio, language=x, task=y)
        for x, y in (("de", None), ("turkish", "translate"))
    ]
    assert heard == alone
    assert heard[0] != heard[1]
    assert loss(folder, rows[:1], language="Turkish") == expected(model, audio, "tr")
    assert "--language tr overrides the data's own language: de" in caplog.text
    with pytest.raises(InputError, match=r"data\[0\]: its `language`.* no language 'klingon'"):
        loss(folder, [rows[0] | {"language": "Klingon"}])


def test_a_language_that_is_plainly_heard_is_used(audio, tmp_path, caplog):
    model, start = upstream_whisper(), torch.tensor([[ID["startoftranscript"]]])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(15):
        optimizer.zero_grad()
        model(
            upstream_features(audio), decoder_input_ids=start, labels=torch.tensor([[ID["de"]]])
        ).loss.backward()
        optimizer.step()
    assert model.detect_language(upstream_features(audio)).item() == ID["de"]
    folder = save(model, tmp_path)
    assert loss(folder, [{"audio": audio, "text": "Tag"}]) == expected(model, audio, "de")
    assert "the model hears 'de'" in caplog.text
    assert samebits.transcribe(folder, audio) == samebits.transcribe(folder, audio, language="de")
    assert loss(folder, [{"audio": audio, "text": "Tag"}], language="en") == expected(model, audio, "en")


def test_a_runs_language_reaches_its_exports_and_tokenizer_leaves_the_settings(audio, tmp_path):
    upstream_whisper(forced_decoder_ids=[[1, ID["en"]]], suppress_tokens=[5]).save_pretrained(
        tmp_path / "bare"
    )
    base = save(upstream_whisper(suppress_tokens=[1, 2]), tmp_path / "base")
    rows = [{"audio": audio, "text": "Tag", "language": "de"}]
    samebits.finetune(model=tmp_path / "bare", tokenizer=str(base), data=rows, out=tmp_path / "run", steps=0)
    out = samebits.export(tmp_path / "run", tmp_path / "out", "safetensors")
    upstream = transformers.WhisperForConditionalGeneration.from_pretrained(out)
    started = upstream.generate(upstream_features(audio), max_new_tokens=1, return_dict_in_generate=True)
    assert started.sequences[0, 1:3].tolist() == [ID["de"], ID["transcribe"]]
    assert upstream.generation_config.suppress_tokens == [5]
    assert samebits.verify(out, tmp_path / "run")


def test_a_token_that_the_table_lacks_is_refused(audio, tmp_path):
    (tokenizer := byte_tokenizer()).add_tokens(["zebu"])
    tokenizer.save(str(save(upstream_whisper(), tmp_path) / "tokenizer.json"))
    with pytest.raises(InputError, match="gives the id 264 for 'zebu', and the model has only 264"):
        loss(tmp_path, [{"audio": audio, "text": "a zebu"}])


def test_a_missing_wer_is_explained(audio, tmp_path, caplog):
    assert "wer" not in samebits.evaluate(save(upstream_whisper(), tmp_path), [audio])
    assert "There is no WER: the data has no transcripts" in caplog.text


@pytest.mark.parametrize(
    ("reference", "heard", "language", "counts"),
    [
        ("明天\uff0c我坐火车去上海。", "明天我坐汽车去上海", "zh", (1, 9)),
        ("iPhoneを買った", "iphone を 売った", None, (1, 5)),
        ("กินข้าว", "กิน ข้าว", "th", (0, 7)),
        ("ILIK \u0130NC\u0130R", "\u0131l\u0131k incir", "tr", (0, 2)),
        ("ILIK", "\u0131l\u0131k", None, (0, 1)),
        ("ILIK", "ilik", "tr", (1, 1)),
        ("I SIT", "i sit", None, (0, 2)),
    ],
)
def test_unspaced_scripts_count_characters_and_turkish_has_its_own_case(reference, heard, language, counts):
    assert word_errors(reference, heard, language) == counts
