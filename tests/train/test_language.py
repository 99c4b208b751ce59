import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import samebits
from samebits import DataOptions, InputError, Recipe
from samebits.data.text_tokens import train_tokenizer
from samebits.layers.placement import step_on_one_cpu
from samebits.models.assets import Assets
from samebits.models.gpt2 import GPT2, GPT2Config
from samebits.models.runtime import LanguageRuntime
from samebits.quant import Float16, NNCFInt
from samebits.targets.base import relative_l2
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from tests.data.text_samples import VOCAB, prose, tokenizer_files, turns, write_rows
from tests.models import qwen_checkpoints as qwen

SHAPE = {"vocab_size": VOCAB, "n_positions": 22, "n_embd": 16, "n_layer": 1, "n_head": 2}
ROWS = [np.random.default_rng(n).integers(VOCAB, size=n).tolist() for n in (22, 5, 9, 22, 5, 3, 14, 22, 20)]


def upstream_gpt2(seed):
    torch.manual_seed(seed)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SHAPE, initializer_range=0.3)).eval()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model and a teacher, each also in transformers."""
    upstream = [upstream_gpt2(0), upstream_gpt2(0)]
    upstream[1].transformer.h[0].mlp.c_proj.weight.data *= 0.7
    folders = [tmp_path_factory.mktemp("gpt2") for _ in upstream]
    for model, folder in zip(upstream, folders, strict=True):
        model.save_pretrained(folder)
    return [samebits.load(folder) for folder in folders], upstream


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@torch.no_grad()
def expected_metrics(model, teacher):
    ours, theirs = (
        torch.cat([m(torch.tensor([row])).logits[0, :-1] for row in ROWS]).log_softmax(-1)
        for m in (model, teacher)
    )
    loss = torch.nn.functional.nll_loss(ours, torch.tensor([i for row in ROWS for i in row[1:]])).item()
    return {
        "perplexity": np.exp(loss),
        "loss": loss,
        "kl": torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean").item(),
        "top1_agreement": (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(),
        "tokens": len(ours),
    }


class TorchRuntime(LanguageRuntime):
    name = "PyTorch"

    def __init__(self, model, max_length=None):
        self.model, self.max_length = model, max_length

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.as_tensor(ids)).logits.numpy()


def test_scores_of_packed_rows_equal_pytorchs_of_separate_ones(pair, rows, monkeypatch):
    monkeypatch.setattr(Objective, "logits_at_once", 20 * VOCAB)
    (model, teacher), upstream = pair
    expected = expected_metrics(*upstream)
    assert 0 < expected["top1_agreement"] < 1
    metrics = samebits.evaluate(model, rows, teacher=teacher)
    assert metrics.pop("runtime") == "JAX" and metrics == pytest.approx(expected, rel=1e-4)


def test_a_runtime_is_scored_in_the_models_place(pair, rows):
    (model, _), upstream = pair
    task, runtime = LanguageTask(model, model, DataOptions()), TorchRuntime(upstream[1])
    assert task.evaluate(task.read(rows), runtime) == pytest.approx(
        expected_metrics(*upstream[::-1]), rel=1e-4
    )
    assert task.evaluate(task.read(rows)) == pytest.approx(
        expected_metrics(upstream[0], upstream[0]), rel=1e-4
    )
    assert len(task.read(rows, runtime=TorchRuntime(None, 8)).examples[0]["ids"]) == 8


def plain_loss(model, teacher, batch, objective):
    """The objective from all the logits at once."""
    ids, segments, counted = batch["ids"], batch["segments"], batch["scored"][:, 1:]
    ours, theirs = (jax.nn.log_softmax(m(ids, segments))[:, :-1] for m in (model, teacher))
    states, wanted = (m.hidden(ids, segments)[:, :-1] * counted[..., None] for m in (model, teacher))
    entropy = -(jnp.take_along_axis(ours, ids[:, 1:, None], -1)[..., 0] * counted).sum()
    kl = ((jnp.exp(theirs) * (theirs - ours)).sum(-1) * counted).sum()
    distance = counted.sum() * jnp.square(states - wanted).sum() / jnp.square(wanted).sum()
    return (1 - objective.distill) * entropy + objective.distill * (kl + objective.hidden_weight * distance)


@pytest.mark.parametrize(
    "objective",
    [pytest.param(Objective(distill=1), marks=pytest.mark.slow), Objective(distill=0.3, hidden_weight=2)],
)
def test_the_chunked_loss_equals_the_plain_one_in_value_and_gradient(pair, rows, objective):
    objective = dataclasses.replace(objective, logits_at_once=30 * VOCAB)
    model, teacher = pair[0]
    task = LanguageTask(model, teacher, DataOptions())
    batch = task.batch(task.read(rows).examples[:], objective, None)

    def results(loss):
        scaled = nnx.jit(
            nnx.value_and_grad(lambda model, teacher: loss(model, teacher, batch, objective) / 7)
        )
        return jax.tree.leaves(scaled(model, teacher))

    wanted = results(plain_loss)
    for skips_chunks in (False, True):
        with step_on_one_cpu(skips_chunks):
            for found, expected in zip(results(lambda *inputs: task.loss(*inputs)[0]), wanted, strict=True):
                assert relative_l2(found, expected) < 1e-4


def test_a_training_step_never_holds_all_the_logits():
    batch, time, vocab = 4, 512, 248_320
    graph, state = nnx.split(GPT2(GPT2Config(**SHAPE | {"vocab_size": vocab, "n_positions": time})))
    ones = np.ones((batch, time), np.int32)

    def loss(state, teacher, batch):
        return LanguageTask.loss(
            nnx.merge(graph, state), nnx.merge(graph, teacher), batch, Objective(distill=0.5)
        )[0]

    step = jax.jit(jax.value_and_grad(loss)).lower(
        state, state, {"ids": ones, "segments": ones, "scored": ones > 0}
    )
    used = step.compile().memory_analysis().temp_size_in_bytes
    assert used < 4 * batch * time * vocab / 4


class SharedScale(Float16):
    """Rounds against the largest value at any position."""

    def apply(self, w, state):
        step = jnp.abs(w).max(axis=1, keepdims=True) / 3
        return jnp.round(w / step) * step


@pytest.mark.slow
@pytest.mark.parametrize("format", [Float16(), SharedScale()], ids=["causal", "looks ahead"])
def test_a_recipe_that_looks_ahead_is_also_scored_token_by_token(pair, tmp_path, format):
    model, rows = nnx.clone(pair[0][0]), [row for row in ROWS if len(row) == 22]
    samebits.quantize(
        model, Recipe([("*.c_fc", NNCFInt(group_size=16))], [("transformer.ln_f.output", format)])
    )
    task = LanguageTask(model, None, DataOptions())
    metrics = task.evaluate(task.read(write_rows(tmp_path / "a.jsonl", rows)))
    if type(format) is Float16:
        assert list(metrics) == ["perplexity", "loss", "tokens"]
        return
    cache, losses, extend = model.new_cache(3, 22), [], nnx.jit(lambda model, *inputs: model.extend(*inputs))
    for ids, targets in zip(np.transpose(rows), np.transpose(rows)[1:], strict=False):
        logits, cache = extend(model, ids[:, None], cache)
        losses.append(
            torch.nn.functional.cross_entropy(torch.tensor(np.array(logits)[:, 0]), torch.tensor(targets))
        )
    assert metrics["token_by_token_perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert metrics["token_by_token_window_perplexity"] == pytest.approx(metrics["perplexity"], rel=1e-5)
    assert metrics["token_by_token_perplexity"] != pytest.approx(metrics["perplexity"], rel=1e-3)
    assert metrics["token_by_token_tokens"] == 63


def test_plain_inputs_have_no_padding(pair, tmp_path):
    task = LanguageTask(pair[0][0], None, DataOptions(sequence_length=8))
    (batch,) = task.spread_inputs(task.read(write_rows(tmp_path / "a.jsonl", [[5, 6, 7]])), 4)
    assert batch["ids"].tolist() == [[5, 6, 7, 5, 6, 7, 5, 6]]


def test_only_a_new_model_gets_a_new_tokenizer(tmp_path):
    (data := tmp_path / "a.txt").write_text(prose(100), encoding="utf-8")
    task = LanguageTask(model := samebits.create("gpt2", SHAPE), None, DataOptions(skip_bad_rows=True))
    with pytest.raises(InputError, match="--tokenizer"):
        task.read(data)
    task.prepare_new_model(data)
    assert task.read(data).examples
    model.assets = own = Assets(tokenizer_files())
    task.prepare_new_model(data)
    assert model.assets == own


def test_options_that_do_not_fit_the_model_are_named(tmp_path, rows, caplog):
    Assets(tokenizer_files()).write(tmp_path)
    options, size = DataOptions(tokenizer=str(tmp_path)), Assets(tokenizer_files()).tokenizer.get_vocab_size()
    small, large, model = (
        samebits.create("gpt2", SHAPE | {"vocab_size": n}) for n in (size - 1, 2000, VOCAB)
    )
    with pytest.raises(
        InputError, match=f"the tokenizer has {size} tokens, and the model has only {size - 1}"
    ):
        samebits.evaluate(small, rows, options=options)
    large.assets = model.assets = Assets(tokenizer_files())
    LanguageTask(large, None, options)
    assert "and the model 2000: is it the right one?" in caplog.text
    with pytest.raises(InputError, match="sequence_length is 23; the model takes from 2 to 22"):
        LanguageTask(model, None, DataOptions(sequence_length=23)).read(rows)
    teacher = samebits.create("gpt2", SHAPE | {"n_embd": 8})
    task = LanguageTask(model, teacher, DataOptions())
    with pytest.raises(InputError, match="hidden_weight needs a teacher as wide"):
        task.check(Objective(distill=1, hidden_weight=1), augment=False)
    with pytest.raises(InputError, match="augment means nothing"):
        task.check(Objective(distill=0), augment=True)
    teacher.assets = Assets(train_tokenizer(["other words"], VOCAB, chat=False))
    with pytest.raises(InputError, match="the teacher's tokenizer has other tokens"):
        LanguageTask(model, teacher, DataOptions())


def test_distilgpt2_has_transformers_perplexity_on_real_text(shared, tmp_path):
    name, text = (
        "distilbert/distilgpt2",
        (shared / "data/wikitext2/wiki.valid.raw").read_text(encoding="utf-8"),
    )
    model, tokenizer = samebits.load(name), transformers.AutoTokenizer.from_pretrained(name)
    task = LanguageTask(model, None, DataOptions())
    windows = task.read(shared / "data/wikitext2/wiki.valid.raw").examples
    assert [i for w in windows for i in w["ids"][w["segments"] != 0]] == tokenizer(text)["input_ids"]

    (tmp_path / "a.txt").write_text(text[:3000], encoding="utf-8")
    upstream, total, count = transformers.AutoModelForCausalLM.from_pretrained(name), 0, 0
    for ids in torch.tensor([tokenizer(text[:3000])["input_ids"]]).split(256, dim=1):
        total, count = (
            total + upstream(ids, labels=ids).loss.item() * (ids.numel() - 1),
            count + ids.numel() - 1,
        )
    metrics = task.evaluate(task.read(tmp_path / "a.txt"))
    assert metrics == pytest.approx(
        {"perplexity": np.exp(total / count), "loss": total / count, "tokens": count}, rel=1e-4
    )


@pytest.mark.slow
def test_a_new_hybrid_learns_conversations_from_the_command_line(tmp_path, cli):
    answers = {"the cat": "sat on a mat", "1984": "naïve 世界", "a mat": "it's the cat"}
    write_rows(tmp_path / "chat.jsonl", [{"messages": turns(*pair)} for pair in answers.items()] * 20)
    settings = {
        "model": "new:deltanet",
        "architecture": qwen.SHAPE | {"vocab_size": 300},
        "data": "chat.jsonl",
    }
    settings |= {"sequence_length": 64, "steps": 150, "learning_rate": 0.01, "out": "run"}
    (tmp_path / "chat.yaml").write_text(json.dumps(settings))
    assert cli("train", "--config", tmp_path / "chat.yaml")[0] == 0
    for question, answer in answers.items():
        assert cli("generate", tmp_path / "run", "--chat", "--prompt", question)[:2] == (0, answer + "\n")
