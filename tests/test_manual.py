"""The manual's examples and notebooks run, what it shows is true, and its links lead somewhere."""

import ast
import inspect
import re
import tomllib

import awkward as ak
import matplotlib.pyplot as plt
import nbformat
import pytest
import yaml
from omegaconf import OmegaConf

from docs.tools import NOTEBOOKS, PAGES, ROOT, api, examples, functions, steps
from jaggraph import EventDataModule, Nodes, Source

DECIMAL = re.compile(r"(\d+\.\d\d+)")
# These print what a trained model gives, which differs a little between processors.
PAGES_THAT_TRAIN = ("tutorial.md", "gallery.md")


def words_and_decimals(text):
    parts = DECIMAL.split(text)
    return parts[::2], [float(each) for each in parts[1::2]]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples.BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_a_page_s_examples_run_and_print_what_it_shows(page, tmp_path):
    for start, end, printed in examples.run(page, tmp_path):
        (words, decimals), shown = (
            words_and_decimals(printed),
            words_and_decimals(page.read_text()[start:end]),
        )
        assert words == shown[0], "If the change is meant, run: python -m docs.tools examples"
        assert decimals == pytest.approx(shown[1], abs=0.03 if page.name in PAGES_THAT_TRAIN else 1e-6)
    plt.close("all")


def test_the_output_under_an_example_is_paired_with_what_it_prints(tmp_path):
    text = '```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n\n```python\nprint("not shown")\n```\n'
    (page := tmp_path / "page.md").write_text(text)
    assert [(text[a:b], printed) for a, b, printed in examples.run(page, tmp_path)] == [("3\n", "2\n")]


def test_expressions_give_what_their_tables_show():
    page = (ROOT / "docs/expressions.md").read_text()
    event = ast.literal_eval(re.search(r"^event = (.*?^})", page, re.M | re.S)[1])
    tables = re.findall(r"^\| Expression \| Gives .*\n.*\n((?:\|.*\n)+)", page, re.M)
    rows = [
        re.match(r"\| `(.*?)` \| `(.*?)` \|", row).groups() for each in tables for row in each.splitlines()
    ]
    assert len(rows) > 40

    define = {f"result{number}": expression for number, (expression, _) in enumerate(rows)}
    (chunk,) = EventDataModule(test=ak.Array([event]), define=define).events("test")
    for name, (expression, shown) in zip(define, rows, strict=True):
        assert chunk[name].tolist() == [ast.literal_eval(shown.replace("null", "None"))], expression


def test_the_picture_of_the_steps_has_every_setting():
    words = set(re.findall(r"\w+", f"{steps.STEPS} {steps.BESIDE_ALL_BUT_THE_LAST}"))
    settings = {*inspect.signature(EventDataModule).parameters, *Source.model_fields, *Nodes.model_fields}
    assert settings - words == set()


def test_the_readme_and_the_changelog_have_the_versions_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (each for each in project["dependencies"] if each.startswith("torch>"))
    lowest, first_refused = map(int, re.fullmatch(r"torch>=2\.(\d+),<2\.(\d+)", torch).groups())
    assert f"torch 2.{lowest} to 2.{first_refused - 1}" in (ROOT / "README.md").read_text()
    assert f"\n## {project['version']}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_page_has_today_s_docstrings():
    assert api.PAGE.read_text() == api.page(), "Run: python -m docs.tools api"
    assert functions.PAGE.read_text() == functions.page(), "Run: python -m docs.tools functions"


def test_the_gallery_has_every_shipped_config():
    gallery = (ROOT / "docs/gallery.md").read_text()
    configs = [path.name for path in ROOT.glob("src/jaggraph/configs/data/*.yaml")]
    assert configs and [name for name in configs if f"/{name})" not in gallery] == []


def shipped(name):
    config = OmegaConf.load(ROOT / f"src/jaggraph/configs/data/{name}.yaml")
    bases = [shipped(each) for each in config.get("defaults", []) if each != "_self_"]
    return OmegaConf.to_container(OmegaConf.merge(*bases, config))


def is_part(shown, whole):
    if isinstance(shown, dict):
        return isinstance(whole, dict) and all(is_part(value, whole.get(key)) for key, value in shown.items())
    if isinstance(shown, list):
        return isinstance(whole, list) and all(each in whole for each in shown)
    return shown == whole


def test_yaml_that_is_not_run_is_part_of_the_shipped_config_that_its_section_links():
    sections = [section for page in PAGES for section in page.read_text().split("\n## ")]
    blocks = [(text, each) for each in sections for text in re.findall(r"```yaml\n(.*?)```", each, re.S)]
    assert blocks
    for text, section in blocks:
        whole = shipped(re.search(r"data/(\w+)\.yaml", section)[1])
        assert is_part(yaml.safe_load(text), whole), text


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_is_stored_with_its_outputs(path, tmp_path, monkeypatch):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(cell.outputs for cell in cells), "Run: python -m docs.tools notebooks"
    # In this process, because a kernel for each would import torch again.
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "notebook"}
    for cell in cells:
        exec(compile(cell.source, f"{path.name}, cell {cell.execution_count}", "exec"), names)  # noqa: S102
    plt.close("all")
