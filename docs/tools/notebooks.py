"""Runs the notebooks in a Jupyter kernel, and stores what they show."""

import tempfile

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from docs.tools import NOTEBOOKS


def write(paths=NOTEBOOKS):
    kernel = AsyncKernelManager()  # They share one, because importing torch takes most of the time.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            for path in paths:
                notebook = nbformat.read(path, 4)
                resources = {"metadata": {"path": scratch}}
                NotebookClient(
                    notebook, kernel, resources=resources, record_timing=False, coalesce_streams=True
                ).execute()
                for cell in notebook.cells:
                    if cell.cell_type == "code":  # stderr has Lightning's remarks about this machine
                        cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
                path.write_text(nbformat.writes(notebook).replace(f"{scratch}/", "") + "\n")
        finally:
            if kernel.has_kernel:
                run_sync(kernel.shutdown_kernel)(now=True)
