"""Random numbers for one sweep, generated in one call and consumed in slices.

Each separate ``jax.random`` call adds tenths of a second of compilation, and a sweep needs dozens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

GAMMA_ATTEMPTS = 6


@dataclass(frozen=True)
class DrawCount:
    """A number of standard normal and of uniform variates. Counts add, and multiply by an integer."""

    normals: int = 0
    uniforms: int = 0

    def __add__(self, other: DrawCount) -> DrawCount:
        return DrawCount(self.normals + other.normals, self.uniforms + other.uniforms)

    def __mul__(self, factor: int) -> DrawCount:
        return DrawCount(self.normals * factor, self.uniforms * factor)


def count_gamma_draws(size: int) -> DrawCount:
    """What `RandomPool.gamma` consumes for ``size`` variates."""
    return DrawCount(GAMMA_ATTEMPTS, GAMMA_ATTEMPTS) * size


class RandomPool:
    """Independent standard normal and uniform variates, each consumed once. Exhausting it is an error."""

    def __init__(self, normals: Array, uniforms: Array) -> None:
        self._variates = [normals, uniforms]
        self._offsets = [0, 0]

    @classmethod
    def from_key(cls, key: Array, count: DrawCount) -> Self:
        """Uniforms have 32 random bits, and normals the 24 of a float32."""
        pairs = jax.random.bits(key, ((count.normals + count.uniforms + 1) // 2,), jnp.uint64)
        normal_bits, uniform_bits = jnp.split(
            jax.lax.bitcast_convert_type(pairs, jnp.int32).ravel(), [count.normals]
        )
        normal = jax.lax.erf_inv(((normal_bits >> 7) | 1).astype(jnp.float32) * 2.0**-24).astype(float)
        return cls(normal * math.sqrt(2), (uniform_bits.astype(float) + (2**31 + 0.5)) * 2.0**-32)

    @property
    def consumed(self) -> DrawCount:
        return DrawCount(*self._offsets)

    def _take_variates(self, kind: int, shape: tuple[int, ...]) -> Array:
        start = self._offsets[kind]
        self._offsets[kind] += math.prod(shape)
        return jax.lax.slice(self._variates[kind], (start,), (self._offsets[kind],)).reshape(shape)

    def normal(self, *shape: int) -> Array:
        return self._take_variates(0, shape)

    def uniform(self, *shape: int) -> Array:
        return self._take_variates(1, shape)

    def gamma(self, shape: Array) -> Array:
        """Unit-rate gamma variates for shapes of at least 1, by Marsaglia and Tsang's rejection method.

        All attempts fail with probability under 2e-8 at shape 1, and under 1e-13 from shape 5.
        """
        normal, uniform = (
            self.normal(GAMMA_ATTEMPTS, *shape.shape),
            self.uniform(GAMMA_ATTEMPTS, *shape.shape),
        )
        mode = shape - 1 / 3
        cube = (1 + normal * jax.lax.rsqrt(9 * mode)) ** 3
        is_accepted = uniform < jnp.exp(normal**2 / 2 + mode * (1 - cube + jnp.log(cube)))
        value = jnp.ones_like(mode)
        for attempt in range(GAMMA_ATTEMPTS):
            value = jnp.where(is_accepted[attempt], cube[attempt], value)
        return mode * value

    def run_loop[T](
        self, length: int, body: Callable[[Any, T, RandomPool], T], carry: T, count: DrawCount
    ) -> T:
        """Compile ``carry = body(index, carry, pool)`` once. Each iteration has a pool of size ``count``."""
        normals, uniforms = self.normal(length, count.normals), self.uniform(length, count.uniforms)
        if length == 1:
            return body(0, carry, RandomPool(normals[0], uniforms[0]))
        return jax.lax.fori_loop(
            0, length, lambda i, c: body(i, c, RandomPool(normals[i], uniforms[i])), carry
        )
