"""Compiling for H100s that are not there, with XLA's CUDA plugin. Nothing that is compiled here can run.

It needs the plugin, which `make compile-gpu` puts beside the environment's packages, and has to be imported
before JAX starts.
"""

import functools
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
sys.path.append(str(Path(sys.prefix, "cuda-compiler")))

import jax
from jax.experimental import topologies

MEMORY = 84_929_347_584
_CARD = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 }}
runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {MEMORY}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}
"""
_KERNELS = {"fusion", "fusion-start", "custom-call", "copy", "sort"}
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?\S+ = .*?[\]})] ([a-z-]+)\(")


@functools.cache
def cards(count: int = 1) -> list[Any]:
    jax.devices()  # It finds the plugin.
    return topologies.get_topology_desc("h100", "cuda", target_config=_CARD, topology=f"1x1x{count}").devices


def on_a_card(tree: Any) -> Any:
    """The arrays' shapes. Those without a sharding are put on the first card."""
    first = jax.sharding.SingleDeviceSharding(cards()[0])

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        sharding = x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding or first)

    return jax.tree.map(placed, tree)


def ptx(function: Callable[..., Any], *arguments: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_emitter_re": "llvm|ptx"}
        jax.jit(function).lower(*on_a_card(arguments)).compile(options)
        return "\n".join(path.read_text() for path in Path(folder).glob("*.ptx"))


def operations(text: str) -> Counter[str]:
    """How often each operation of compiled HLO runs, outside fusions. Both sides of a `cond` count."""
    bodies = {
        match[2]: (match[3], bool(match[1]))
        for match in re.finditer(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    }

    @functools.cache
    def count(name: str) -> Counter[str]:
        found: Counter[str] = Counter()
        for line in bodies[name][0].splitlines():
            if not (match := _INSTRUCTION.match(line)):
                continue
            found[kind := match[1]] += 1
            if kind == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                assert trips, f"a loop has no known length: {line[:200]}"
                inner = count(re.search(r"body=(%[\w.-]+)", line)[1])
                found.update({key: number * int(trips[1]) for key, number in inner.items()})
            elif kind in ("call", "conditional", "async-start"):
                called = re.findall(
                    r"(?:to_apply=|calls=|_computation=|branch_computations=\{)([^}]*?)(?:\}|, \w+=|$)", line
                )
                for other in re.findall(r"%[\w.-]+", " ".join(called)):
                    found.update(count(other))
        return found

    return count(next(name for name, (_, is_entry) in bodies.items() if is_entry))


def launches(text: str) -> int:
    return sum(number for kind, number in operations(text).items() if kind in _KERNELS)
