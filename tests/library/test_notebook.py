"""The example notebook, run in a real kernel."""

import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "forecast.ipynb"


def test_the_notebook_trains_compares_and_plots_with_no_data_file(chronos_bundle, tmp_path):
    shutil.copytree(chronos_bundle, tmp_path / "models" / "zero-shot")  # spares the download
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    shown = [each.data for each in outputs if "data" in each]
    assert any("shops/1 beats zero-shot/1 in mase" in each["text/plain"] for each in shown)
    assert "image/png" in shown[-1]
    assert [each.text for each in outputs if "UserWarning" in each.get("text", "")] == []
    written = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*/*")}
    assert written == {"models/shops/1", "models/zero-shot/1"}
    assert [path.name for path in tmp_path.iterdir()] == ["models"]
