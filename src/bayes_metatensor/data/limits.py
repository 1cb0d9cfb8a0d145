"""The largest problem that is attempted."""

import numpy as np
from jaxtyping import Int

MAX_BYTES = 32 * 10**9


def estimate_fit_bytes(count: Int[np.ndarray, " task"], d1: int, d2: int, keeps_rows: bool) -> int:
    """Estimate the memory that a default fit needs for tasks with ``count`` rows each."""
    row_count = int(count.sum())
    stored_count = row_count if keeps_rows else int(np.minimum(count, d1).sum())
    encoded = 2 * row_count * d1 + len(count) * d2
    chains = 4 * 4 * (stored_count * d1 + d1**2 + d2**2)  # Four chains, each with about four working copies.
    return 8 * (encoded + chains + 4000 * d1 * d2)


def require_within_limit(needed: int, count: Int[np.ndarray, " task"], d1: int, d2: int) -> None:
    """Refuse work that needs more than `MAX_BYTES`, before any of it is allocated."""
    if needed > MAX_BYTES:
        raise ValueError(
            f"{count.sum():,} rows in {len(count):,} tasks, with {d1:,} encoded features and {d2:,} encoded "
            f"task features, would need about {needed / 1e9:,.0f} GB of memory; the limit is "
            f"{MAX_BYTES / 1e9:.0f} GB. Use fewer features or category levels, or fewer rows at a time: a "
            "fit on a sample of the tasks can adapt to the rest."
        )
