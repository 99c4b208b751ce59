import json

import pytest
from tokenizers import Tokenizer

import samebits
from samebits import DataOptions, InputError
from samebits.data.speech import train_transcript_tokenizer
from samebits.data.transcript_style import restyled, unknown_characters
from samebits.tasks.speech.task import SpeechTask
from tests.models.parakeets import tiny

SENTENCE = "Then I said it's a well-known thing, I'm told."
CASED = [SENTENCE] * 50 + [SENTENCE.upper()]
LOWER = ["then i said it's a well known thing i'm told"]


def tokenizer(texts):
    return Tokenizer.from_buffer(train_transcript_tokenizer(texts, 56))


@pytest.mark.parametrize(
    ("texts", "given", "wanted"),
    [
        (CASED, "THEN I SAID I'M TOLD", "Then I said I'm told"),
        (CASED, SENTENCE, SENTENCE),
        (CASED, "It\u2019s (well) said", "It's well said"),
        (LOWER, SENTENCE, LOWER[0]),
        (LOWER, "\u201cIt\u2019s known\u201d!", "it's known"),
        (LOWER, "Then 5% & Z", "then 5% & z"),
        ([LOWER[0].upper()], "Then, I said.", "THEN I SAID"),
    ],
)
def test_text_is_respelled_as_the_tokenizers_model_writes(texts, given, wanted):
    assert restyled(tokenizer(texts), given) == wanted


def test_unknown_characters_are_named_once_each():
    assert unknown_characters(tokenizer(LOWER), "zz it <unk> é, z") == ["z", "é", ","]


def task_and_data(texts, transcripts, speech, folder, **options):
    model = tiny(head="ctc", vocab_size=57, subsampling_factor=2)
    model.assets = model.assets.updated({"tokenizer.json": tokenizer(texts).to_str().encode()})
    rows = ({"audio": str(speech.with_name("0.wav")), "text": text} for text in transcripts)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return SpeechTask(model, None, DataOptions(**options)), folder / "rows.jsonl"


def test_capitals_that_cost_tokens_are_pointed_out_and_can_be_normalized(speech, tmp_path, caplog):
    for texts, options, wanted in (
        (["Then I said"], {}, "Then I said"),
        (["THEN I SAID"], {"normalize_text": True}, "Then I said"),
        (["THEN I SAID"], {}, "THEN I SAID"),
    ):
        assert caplog.text == ""
        task, data = task_and_data(CASED, texts, speech, tmp_path, **options)
        assert task.read(data, need_labels=True).examples[0].text == wanted
    assert "--normalize-text would read 'THEN I SAID' as 'Then I said'" in caplog.text


def test_a_character_that_the_tokenizer_lacks_makes_a_bad_row(speech, tmp_path, caplog):
    texts = ["IT'S KNOWN", "well, then", "in 1990"]
    task, data = task_and_data(LOWER, texts, speech, tmp_path)
    with pytest.raises(
        InputError, match=r"(?s)2 bad rows.*line 2: .*','.*--normalize-text.*line 3: .*'1', '9', '0'"
    ):
        task.read(data, need_labels=True)
    assert {"wer", "loss"} <= samebits.evaluate(task.model, data).keys()
    assert "The loss leaves out 2 transcripts" in caplog.text
    task, data = task_and_data(LOWER, texts, speech, tmp_path, normalize_text=True, skip_bad_rows=True)
    assert [clip.text for clip in task.read(data, need_labels=True).examples] == ["it's known", "well then"]
