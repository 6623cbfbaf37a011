"""The notebooks run. As a script, this stores their new outputs."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def execute(notebook):
    return NotebookClient(notebook, timeout=600, record_timing=False).execute()


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_is_stored_with_its_outputs(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    stored = sum("data" in output for output in outputs(notebook))
    assert stored == sum("data" in output for output in outputs(execute(notebook))) > 0


if __name__ == "__main__":
    for path in NOTEBOOKS:
        notebook = execute(nbformat.read(path, 4))
        for cell in notebook.cells:
            if "outputs" in cell:  # progress bars
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        nbformat.write(notebook, path)
