import json
import shlex
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import jiwer
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import DataOptions, InputError, Recipe
from samebits.data.error_rate import normalize
from samebits.layers.slots import slots
from samebits.quant import NNCFInt
from samebits.reports import charts, samples
from samebits.reports.weights import weight_errors
from samebits.tasks.language import scores as language_scores
from samebits.tasks.language.task import LanguageTask
from samebits.tasks.scores import Scores
from samebits.tasks.speech import scores as speech_scores
from samebits.tasks.speech.task import SpeechTask
from tests.data.text_samples import VOCAB, prose, tokenizer_files, write_rows
from tests.models import parakeets
from tests.whispers import INT4, write_wav

pytestmark = pytest.mark.slow

MARKUP = "<script>alert(1)</script> $x^$ &amp; {{ 7 * 7 }}"
RECIPE = Recipe([("*.c_fc", NNCFInt(group_size=16))])
USUAL = {"model": "models/the float", "recipe": "int4.yaml", "data": "train.jsonl"}


class Page(HTMLParser):
    """`scores[model][metric]`, the tags and ids, and the text."""

    def __init__(self, path):
        super().__init__()
        self.scores, self.tags, self.ids, self.links, self.text, self.command = {}, [], [], [], "", ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.ids += [attributes["id"]] if "id" in attributes else []
        self.links += [value for name, value in attributes.items() if name.endswith(("href", "src"))]
        if tag == "data":
            self.scores.setdefault(self.ids[-1], {})[attributes["class"]] = float(attributes["value"])

    def handle_data(self, data):
        self.text += data
        if self.tags[-1:] == ["pre"]:
            self.command += data


def edit_record(run, **changes):
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | changes))
    return record


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A folder with a float GPT-2, the same quantized, its recipe and text."""
    home = tmp_path_factory.mktemp("home")
    sizes = {"vocab_size": VOCAB, "n_positions": 128, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = samebits.create("gpt2", sizes)
    for slot in slots(model).values():
        slot.set_latent(slot.value() * (1 if slot.kind == "vector" else 4))
    model.assets = model.assets.updated(tokenizer_files())
    samebits.export(model, home / "models" / "the float", to="safetensors")
    write_rows(home / "train.jsonl", [{"text": prose(60, seed)} for seed in range(6)])
    write_rows(home / "<b>dev.jsonl", [{"text": f"<script>$x^$ {prose(30, seed)}"} for seed in range(9)])
    RECIPE.write(home / "int4.yaml")
    samebits.quantize(model := samebits.load(home / "models" / "the float"), RECIPE)
    samebits.save(model, home / "quantized")
    return home


@pytest.fixture(scope="module")
def home(inputs):
    """The inputs, and a run with adapters that was trained with paths relative to their folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(inputs)
        settings = {"steps": 2, "calibration_batches": 1, "guided_rounding": False, "adapter_rank": 2}
        samebits.finetune(**USUAL | settings, eval_data="<b>dev.jsonl", learning_rate=0.01, out="run")
    return inputs


@pytest.fixture
def run(home, tmp_path):
    """The run. Whatever a test does to `home` is undone."""
    backup = shutil.copytree(home, tmp_path / "backup")
    yield home / "run"
    shutil.rmtree(home)
    backup.rename(home)


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing is most of a tiny report's time."""
    for name in ("intervals", "curve", "profile", "ranking"):
        monkeypatch.setattr(charts, name, lambda title, caption, *_, **__: charts.Chart(title, caption, ""))


@pytest.fixture
def no_samples(monkeypatch):
    """Each length of prompt costs a compilation."""
    monkeypatch.setattr(samples, "prompts_of", lambda windows: [])


