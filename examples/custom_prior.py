"""Change one prior of the NumPyro model, sample the result with NUTS, and adapt to a new task."""

import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

import bayes_metatensor as bmt
from bayes_metatensor.models import full_model

rows, roles = bmt.datasets.simulate(d1=2, d2=1, rank=1, tasks=21, rows=4, sigma=1.0).frame()
train, new = rows[rows["task"] < 20], rows[rows["task"] == 20]

# Suppose the instrument's noise is known to be about 1. The model sees a standardised response.
log_variance = np.log(1.0 / train["response"].var(ddof=0))


def calibrated_model(data, rank, priors):
    """The default model, with a tight prior at its site ``log_noise``."""
    tight = dist.Normal(log_variance, 0.1)
    with handlers.reparam(config={"log_noise": lambda name, old, observed: (tight, observed)}):
        full_model(data, rank, priors)


model = bmt.MetaTensor("response", "task", roles["features"], rank=1)
fit = model.fit(train, method="nuts", numpyro_model=calibrated_model, chains=2)
print(fit.diagnose())

noise = fit.to_datatree().posterior["sigma"]
print(f"\nNoise sd: {noise.mean().item():.3f} ± {noise.std().item():.3f}")
print(fit.adapt(new[:2]).predict(new[2:]).assign(observed=new["response"]).round(2))
