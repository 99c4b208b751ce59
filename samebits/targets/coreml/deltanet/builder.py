"""New functions for a hybrid of any config, with the inputs and outputs of the reference program's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits.models.deltanet import DeltaNetConfig
from samebits.targets.coreml.building import Body, shared_const
from samebits.targets.coreml.deltanet import tables
from samebits.targets.coreml.program import Var
from samebits.targets.coreml.ranges import OVERFLOW
from samebits.targets.coreml.token_rows import CANDIDATES

CHUNK = 16

Value = Any
"""A variable of the MIL Builder."""


def functions(
    config: DeltaNetConfig, tensors: Mapping[str, np.ndarray], lengths: Sequence[int]
) -> dict[str, tuple[list[Var], Body]]:
    """`nL` and `tL` for each length, over the layout's fp16 `tensors`. Every scale is 1."""

    def next_token(mb: Any, ids: Value, last: Value) -> Value:
        return _Builder(mb, config, tensors).next_token(ids, last)

    def scores(mb: Any, ids: Value) -> Value:
        return _Builder(mb, config, tensors).scores(ids)

    found: dict[str, tuple[list[Var], Body]] = {}
    for length in lengths:
        found[f"n{length}"] = [Var("ids", "int32", (1, length)), Var("last", "int32", (1,))], next_token
        found[f"t{length}"] = [Var("ids", "int32", (CANDIDATES, length))], scores
    return found


