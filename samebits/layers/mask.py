"""The rule that says which keys a query may attend to. Every attention back end takes the same one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mask:
    """`Mask()` hides nothing. Each field that is set hides more."""

    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    """A token sees only itself and earlier tokens."""
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    """With `causal`, a token sees only this many tokens, its own included."""
    segments: Array | None = None
    """`[batch, time]`: a token sees only those with its own number, which are its document's."""

    def allows(self, queries: Any, keys: Any) -> Any:
        """Whether `causal` and `window` let these positions see those. The two arrays broadcast."""
        if not self.causal:
            return jnp.ones(jnp.broadcast_shapes(jnp.shape(queries), jnp.shape(keys)), bool)
        earlier = keys <= queries
        return earlier if self.window is None else earlier & (keys > queries - self.window)

    def dense(self, time: int) -> Array | None:
        """For self-attention, as `[batch or 1, time, time]`. None if nothing is hidden."""
        if not self.causal and self.segments is None:
            return None
        if self.causal and self.window is None:  # The same as `allows`, in the nodes that exports have.
            visible = jnp.tri(time, dtype=bool)[None]
        else:
            visible = self.allows(jnp.arange(time)[:, None], jnp.arange(time))[None]
        return (
            visible
            if self.segments is None
            else visible & (self.segments[:, :, None] == self.segments[:, None])
        )
