"""Trains every family on the devices that the environment gives, and writes what it saw to a file."""

import sys

import jax
import numpy as np
import optax

from samebits import TrainConfig
from samebits.train import devices
from samebits.train.stepper import make_stepper
from tests import families


def observe(family, mesh):
    model, teacher = families.student_and_teacher(family)
    batch = families.batch_of(family)
    config = TrainConfig(steps=20, learning_rate=1e-3, clip_norm=1e9)
    stepper = make_stepper(model, teacher, families.loss_of(family), config, mesh)
    first = stepper(0, [batch]).fetch().loss
    # After one step, Adam's first moment is a tenth of the gradient.
    fetch = devices.fetch if jax.process_count() > 1 else np.array
    gradient = np.concatenate(
        [fetch(x).ravel() for x in optax.tree.get(stepper.state.optimizer, "mu").values()]
    )
    last = [stepper(step, [families.batch_of(family, step % 2)]).fetch().loss for step in range(1, 21)][-1]
    held = jax.tree.leaves((stepper.state.params, stepper.state.optimizer))
    size = sum(x.addressable_shards[0].data.nbytes for x in held)
    return {"first": first, "gradient": gradient, "last": last, "bytes": size}


if __name__ == "__main__":
    devices.join(asked=False)
    seen = {family: observe(family, devices.mesh_of(jax.devices(), 4)) for family in families.SHAPES}
    if devices.is_main_process():
        np.savez(sys.argv[1], **{f"{family}/{key}": x for family in seen for key, x in seen[family].items()})
