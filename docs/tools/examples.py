"""Runs a page's examples in turn, in this process, and finds the output that the page shows for each.

- A `python` block runs. A `text` block right after it shows what it prints.
- A `console` block has one command of jaggraph's after `$ `, and then perhaps what that prints.
- A block with `title="NAME"` is written to the file NAME.
"""

import io
import re
import shlex
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

from docs.tools import PAGES
from jaggraph._apps.main import main as jaggraph
from jaggraph._apps.train.main import main as jaggraph_train
from jaggraph._apps.train.toy import toy_jets

COMMANDS = {"jaggraph": jaggraph, "jaggraph-train": jaggraph_train}
BLOCK = re.compile(
    r'^```(?P<kind>python|console|\w+ title="(?P<file>[^"]+)")\n(?P<code>.*?)^```\n'
    r"(?:\n```text\n(?P<shown>.*?)^```\n)?",
    re.M | re.S,
)
COMMAND = re.compile(r"^\$ (?P<line>(?:.*\\\n)*.*)\n(?P<shown>(?:(?!\$ ).*\n)*)", re.M)


def run(page, folder):
    """Runs the examples in `folder`, beside the toy jets.

    Returns:
        For each output that the page shows: where it starts and ends there, and what was really printed.
    """
    text, names, outputs = page.read_text(), {"__name__": "example"}, []
    with chdir(folder):
        toy_jets(Path("outputs/toy_jets"))
        for block in BLOCK.finditer(text):
            if block["file"]:
                Path(block["file"]).write_text(block["code"])
            elif block["kind"] == "console":
                for command in COMMAND.finditer(text, *block.span("code")):
                    printed = _printed(_command, command["line"])
                    if command["shown"]:
                        outputs.append((*command.span("shown"), printed))
            else:
                # The blank lines make a traceback give the page's own line numbers.
                code = "\n" * text.count("\n", 0, block.start("code")) + block["code"]
                printed = _printed(exec, compile(code, page, "exec"), names)
                if block["shown"] is not None:
                    outputs.append((*block.span("shown"), printed))
    return [(start, end, printed.replace(f"{folder}/", "")) for start, end, printed in outputs]


def _printed(function, *arguments):
    with redirect_stdout(io.StringIO()) as stream:
        function(*arguments)
    return re.sub(r" +$", "", stream.getvalue(), flags=re.M)


def _command(line):
    line, _, file = line.replace("\\\n", " ").partition(" > ")
    name, *arguments = shlex.split(line, comments=True)
    with redirect_stdout(io.StringIO()) as stream:
        if status := COMMANDS[name](arguments):
            raise RuntimeError(f"{line} gave the exit status {status}")
    if file:
        Path(shlex.split(file, comments=True)[0]).write_text(stream.getvalue())
    else:
        print(stream.getvalue(), end="")


def write(pages=PAGES):
    for page in pages:
        with tempfile.TemporaryDirectory() as scratch:
            text = page.read_text()
            for start, end, printed in reversed(run(page, Path(scratch))):
                text = text[:start] + printed + text[end:]
        page.write_text(text)
