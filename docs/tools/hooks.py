"""MkDocs hooks that add what lies outside docs/ to the site: the README, changelog, notebooks and configs."""

import json
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "src/jaggraph/configs/data"

# How a link that works in the repository is written in the site.
LINKS = {
    r"\]\(docs/": "](",
    r"\]\((?:\.\./)?CHANGELOG\.md": "](changelog.md",
    r"\]\(\.\./README\.md": "](index.md",
    r"\]\((?:\.\./)?notebooks/(\w+)\.ipynb": r"](notebook_\1.md",
    r"\]\(\.\./src/jaggraph/configs/data/(\w+)\.yaml": r"](configs.md#\1",
    r"\]\(\.\./src/jaggraph/configs/data\)": "](configs.md)",
    r"\[(`[^`]+`)\]\(\.\./tests/[^)]+\)": r"\1",
}


def on_files(files, config):
    pages = {"index.md": (ROOT / "README.md").read_text(), "configs.md": _configs()}
    pages["changelog.md"] = (ROOT / "CHANGELOG.md").read_text()
    pages |= {f"notebook_{path.stem}.md": _notebook(path) for path in ROOT.glob("notebooks/*.ipynb")}
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, **_):
    for pattern, replacement in LINKS.items():
        markdown = re.sub(pattern, replacement, markdown)
    return markdown.replace(r"\|", "|")  # A git host needs that escape in a table's code; MkDocs shows it.


def _configs():
    parts = ["# Shipped configs", "These are the files that `jaggraph-train data=NAME` runs."]
    parts += [f"## {path.stem}\n\n```yaml\n{path.read_text()}```" for path in sorted(CONFIGS.glob("*.yaml"))]
    return "\n\n".join(parts)


def _notebook(path):
    """A notebook's cells and stored outputs as Markdown."""
    parts = []
    for cell in json.loads(path.read_text())["cells"]:
        source = "".join(cell["source"])
        parts.append(f"```python\n{source}\n```" if cell["cell_type"] == "code" else source)
        for output in cell.get("outputs", []):
            data = output.get("data") or {"text/plain": output["text"]}
            if "image/png" in data:
                parts.append(f"![The cell's figure](data:image/png;base64,{data['image/png'].strip()})")
            else:
                parts.append(f"```text\n{''.join(data['text/plain']).rstrip()}\n```")
    return "\n\n".join(parts)
