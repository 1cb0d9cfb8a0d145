"""The interface of a Gibbs block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from bayes_metatensor.inference.randomness import DrawCount, RandomPool
from bayes_metatensor.inference.state import State

if TYPE_CHECKING:
    from bayes_metatensor.inference.sweep_data import SweepData


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepCounts:
    """The numbers of accepted and of all Metropolis proposals, and of exhausted and of all slice steps.

    They share one array, so that a loop adds them in one kernel.
    """

    values: Float[Array, " 4"]

    @classmethod
    def create(
        cls,
        accepted: ArrayLike = 0,
        proposals: ArrayLike = 0,
        exhausted: ArrayLike = 0,
        slices: ArrayLike = 0,
    ) -> StepCounts:
        return cls(jnp.array([accepted, proposals, exhausted, slices], float))

    def __add__(self, other: StepCounts) -> StepCounts:
        return StepCounts(self.values + other.values)

    def compute_rates(self) -> dict[str, np.ndarray]:
        """The ``acceptance`` rate and the rate of ``exhausted`` slice steps, where there were such steps."""
        pairs = zip(("acceptance", "exhausted"), np.reshape(self.values, (2, 2)), strict=True)
        return {kind: np.asarray(count / total) for kind, (count, total) in pairs if total}


type BlockResult = tuple[State, StepCounts | None]


class StartingPoint(NamedTuple):
    """Estimates that all chains share, and the source of one chain's dispersion around them.

    Attributes
    ----------
    scores
        Each task's scores, of unit variance.
    slopes, noise
        The slopes and the residual variance of one least-squares fit within tasks.
    intercept_sd
        The sd of the tasks' intercepts in that fit.
    within_sd
        The response's sd within tasks, at most 1: the order of size of an effect of a row feature.
    sample_normal
        Takes a shape, and returns standard normal variates as a NumPy or a traced JAX array.
    """

    scores: Float[np.ndarray, "task rank"]
    slopes: Float[np.ndarray, " d1-1"]
    noise: float
    intercept_sd: float
    within_sd: float
    sample_normal: Callable[[tuple[int, ...]], Any] = np.zeros

    def sample_multiplier(self) -> Any:
        """A factor near 1 that disperses the initial value of a scale."""
        return 1.5 ** self.sample_normal(())


class GibbsBlock(Protocol):
    """One conditional update. A block is a constant of the compiled sweep, so it must be hashable."""

    name: ClassVar[str]

    def prepare_data(self, data: SweepData) -> Any:
        """Any NumPy arrays that `update` needs precomputed. It finds them in ``data.block_data[name]``."""
        return None

    def initialize(self, state: State, data: SweepData, start: StartingPoint) -> State:
        """Set the sites that the block owns. ``data`` holds NumPy arrays."""
        return state

    def count_draws(self, state: State, data: SweepData) -> DrawCount:
        """Exactly the variates that `update` consumes."""
        ...

    def update(self, rng: RandomPool, state: State, data: SweepData) -> BlockResult:
        """The next state, and the step counts if the block has Metropolis or slice steps."""
        ...
