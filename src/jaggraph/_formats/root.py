"""Opens a ROOT file with the reader of its kind of tree: `ttree.py` or `rntuple.py`.

What those two share is in `root_file.py`.
"""

from jaggraph._dataset.reader import FileReader, ReadOptions, Wanted, naming
from jaggraph._files.location import File
from jaggraph._formats.rntuple import NTupleReader
from jaggraph._formats.root_file import is_ttree, open_tree
from jaggraph._formats.ttree import TreeReader


def open_root(file: File, wanted: Wanted, options: ReadOptions) -> FileReader:
    with naming(file):
        tree = open_tree(file).tree
    if is_ttree(tree):
        return TreeReader(file, wanted, options)
    return NTupleReader(file, wanted, options)