def test_every_model_has_the_scores_that_eval_gives(run, cli, monkeypatch):
    monkeypatch.setattr(samples, "_PROMPTS", 1)
    original, data = run.parent / "models" / "the float", run.parent / "<b>dev.jsonl"
    edit_record(run, best_step=2)
    assert cli("report", run)[:2] == (0, f"{run / 'report.html'}\n")
    page = Page(run / "report.html")
    shared = ["--data", data, "--teacher", original]
    commands = {
        "float": ["eval", original, *shared],
        "rounded": ["eval", original, *shared, "--recipe", run.parent / "int4.yaml"],
        "calibrated": ["eval", run / "start", *shared],
        "trained": shlex.split(page.command)[1:],
    }
    assert list(page.scores) == list(commands)
    for name, command in commands.items():
        wanted = json.loads(cli(*command, "--json")[1])
        assert page.scores[name] == {key: wanted[key] for key in ("kl", "perplexity", "loss")}
    for words in ("Training loss", "Changed codes", "KL during training", "int4_sym, groups of 16"):
        assert words in page.text
    assert f"{samebits.inspect(run).bytes:,} bytes" in page.text
    assert "<b>dev.jsonl" in page.text and "<script>$x^$" in page.text
    assert "script" not in page.tags and "svg" in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert len(set(page.ids)) == len(page.ids)


def test_what_has_moved_is_left_out_until_its_flag_names_it(run, no_charts, no_samples, caplog):
    original = (run.parent / "models").rename(run.parent / "elsewhere") / "the float"
    data = (run.parent / "<b>dev.jsonl").rename(run.parent / "dev.jsonl")
    page = Page(samebits.report(run))
    assert page.scores == {}
    for words in ("name it with --data", "name the float one with --teacher"):
        assert words in page.text and words in caplog.text
    page = Page(samebits.report(run, data, teacher=original, out=run.parent / "new" / "page.html"))
    assert [name for name in page.scores if name != "best"] == ["float", "rounded", "calibrated", "trained"]
    assert "the run's evaluation data" in page.text


def test_an_unfinished_run_without_held_out_data_says_so(run, no_charts, no_samples, monkeypatch):
    monkeypatch.setattr("samebits.reports.findings._TRAINING_SAMPLE", 2)
    record = edit_record(run)
    none = {"eval_data": None}
    edit_record(run, config=record["config"] | none | {"steps": 50}, paths=record["paths"] | none)
    text = Page(samebits.report(run)).text
    for words in ("step 2 of 50", "scores are on training data", "2 windows of 128 tokens"):
        assert words in text


def test_relative_paths_are_found_from_another_directory(home, no_charts, no_samples, tmp_path):
    page = Page(samebits.report(home / "run", out=tmp_path / "page.html"))
    assert {"float", "rounded", "calibrated", "trained"} <= page.scores.keys()
    assert str(home / "<b>dev.jsonl") in page.text


def test_changed_float_weights_are_not_taken_for_the_runs(run, no_charts, no_samples):
    original = run.parent / "models" / "the float"
    model = samebits.load(original)
    bias = slots(model)["transformer.ln_f.bias"]
    bias.set_latent(bias.value() + 0.1)
    shutil.rmtree(original)
    samebits.save(model, original)
    page = Page(samebits.report(run))
    assert "float" not in page.scores and "its weights have changed" in page.text


@pytest.mark.parametrize(
    ("settings", "models", "sentence"),
    [
        ({"calibration_batches": 1}, ["float", "rounded", "calibrated"], "no trained model"),
        ({"calibrate": False}, ["float", "rounded"], "did not calibrate"),
        ({"recipe": "none"}, ["float", "untrained"], "quantizes nothing"),
        (
            {"model": "quantized", "recipe": None},
            ["float", "rounded", "loaded", "untrained"],
            "did not calibrate",
        ),
    ],
)
def test_runs_without_steps(inputs, tmp_path, no_charts, no_samples, monkeypatch, settings, models, sentence):
    monkeypatch.chdir(inputs)
    samebits.finetune(**USUAL | settings, steps=0, out=tmp_path / "run")
    page = Page(samebits.report(tmp_path / "run"))
    assert list(page.scores) == models
    assert sentence in page.text and "there are no curves" in page.text


