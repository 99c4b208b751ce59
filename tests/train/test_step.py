import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
from benchmarks import full_size
from samebits import InputError, TrainConfig
from samebits.layers.apply import apply_recipe
from samebits.layers.quantizer import StateOffset
from samebits.layers.slots import slots
from samebits.machine import Device
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.quant.format import same_bits
from samebits.targets.base import relative_l2
from samebits.targets.recipes import resolve
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from samebits.train import devices, memory
from samebits.train.stepper import make_stepper
from tests import families


def stepper_for(family, adapter_rank=0, **settings):
    model, teacher = families.student_and_teacher(family, adapter_rank)
    return model, make_stepper(model, teacher, families.loss_of(family), TrainConfig(**settings))


def moments(stepper, name="mu"):
    return optax.tree.get(stepper.state.optimizer, name)


def first_step(family, **settings):
    stepper = stepper_for(family, clip_norm=1e9, **settings)[1]
    loss = stepper(0, [families.batch_of(family)]).fetch().loss
    assert {x.dtype for x in stepper.state.params.values()} == {np.dtype("float32")}
    return loss, np.concatenate([np.ravel(x) for x in moments(stepper).values()])


def test_bfloat16_and_rematerialization_keep_the_gradient():
    loss, gradient = first_step("aria")
    for settings, limit in (({"remat": True}, 1e-6), ({"dtype": "bfloat16"}, 0.05)):
        other_loss, other = first_step("aria", **settings)
        assert other_loss == pytest.approx(loss, rel=limit)
        assert np.linalg.norm(other - gradient) < limit * np.linalg.norm(gradient)
    assert not np.array_equal(other, gradient)


def test_adapters_train_inside_the_quantizer_and_ship_as_plain_codes(tmp_path):
    model, stepper = stepper_for("aria", adapter_rank=2, learning_rate=3e-3, steps=20)
    slot = slots(model)["encode_layers.0.ff_up_proj.weight"]
    latent, before = np.array(slot.weight.latent[...]), slot.encoded()
    assert same_bits(before.codes, slots(families.student_and_teacher("aria")[0])[slot.path].encoded().codes)
    losses = [stepper(step, [families.batch_of("aria")]).loss for step in range(20)]
    stepper.sync()
    assert losses[-1] < 0.9 * losses[0]
    assert np.array_equal(slot.weight.latent[...], latent)
    assert np.linalg.matrix_rank(slot.weight.unquantized() - latent, tol=1e-5) == 2
    assert (slot.encoded().codes != before.codes).mean() > 0.1
    sizes = [sum(x.size for x in moments(s).values()) for s in (stepper, stepper_for("aria")[1])]
    assert sizes[0] < sizes[1] / 4

    assert same_bits(jax.jit(stepper.step.values)(stepper.state, 0)[slot.path], slot.value())
    samebits.save(model, tmp_path / "saved")
    assert samebits.verify(samebits.export(model, tmp_path / "onnx", to="onnx"), against=tmp_path / "saved")


@pytest.mark.parametrize("family", ["conformer", "deltanet"])
def test_at_a_rate_of_zero_only_scales_and_tables_have_gradients_and_moments(family):
    """They move as they do beside weights whose rate is too small to move them."""
    (model, lean), (twin, full) = (stepper_for(family, learning_rate=r, clip_norm=1e9) for r in (0, 1e-30))
    losses = [stepper(0, [families.batch_of(family)]).fetch().loss for stepper in (lean, full)]
    lean.sync()
    full.sync()
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    for name in ("mu", "nu"):
        for path, found in moments(lean, name).items():
            assert relative_l2(found, moments(full, name)[path]) < 1e-4
    offsets = [jax.tree.leaves(nnx.state(m, StateOffset)) for m in (model, twin)]
    assert moments(lean).keys() == lean.state.params.keys()
    assert sum(x.size for x in lean.state.params.values()) == sum(x.size for x in offsets[1])
    assert all(np.any(x) for x in offsets[0])
    assert not [path for path in jax.eval_shape(lean.step.values, lean.state, 0) if "layers" in path]


def test_a_step_that_cannot_fit_says_what_to_change_before_it_compiles(caplog):
    step, batch = stepper_for("gpt2")[1].step, families.batch_of("gpt2")
    needs = memory.needs(step, batch)
    step.options = dataclasses.replace(step.options, device=Device("cpu", needs.total))
    with caplog.at_level(logging.INFO, "samebits"):
        memory.fit_step(step, [batch])
    assert "layers are computed again" in caplog.text
    assert memory.needs(step, batch).activations < needs.activations / 2
    step.options = dataclasses.replace(step.options, device=Device("cpu", needs.weights))
    with pytest.raises(InputError, match="--adapter-rank 16"):
        memory.fit_step(step, [batch])


@pytest.mark.slow
def test_a_nine_billion_hybrid_traces_on_eight_abstract_devices():
    model = DeltaNet(DeltaNetConfig(**full_size.QWEN_9B))
    apply_recipe(model, resolve("onnx-int4", model), state="abstract")
    mesh = jax.sharding.AbstractMesh((8, 1), devices.AXES, devices.AXIS_TYPES)
    loss, config = LanguageTask.training_loss(Objective(distill=0)), TrainConfig(dtype="bfloat16", remat=True)
    step = make_stepper(model, None, loss, config, mesh).step
    batch = {
        name: jax.ShapeDtypeStruct((8, 4096), kind, sharding=devices.by_example(mesh))
        for name, kind in {"ids": "int32", "segments": "int32", "scored": "bool"}.items()
    }
    count = sum(x.size for x in step.state.params.values())
    assert 8.9e9 < count < 9.3e9
    scalar = jax.ShapeDtypeStruct((), jnp.int32)
    after = jax.eval_shape(step, step.state, step.teacher, batch, scalar)[0]
    assert jax.tree.map(jnp.shape, after.params) == jax.tree.map(jnp.shape, step.state.params)
    assert memory.needs(step, batch).optimizer == pytest.approx(count, rel=0.01)
