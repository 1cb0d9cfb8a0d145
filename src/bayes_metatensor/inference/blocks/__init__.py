"""The Gibbs blocks of a sweep. Each leaves the NumPyro model's posterior invariant."""