class _Builder:
    """The ops of one function."""

    def __init__(self, mb: Any, config: DeltaNetConfig, tensors: Mapping[str, np.ndarray]) -> None:
        self.mb, self.config, self.tensors = mb, config, tensors
        self._constants: dict[str, Value] = {}

    def next_token(self, ids: Value, last: Value) -> Value:
        mb = self.mb
        x = mb.gather(x=self._layers(ids), indices=last, axis=1)
        logits = self._logits(self._norm(mb.reshape(x=x, shape=[1, -1]), "norm_w1"))
        return mb.cast(x=mb.sub(x=logits, y=self._log_sum_exp(logits)), dtype="fp32", name="lp")

    def scores(self, ids: Value) -> Value:
        mb, (batch, length) = self.mb, ids.shape
        x = self._cut(self._norm(self._layers(ids), "norm_w1"), 1, 0, length - 1)
        total = mb.reshape(x=self._log_sum_exp(self._logits(x)), shape=[batch, length - 1])
        rows = mb.gather(x=self._head(), indices=self._cut(ids, 1, 1, length), axis=0)
        chosen = self._for_softmax(mb.reduce_sum(x=mb.mul(x=x, y=rows), axes=[-1]))
        return mb.cast(x=mb.sub(x=chosen, y=total), dtype="fp32", name="lp")

    def _constant(self, name: str, table: np.ndarray | None = None) -> Value:
        """A learned tensor, or the given table."""
        if name not in self._constants:
            values = self.tensors[name] if table is None else table.astype(np.float16)
            self._constants[name] = shared_const(self.mb, name, values)
        return self._constants[name]

    def _table(self, name: str, *shape: int) -> Value:
        return self._constant(name, tables.by_name(name, shape))

    def _cut(self, x: Value, axis: int, start: int, stop: int) -> Value:
        begin, end = [0] * x.rank, list(x.shape)
        begin[axis], end[axis] = start, stop
        return self.mb.slice_by_index(x=x, begin=begin, end=end)

    def _split(self, x: Value, *widths: int) -> list[Value]:
        ends = np.cumsum(widths).tolist()
        return [self._cut(x, -1, end - width, end) for width, end in zip(widths, ends, strict=True)]

    def _times(self, x: Value, number: float) -> Value:
        return self.mb.mul(x=x, y=np.float16(number))

    def _apply(self, x: Value, matrix: Value, bias: Value = None) -> Value:
        if bias is None:  # The Builder would store a bias of its own for each use.
            bias = self._table(f"zeros_{matrix.shape[0]}", matrix.shape[0])
        return self.mb.linear(x=x, weight=matrix, bias=bias)

    def _linear(self, x: Value, name: str) -> Value:
        bias = self._constant(f"{name}_bias") if f"{name}_bias" in self.tensors else None
        return self._apply(x, self._constant(f"{name}_weight"), bias)

    def _unit(self, x: Value, eps: float, *, by_sum: bool = False) -> Value:
        mb = self.mb
        total = mb.reduce_mean(x=mb.mul(x=x, y=x), axes=[-1], keep_dims=True)
        total = self._times(total, x.shape[-1]) if by_sum else total
        return mb.mul(x=x, y=mb.rsqrt(x=mb.add(x=total, y=np.float16(eps)), epsilon=np.float32(1e-12)))

    def _norm(self, x: Value, weight: str) -> Value:
        return self.mb.mul(x=self._unit(x, self.config.rms_norm_eps), y=self._constant(weight))

    def _head(self) -> Value:
        return self._constant("emb" if self.config.tie_word_embeddings else "head_weight")

    def _for_softmax(self, x: Value) -> Value:
        """The sum over a large vocabulary can pass fp16's range."""
        return self.mb.cast(x=x, dtype="fp32") if self.config.vocab_size >= OVERFLOW else x

    def _logits(self, x: Value) -> Value:
        return self._for_softmax(self._apply(x, self._head()))

    def _log_sum_exp(self, logits: Value) -> Value:
        mb = self.mb
        peak = mb.reduce_max(x=logits, axes=[-1], keep_dims=True)
        total = mb.reduce_sum(x=mb.exp(x=mb.sub(x=logits, y=peak)), axes=[-1], keep_dims=True)
        return mb.add(x=peak, y=mb.log(x=total, epsilon=np.float32(1e-45)))

    def _layers(self, ids: Value) -> Value:
        """The last residual stream, with the ids padded on the right to whole chunks."""
        mb, width = self.mb, self.config.intermediate_size
        if spare := -ids.shape[1] % CHUNK:
            padding = shared_const(mb, "zeros_ids", np.zeros((ids.shape[0], spare), np.int32))
            ids = mb.concat(values=[ids, padding], axis=1)
        x = mb.gather(x=self._constant("emb"), indices=ids, axis=0)
        for number, kind in enumerate(self.config.layer_types):
            prefix, mixer = f"layers_{number}_", self._attention if kind == "full_attention" else self._delta
            x = mb.add(x=x, y=mixer(self._norm(x, f"{prefix}n1_w1"), prefix))
            gate, up = self._split(
                self._linear(self._norm(x, f"{prefix}n2_w1"), f"{prefix}gate_up"), width, width
            )
            x = mb.add(x=x, y=self._linear(mb.mul(x=mb.silu(x=gate), y=up), f"{prefix}down"))
        return x

    def _heads(self, x: Value, count: int) -> Value:
        return self.mb.reshape(x=x, shape=[*x.shape[:2], count, x.shape[2] // count])

    def _swap(self, x: Value) -> Value:
        """Between `[batch, time, heads, size]` and `[batch, heads, time, size]`."""
        return self.mb.transpose(x=x, perm=[0, 2, 1, 3])

    def _repeat(self, x: Value, count: int) -> Value:
        """`[batch, few, time, size]` to `count` heads, with consecutive ones equal."""
        mb, (batch, few, time, size) = self.mb, x.shape
        if few == count:
            return x
        tiled = mb.tile(x=mb.expand_dims(x=x, axes=[2]), reps=[1, 1, count // few, 1, 1])
        return mb.reshape(x=tiled, shape=[batch, count, time, size])

    def _rotate(self, x: Value) -> Value:
        mb, size, theta = self.mb, self.config.rotary_dim, self.config.rope_theta
        cos, sin = (self._constant(k, tables.rotary(k, (x.shape[2], size), theta)) for k in ("cos", "sin"))
        low, high = self._split(x, size // 2, size // 2)
        turned = mb.concat(values=[self._times(high, -1), low], axis=-1)
        y = mb.add(x=mb.mul(x=self._cut(x, -1, 0, size), y=cos), y=mb.mul(x=turned, y=sin))
        return (
            y if size == x.shape[-1] else mb.concat(values=[y, self._cut(x, -1, size, x.shape[-1])], axis=-1)
        )

    def _attention(self, x: Value, prefix: str) -> Value:
        mb, config, (batch, time, _) = self.mb, self.config, x.shape
        heads, few, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        q, k, v = self._split(self._linear(x, f"{prefix}qkv"), 2 * heads * size, few * size, few * size)
        q, gate = self._split(self._heads(q, heads), size, size)
        q = self._rotate(self._swap(self._norm(q, f"{prefix}qn_w1")))
        k = self._rotate(self._swap(self._norm(self._heads(k, few), f"{prefix}kn_w1")))
        scores = self._times(mb.matmul(x=q, y=self._repeat(k, heads), transpose_y=True), size**-0.5)
        weights = mb.softmax(x=mb.add(x=scores, y=self._table("causal_add", time, time)), axis=-1)
        y = self._swap(mb.matmul(x=weights, y=self._repeat(self._swap(self._heads(v, few)), heads)))
        y = mb.reshape(x=mb.mul(x=y, y=mb.sigmoid(x=gate)), shape=[batch, time, heads * size])
        return self._linear(y, f"{prefix}o")

    def _convolve(self, x: Value, prefix: str) -> Value:
        mb, kernel, (batch, time, channels) = self.mb, self.config.linear_conv_kernel_dim, x.shape
        if kernel > 1:
            x = mb.concat(values=[self._table("zpad", batch, kernel - 1, channels), x], axis=1)
        taps = [
            mb.mul(x=self._cut(x, 1, j, j + time), y=self._constant(f"{prefix}conv_{j}"))
            for j in range(kernel)
        ]
        return functools.reduce(lambda a, b: mb.add(x=a, y=b), taps)

    def _softplus(self, x: Value) -> Value:
        """In a form whose exponential cannot overflow."""
        mb = self.mb
        small = mb.add(x=mb.exp(x=self._times(mb.abs(x=x), -1)), y=np.float16(1))
        return mb.add(x=mb.relu(x=x), y=mb.log(x=small, epsilon=np.float32(1e-45)))

    def _delta(self, x: Value, prefix: str) -> Value:
        mb, config, (batch, time, _) = self.mb, self.config, x.shape
        keys, values, heads = config.key_dim, config.value_dim, config.linear_num_value_heads

        def chunks(y: Value) -> Value:
            y = self._repeat(self._swap(y), heads)
            return mb.reshape(x=y, shape=[batch * heads, time // CHUNK, CHUNK, y.shape[-1]])

        mixed, z, b, a = self._split(
            self._linear(x, f"{prefix}qkvzba"), 2 * keys + values, values, heads, heads
        )
        q, k, v = self._split(mb.silu(x=self._convolve(mixed, prefix)), keys, keys, values)
        q, k = (self._unit(self._heads(y, config.linear_num_key_heads), 1e-6, by_sum=True) for y in (q, k))
        step = self._softplus(mb.add(x=a, y=self._constant(f"{prefix}dt_bias")))
        g = mb.mul(x=step, y=self._constant(f"{prefix}negA"))
        v, g, beta = (self._heads(y, heads) for y in (v, g, mb.sigmoid(x=b)))
        y = self._delta_rule(*map(chunks, (q, k, v, g, beta)))
        y = self._swap(mb.reshape(x=y, shape=[batch, heads, time, values // heads]))
        # The queries were not divided by the root of their size, which the norm undoes.
        y = self._unit(y, config.rms_norm_eps * config.linear_key_head_dim)
        y = mb.mul(x=y, y=mb.silu(x=self._heads(z, heads)))
        return self._linear(mb.reshape(x=y, shape=[batch, time, values]), f"{prefix}out")

    def _invert(self, below: Value) -> Value:
        """`(I + the part of below under its diagonal) ** -1`, by doubling the inverted diagonal blocks.

        A product of powers takes as many ops, and cancels badly in fp16 when keys repeat.
        """
        mb = self.mb
        first, *corners = (mb.mul(x=below, y=self._table(f"corners_{n}", CHUNK, CHUNK)) for n in (1, 2, 4, 8))
        inverse = mb.add(x=first, y=self._table("eye", CHUNK, CHUNK))
        for corner in corners:
            inverse = mb.add(x=inverse, y=mb.matmul(x=mb.matmul(x=inverse, y=corner), y=inverse))
        return inverse

    def _delta_rule(self, q: Value, k: Value, v: Value, g: Value, beta: Value) -> Value:
        """All are `[batch * heads, chunks, CHUNK, size or 1]`. Only the state takes the chunks in turn."""
        mb, (rows, count, _, _) = self.mb, q.shape
        g = mb.reshape(x=g, shape=[rows, count, CHUNK])

        def decay(sums: str, width: int = 1) -> Value:
            total = self._apply(g, self._table(sums, CHUNK * width, CHUNK))
            return mb.exp(x=mb.reshape(x=total, shape=[rows, count, CHUNK, width]))

        between = mb.mul(x=decay("chunk_sums", CHUNK), y=self._table("tril_incl", CHUNK, CHUNK))
        weighted = mb.mul(x=k, y=beta)
        inverse = self._invert(mb.mul(x=mb.matmul(x=weighted, y=k, transpose_y=True), y=between))
        updates = mb.matmul(x=inverse, y=mb.mul(x=v, y=self._times(beta, 1)))  # The gated norm's scale.
        scores = mb.mul(x=mb.matmul(x=q, y=k, transpose_y=True), y=between)
        if count == 1:
            return mb.matmul(x=scores, y=updates)

        since_start = decay("tril_incl")
        erased = mb.matmul(x=inverse, y=mb.mul(x=weighted, y=since_start))
        q, k = mb.mul(x=q, y=since_start), mb.mul(x=k, y=decay("later_sums"))
        whole = self._cut(since_start, 2, CHUNK - 1, CHUNK)
        state, outputs = None, []
        for index in range(count):
            part = functools.partial(self._cut, axis=1, start=index, stop=index + 1)
            update = (
                part(updates)
                if state is None
                else mb.sub(x=part(updates), y=mb.matmul(x=part(erased), y=state))
            )
            y = mb.matmul(x=part(scores), y=update)
            outputs.append(y if state is None else mb.add(x=y, y=mb.matmul(x=part(q), y=state)))
            if index < count - 1:
                added = mb.matmul(x=part(k), y=update, transpose_x=True)
                state = added if state is None else mb.add(x=mb.mul(x=state, y=part(whole)), y=added)
        return mb.concat(values=outputs, axis=1)
