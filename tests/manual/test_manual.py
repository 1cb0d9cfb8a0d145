"""Run the code of the manual, the example scripts and the notebooks, each in an empty directory."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OUR_WARNINGS = ("ConvergenceWarning", "RefitWarning", "NoIntervalWarning")

pytestmark = pytest.mark.filterwarnings(*(f"error::bayes_metatensor.{name}" for name in OUR_WARNINGS))
matplotlib.use("Agg")


def parametrize_paths(paths, slow=()):
    marked = [pytest.param(path, marks=[pytest.mark.slow] * (path.stem in slow)) for path in paths]
    return pytest.mark.parametrize("path", marked, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@parametrize_paths(
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    slow=("README", "families", "terms", "model"),
)
def test_python_blocks_run(path):
    text, namespace = path.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Padded, so that a traceback gives the line of the page.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], path, "exec"), namespace)


@parametrize_paths(PAGES)
def test_link_targets_exist(path):
    prose = re.sub(r"```.*?```|`[^`]*`", "", path.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (path.parent / target).exists()] == []


def test_the_api_reference_is_current():
    expected = runpy.run_path(str(ROOT / "scripts" / "make_api.py"))["reference"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == expected, "Run python scripts/make_api.py"


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    table_rows = re.findall(r"^ *\d+ .*?(\d+\.\d)%", capsys.readouterr().out, re.MULTILINE)
    coverage = [float(share) for share in table_rows]
    assert len(coverage) == 4 and all(85 < share < 96 for share in coverage)
    assert Path("quickstart.png").stat().st_size > 10_000


@pytest.mark.slow
def test_custom_prior():
    noise = runpy.run_path(str(ROOT / "examples" / "custom_prior.py"))["noise"]
    # The tight prior alone has an sd of 0.05; 80 rows alone would leave about 0.1.
    assert noise.mean() == pytest.approx(1, abs=0.1) and noise.std() < 0.06


@parametrize_paths(NOTEBOOKS)
def test_notebook_is_readable_as_committed(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert "site-packages" not in path.read_text("utf-8") and path.stat().st_size < 500_000


@pytest.mark.slow
@parametrize_paths(NOTEBOOKS)
def test_notebook_runs(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = NotebookClient(nbformat.read(path, 4), timeout=900).execute(cwd=path.parent)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    warned = [output.text for output in outputs if output.get("name") == "stderr"]
    assert not [text for text in warned for name in OUR_WARNINGS if name in text]
