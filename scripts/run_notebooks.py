"""Execute the notebooks given as arguments, and write their outputs into them."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for path in map(Path, sys.argv[1:]):
    client = NotebookClient(nbformat.read(path, 4), timeout=1800, record_timing=False)
    nbformat.write(client.execute(cwd=path.parent), path)
