import json

import pytest
from tokenizers import Tokenizer

import samebits
from samebits import DataOptions, InputError
from samebits.data.alignment import Part, completed
from samebits.data.speech import train_transcript_tokenizer
from samebits.data.subtitles import Segment
from samebits.data.transcript_style import Lacks, restyled, unknown_characters
from samebits.tasks.base import Objective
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
        task.evaluate(dataset := task.read(data, need_labels=True))
        assert dataset.examples[0].text == wanted
    assert "--normalize-text would read 'THEN I SAID' as 'Then I said'" in caplog.text


def test_a_cased_parakeet_keeps_its_style_unless_the_labels_are_wanted_as_written(
    speech, tmp_path, monkeypatch
):
    task, data = task_and_data(CASED, ["THEN I SAID IT'S KNOWN"], speech, tmp_path)
    heard = [(token, 0.1, 0.2) for token in task.model.tokenize("Then I said, it's told.")]
    monkeypatch.setattr(type(task.model), "token_times", lambda *_: [heard])
    for as_written, wanted in ((True, "THEN I SAID IT'S KNOWN"), (False, "Then I said, it's known.")):
        dataset = task.for_training(task.read(data, need_labels=True), as_written=as_written, is_new=False)
        batch = task.batch(dataset.examples, Objective(distill=0), None)
        assert task.model.detokenize(batch["tokens"][0, : batch["counts"][0]]) == wanted


@pytest.mark.parametrize(
    ("texts", "wanted"),
    [
        (["GOOD DAY", "YES"], [(True, True)] * 2),
        (["good day, all", "yes."], [(True, False)] * 2),
        (["Good day", "Call Ann at 3.50"], [(False, True)] * 2),
        (
            ["Good day.", "yes", "and then", "NASA", "A ROW OF ANOTHER CORPUS"],
            [(False, False)] * 4 + [(True, True)],
        ),
    ],
)
def test_what_a_label_lacks_is_judged_by_the_whole_set(texts, wanted):
    assert list(map(Lacks.shared_by(texts).of_row, texts)) == wanted


@pytest.mark.parametrize(
    ("label", "heard", "wanted"),
    [
        ("MISTER LI HAD FIVE HUNDRED TOO", "Mr. Li had 500, too.", "Mister Li had five hundred, too."),
        ("A WELL KNOWN FERRY ISN'T IT", "A well-known fairy, isn't it?", "A well-known ferry, isn't it?"),
        ("HE LEFT AND WHEN IT RAINED", "He left. When it rained", "He left. And when it rained"),
        ("WE GO SHE SAID", "We go now, she said.", "We go, she said."),
        ("IT COST TEN PERCENT MORE", "It cost 10% more.", "It cost ten percent more."),
        ("Call Zorblat now it is late", "Call sore blood now. It is late.", "Call Zorblat now. It is late."),
        ("well, ann, go", "Well Ann. Go", "Well, Ann, Go"),
        ("que tal estas", "\u00bfQue tal est\u00e1s?", "\u00bfQue tal estas?"),
        ("明天我坐火车去上海", "明天\uff0c我坐汽车去上海。", "明天\uff0c我坐火车去上海。"),
        ("NOTHING I SAY IS HEARD", "Thanks, for watching!", "Nothing I say is heard"),
        ("♪", "Music.", "♪"),
    ],
)  # fmt: skip
def test_the_words_are_the_labels_and_what_it_lacks_is_the_models(label, heard, wanted):
    part = Part(Segment(0, 3, label), Lacks.shared_by([label]), False)
    assert [segment.text for segment in completed([part], [Segment(0, 3, heard)])[0]] == [wanted]


def test_capitals_are_lowered_as_the_language_does():
    for language, label, wanted in (
        ("tr", "SU ILIK", "Su \u0131l\u0131k"),
        ("it", "SU I MONTI", "Su i monti"),
    ):
        part = Part(Segment(0, 3, label), Lacks(True, True), False)
        assert completed([part], [Segment(0, 3, "Su")], language)[0][0].text == wanted


def test_times_are_the_datas_then_the_models_and_then_the_clips_borders():
    parts = [
        Part(Segment(0, 4, "One two. Three."), Lacks(), True),
        Part(Segment(4, 9, "Four five. Six."), Lacks(), False),
        Part(Segment(9, 12, "Seven."), Lacks(), False),
    ]
    heard = [(0.5, 2, "One two."), (2, 3.5, "Three."), (4.2, 6, "Four five."), (6.5, 20, "Six. Heaven.")]
    assert completed(parts, [Segment(*x) for x in heard])[0] == [
        (0, 4, "One two. Three."),
        (4.2, 6, "Four five."),
        (6.5, 9, "Six."),
        (9, 12, "Seven."),
    ]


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