def test_new_music_has_notes_and_no_float_model(tmp_path, no_charts):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    middle_c = [39 + 60 * 13 + 8, 17_227, 16_776]
    data = write_rows(tmp_path / "ids.jsonl", [[6, 0, *middle_c * 4]])
    run = tmp_path / "run"
    samebits.finetune(model="new:aria", architecture=sizes, data=data, sequence_length=16, steps=0, out=run)
    page = Page(samebits.report(run))
    assert {name: list(scores) for name, scores in page.scores.items()} == {
        "untrained": ["perplexity", "loss"]
    }
    assert "began from random weights" in page.text and "PromptC4" in page.text


def test_speech_has_transcripts_and_the_scores_of_whole_recordings(
    whisper_checkpoint, speech, tmp_path, no_charts
):
    write_wav(tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 40_000))
    texts = {tmp_path / "long.wav": MARKUP, speech.parent / "0.wav": "a ferry"}
    data = write_rows(tmp_path / "rows.jsonl", [{"audio": str(a), "text": text} for a, text in texts.items()])
    INT4.write(recipe := tmp_path / "int4.yaml")
    run = tmp_path / "run"
    samebits.finetune(model=whisper_checkpoint, recipe=recipe, data=data, steps=0, calibrate=False, out=run)
    page, wanted = Page(samebits.report(run)), samebits.evaluate(run, data)
    assert list(page.scores) == ["float", "rounded"]
    assert page.scores["rounded"] == {key: wanted[key] for key in ("kl", "wer", "loss")}
    assert MARKUP in page.text and "script" not in page.tags

    task = SpeechTask(samebits.load(run), None, DataOptions())
    dataset = task.read(data)
    scores = speech_scores.example_scores(task, dataset)
    assert (len(dataset.examples), len(scores.sums["wer"])) == (3, 2)
    pairs = (list(map(normalize, side)) for side in (texts.values(), scores.transcripts))
    assert wanted["wer"] == jiwer.wer(*pairs)

    page = Page(samebits.report(run, tmp_path / "long.wav"))
    assert list(page.scores["rounded"]) == ["kl"] and "has no transcripts" in page.text


def test_an_encoder_without_a_head_has_its_states_error(speech, tmp_path, no_charts):
    samebits.save(parakeets.tiny(), model := tmp_path / "float")
    Recipe([("*.linear1", NNCFInt(group_size=8))]).write(recipe := tmp_path / "int4.yaml")
    run, settings = tmp_path / "run", {"steps": 0, "calibrate": False, "max_examples": 2}
    samebits.finetune(model=model, recipe=recipe, data=speech, out=run, **settings)
    page = Page(samebits.report(run))
    wanted = samebits.evaluate(run, speech, teacher=model, options=DataOptions(max_examples=2))
    assert page.scores == {"float": {"state_error": 0}, "rounded": {"state_error": wanted["state_error"]}}
    assert "has no head, so there are no transcripts" in page.text


def test_each_windows_sums_are_its_own(home):
    model = samebits.load(home / "run")
    task = LanguageTask(model, samebits.load(home / "models" / "the float"), DataOptions())
    dataset = task.read(home / "<b>dev.jsonl")
    sums = language_scores.example_scores(task, dataset).sums["loss"]
    batch = language_scores.stacked(dataset.examples[:], len(sums))
    logits = np.asarray(nnx.jit(type(model).__call__)(model, batch["ids"], batch["segments"]), float)[:, :-1]
    losses = (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, batch["ids"][:, 1:, None], -1)[..., 0]
    )
    counted = batch["scored"][:, 1:]
    np.testing.assert_allclose(sums.T, [(losses * counted).sum(1), counted.sum(1)], rtol=1e-5)  # float32 sums


