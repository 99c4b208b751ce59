"""Running an accelerator's code on the CPU."""

import contextlib
from unittest import mock

import jax

from samebits.machine import Device


@contextlib.contextmanager
def branches_of(platform):
    """Makes `lax.platform_dependent` choose for `cuda` or `tpu`. `cpu` changes nothing."""

    def choose(*arguments, default=None, **branches):
        return branches.get(platform, default)(*arguments)

    if platform == "cpu":
        yield
        return
    jax.clear_caches()
    try:
        with mock.patch.object(jax.lax, "platform_dependent", choose):
            yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def as_a_gpu():
    """CUDA's branches, and whatever the trainer does differently on an accelerator."""
    with branches_of("cuda"), mock.patch.object(Device, "is_accelerator", True):
        yield
