"""What the trainer does on an accelerator, run on the CPU against what it does there."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
from samebits import RunError, TrainConfig, quant
from samebits.layers.stack import _repeats
from samebits.machine import Device
from samebits.quant import NNCFInt, Recipe, Rule
from samebits.targets.base import relative_l2
from samebits.tasks.base import DISTANCE
from samebits.tasks.options import DataOptions
from samebits.tasks.speech.task import SpeechTask
from samebits.train import device_check, devices
from samebits.train.stepper import Stepper, StepResult, make_stepper
from tests import families
from tests.platforms import as_a_gpu
from tests.whispers import tiny_whisper

pytestmark = pytest.mark.slow

GPU = Device("gpu", 8e10)


def first_step(family):
    model, teacher = families.student_and_teacher(family, repeats=2)
    stepper = make_stepper(model, teacher, families.loss_of(family), TrainConfig(clip_norm=0.01))
    result = stepper(0, [families.batch_of(family)]).fetch()
    return stepper.step.stacked, result, jax.device_get(optax.tree.get(stepper.state.optimizer, "mu"))


@pytest.mark.parametrize("family", families.SHAPES)
def test_a_step_has_the_cpus_loss_and_gradient(family):
    _, expected, wanted = first_step(family)
    with as_a_gpu():
        stacked, result, found = first_step(family)
    assert stacked and result == pytest.approx(expected, rel=1e-5)
    size = max(map(np.linalg.norm, wanted.values()))  # Some gradients are zero but for rounding.
    for path, x in wanted.items():
        assert np.linalg.norm(found[path] - x) <= 1e-4 * np.linalg.norm(x) + 1e-6 * size, path


def lowered(family, platform, repeats=2):
    model, teacher = families.student_and_teacher(family, repeats=repeats)
    mesh = jax.sharding.AbstractMesh((4, 2), devices.AXES, devices.AXIS_TYPES)
    config = TrainConfig(dtype="bfloat16", remat=True)
    step = make_stepper(model, teacher, families.loss_of(family), config, mesh, device=GPU).step
    rows = devices.by_example(mesh)
    batch = {
        k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows) for k, x in families.batch_of(family).items()
    }
    flat = jax.jit(lambda *arguments: jax.tree.leaves(step(*arguments)))
    exported = jax.export.export(flat, platforms=[platform])(step.state, step.teacher, batch, 0)
    assert exported.nr_devices == 8
    return exported.mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("family", families.SHAPES)
def test_a_bfloat16_step_on_eight_devices_needs_no_host_and_no_float32_product(family, platform):
    text = lowered(family, platform)
    assert not re.findall(r"callback|stablehlo\.(?:send|recv|infeed|outfeed)|_xla_buffer_placement", text)
    assert platform == "cuda" or "f64" not in text
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    # Only the delta rule's decays and inverses ask for float32.
    wide = [line for line in products if "xf32>" in line.rpartition("->")[0] and "HIGHEST" not in line]
    assert products and all("batching" in line for line in wide)


def test_a_deeper_model_has_no_more_products_to_compile():
    assert lowered("deltanet", "cuda").count("dot_general") == lowered("deltanet", "cuda", 5).count(
        "dot_general"
    )


def test_layers_are_cut_into_the_longest_repeats():
    assert list(_repeats("aaabaaab")) == [(0, 4, 2)]
    assert list(_repeats("xaaaaby")) == [(0, 1, 1), (1, 1, 4), (5, 1, 1), (6, 1, 1)]


def train_a_line(out):
    x = np.random.default_rng(0).normal(size=(40, 16)).astype(np.float32)
    x[7] = np.inf

    def loss(model, batch):
        return jnp.square(model(batch["x"]) - 1).mean()

    model, seen = nnx.Linear(16, 4, rngs=nnx.Rngs(0)), {}
    recipe = Recipe([Rule("*", NNCFInt(group_size=16))])
    samebits.finetune(
        model=model, data=[{"x": row} for row in x], out=out, recipe=recipe,
        loss=loss, on_step=seen.__setitem__, steps=25, batch_size=4, save_every=12, learning_rate=0.01,
    )  # fmt: skip
    return seen


def test_the_loop_runs_ahead_of_its_metrics_and_reports_the_same(tmp_path, monkeypatch):
    expected, events = train_a_line(tmp_path / "cpu"), []
    for owner, name in ((Stepper, "__call__"), (StepResult, "fetch")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, m=method, n=name: events.append(n) or m(*a))
    with as_a_gpu():
        found = train_a_line(tmp_path / "gpu")
    assert events.index("fetch") > 2
    assert list(found) == list(range(1, 26))
    assert sum(not np.isfinite(metrics["loss"]) for metrics in found.values()) >= 2
    for step, metrics in expected.items():
        assert found[step] == pytest.approx(metrics, rel=1e-4, nan_ok=True)
    kernels = [
        samebits.load(tmp_path / name, into=nnx.Linear(16, 4, rngs=nnx.Rngs(1)))(np.eye(16))
        for name in ("cpu", "gpu")
    ]
    assert relative_l2(*kernels) < 1e-4


def test_the_teacher_transcribes_whole_batches_to_the_same_tokens(speech, monkeypatch):
    model, sizes = tiny_whisper(), []
    greedy = type(model).greedy
    monkeypatch.setattr(type(model), "greedy", lambda *a: sizes.append(len(a[1])) or greedy(*a))

    def tokens():
        task = SpeechTask(model, model, DataOptions(batch_size=4))
        clips = task.read(speech).examples
        return [
            task.batch(part, DISTANCE, None)["teacher_tokens"] for part in (clips[:4], clips[2:6], clips[1:5])
        ]

    expected = tokens()
    sizes.clear()
    monkeypatch.setattr(Device, "is_accelerator", True)
    assert np.array_equal(tokens(), expected)
    assert sizes == [4, 4]


def test_a_device_that_rounds_another_way_stops_the_run(tmp_path, monkeypatch):
    results, calls = device_check._results, []

    def off_by_a_bit(format, w, hard, state, device):
        calls.append(device)
        return results(
            format, w, hard if len(calls) == 1 else np.nextafter(hard, np.float32(9)), state, device
        )

    monkeypatch.setattr(device_check, "_results", off_by_a_bit)
    monkeypatch.setattr(Device, "is_accelerator", True)
    device_check._first_difference.cache_clear()
    with pytest.raises(RunError, match=r"computes other codes than a CPU does for"):
        train_a_line(tmp_path / "run")
    device_check._first_difference.cache_clear()


@pytest.mark.parametrize(
    ("format", "difference"), [(quant.Q4_0(), "scales"), (quant.IQ4_NL(), None)], ids=str
)
def test_only_a_search_may_find_other_scales_on_a_device(format, difference, monkeypatch):
    fit, nudges = type(format).fit, iter((1, 2, 3))

    def another_each_time(self, w):
        return fit(self, w * next(nudges))

    monkeypatch.setattr(type(format), "fit", another_each_time)
    cpu = jax.local_devices(backend="cpu")[0]
    assert device_check._first_difference.__wrapped__(format, (4, 64), cpu, cpu) == difference