def test_intervals_match_the_standard_error_and_are_paired():
    values = np.random.default_rng(0).normal(5, 1, 400)
    ours, twice = (Scores({"loss": np.stack([k * values, np.ones(400)], 1)}) for k in (1, 2))
    reach = 1.96 * values.std() / 20
    # 2,000 draws place these quantiles to about 0.003.
    assert ours.interval("loss") == pytest.approx((values.mean() - reach, values.mean() + reach), abs=0.01)
    assert ours.interval("perplexity") == pytest.approx(np.exp(ours.interval("loss")))
    np.testing.assert_allclose(twice.resampled("loss") / ours.resampled("loss"), 2)
    uneven = Scores({"wer": np.array([[1.0, 1], [0, 9]]), "kl": np.array([[1.0, 2], [0, 0]])})
    assert (uneven.mean("wer"), uneven.interval("wer"), uneven.interval("kl")) == (0.1, (0, 1), None)


def test_a_fold_is_not_counted_as_weight_error():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    original = samebits.create("deltanet", sizes)
    norm, matrix, other = (
        f"layers.0.linear_attn.{name}.weight" for name in ("norm", "out_proj", "in_proj_z")
    )
    slots(original)[norm].set_latent(np.full(128, 3))
    samebits.quantize(model := nnx.clone(original), Recipe(folds=["gated_norm"]))
    slots(model)[other].set_latent(1.25 * slots(model)[other].value())
    assert weight_errors(model, original, [matrix, other]) == pytest.approx({matrix: 0, other: 0.25})


def test_an_adapter_counts_as_weight_error(home):
    original, path = samebits.load(home / "models" / "the float"), "transformer.h.0.mlp.c_fc.weight"
    samebits.quantize(model := nnx.clone(original), Recipe(adapter_rank=2))
    adapter = slots(model)[path].weight.adapter
    adapter.b[...] += 0.01
    before, after = (np.asarray(slots(m)[path].weight.unquantized()) for m in (original, model))
    wanted = np.linalg.norm(after - before) / np.linalg.norm(before)
    assert wanted > 0 and weight_errors(model, original, [path]) == pytest.approx({path: wanted})


def test_prompts_come_from_a_windows_longest_document():
    window = {"ids": np.arange(8), "segments": np.array([1, 2, 2, 2, 2, 0, 0, 0])}
    text, chat = (window | {"scored": np.isin(window["ids"], scored)} for scored in ([2, 3, 4], [4]))
    assert samples.prompts_of([text, chat]) == [
        samples.Prompt(0, [1, 2], [3, 4]),
        samples.Prompt(1, [1, 2, 3], [4]),
    ]


def test_labels_in_charts_stay_text():
    name = "</text><script>$\\frac$ & #010200"
    svg = ElementTree.fromstring(charts.ranking("", "", {name: {"trained": 0.1}}).svg)
    assert name in [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_marks_ignore_case_and_punctuation():
    marked = samples._marked_words("A well-known hat, sir!", "a well known cat sir")
    assert [piece for piece, differs in marked if differs] == ["hat,"]


def test_bad_input_is_refused_and_writes_nothing(run):
    for arguments, message in (
        ({"run": run.parent}, "is not a run"),
        ({"run": run / "nothing"}, "no such folder"),
        ({"run": run, "out": run / "run.json"}, "is not an HTML file"),
        ({"run": run, "out": run / "run.json" / "a.html"}, "cannot be written"),
        ({"run": run, "data": run / "nothing.txt"}, "no such file"),
    ):
        with pytest.raises(InputError, match=message):
            samebits.report(**arguments)
    assert not list(run.glob("*.html*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"curve": [{"loss": 1}]}, "curve: item 1: expected a step"),
        ({"config": {"steps": "many"}}, "steps: expected a whole number"),
        ({"config": None}, "config: expected keys and values"),
        ({"paths": {"data": None}, "config": {}}, "names no model or no data"),
    ],
)
def test_a_damaged_record_gets_status_2(run, cli, damage, message):
    edit_record(run, **damage)
    status, output, error = cli("report", run)
    assert (status, output) == (2, "") and "run.json" in error and message in error
