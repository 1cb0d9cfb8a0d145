"""The waits that users feel, for this checkout and for another: ``versus_release.py OTHER_CHECKOUT``.

Every measurement is a fresh process, and the two checkouts alternate. Fits take a fixed number of sweeps
unless they are marked as default ones.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PREAMBLE = """
import time, timeit, warnings, bayes_metatensor as bmt
from cases import load_case
warnings.simplefilter("ignore")
rows, roles = load_case({case!r})
model = bmt.MetaTensor(**roles)
"""
DEFAULT_FIT = "model.fit(rows, progress=False).save('fit.nc')"
MEASURE = "\nprint(min(timeit.repeat(lambda: {}, number=1, repeat={})))"
NEW_TASK = """
fit, new = bmt.load("fit.nc"), rows[:10].assign(**{roles["task"]: -1})
query = new.sample(100, replace=True)"""
MEASUREMENTS = [
    ("first default fit", "lenk", DEFAULT_FIT),
    ("default fit in a second process", "lenk", DEFAULT_FIT),
    ("load and predict", "lenk", "bmt.load('fit.nc').predict(rows[:100])"),
    ("adapt and predict", "lenk", NEW_TASK + MEASURE.format("fit.adapt(new).predict(query)", 30)),
    ("1,000 compiled draws", "lenk", MEASURE.format("model.fit(rows, draws=1000, progress=False)", 3)),
    (
        "first short fit",
        "million",
        "model.fit(rows, chains=1, warmup=100, draws=64, progress=False).save('fit.nc')",
    ),
    (
        "predict 100,000 rows",
        "million",
        "fit = bmt.load('fit.nc')" + MEASURE.format("fit.predict(rows[::10])", 1),
    ),
    ("coef", "million", "fit = bmt.load('fit.nc')" + MEASURE.format("fit.coef()", 1)),
]


def time_program(program, checkout, directory):
    """The seconds that the program prints or, if it prints nothing, those of the whole process."""
    environment = os.environ | {
        "PYTHONPATH": f"{checkout / 'src'}{os.pathsep}{Path(__file__).resolve().parent}",
        "BAYES_METATENSOR_CACHE": directory,
        "BMT_DATA": str(Path(os.environ.get("BMT_DATA", "../shared/data")).resolve()),
    }
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", program], cwd=directory, env=environment)
    return float(output or time.perf_counter() - start)


if __name__ == "__main__":
    checkouts = Path(__file__).resolve().parents[1], Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        for name, case, code in MEASUREMENTS:
            program = PREAMBLE.format(case=case) + code
            this, other = (
                time_program(program, *pair) for pair in zip(checkouts, (first, second), strict=True)
            )
            print(f"{case}, {name}: {this:.3g} s against {other:.3g} s, ratio {this / other:.2f}", flush=True)
