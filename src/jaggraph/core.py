"""The one interface between the core and the layers above it: `_outputs`, `_apps`, `models` and `plot`.

A layer imports from `jaggraph` and from this module only, and `tests/test_layers.py` sees to that. These
names are not in the manual, and may change in any release.

Besides its public methods, an `EventDataModule` gives the layers `recipe`, `statistics`, `open_split`,
`cutflow_over_ranks` and `prepare_fine_tuning`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Where each name is defined. It loads on first use, so that the commands do not wait for torch or awkward.
_HOMES = {
    # A batch, whatever its layout
    "BatchView": "_batch.view",
    "DenseView": "_batch.view",
    "GraphView": "_batch.view",
    "is_batch": "_batch.view",
    "unscaled": "_batch.scaling",
    # The parsed settings: `data.recipe`
    "SOLE": "_settings.recipe",
    "Output": "_settings.recipe",
    "Recipe": "_settings.recipe",
    "Relation": "_settings.recipe",
    "RelationKey": "_settings.recipe",
    "make_recipe": "_settings.parsing",
    "LONG_FORMS": "_settings.short_forms",
    "SPLITS": "_settings.options",
    "is_fraction": "_settings.options",
    # A split's events: `data.open_split(name)`, with `scan` and `sample`, and `data.statistics`
    "Flat": "_prepare.flat",
    "NoColumn": "_dataset.dataset",
    "Fitted": "_prepare.program",
    "Program": "_prepare.program",
    "ClassCounts": "_splits.classes",
    # The split that is predicted on, and its rows read again
    "InputFiles": "_loader.predicted",
    "PredictedSplit": "_loader.predicted",
    "PredictSource": "_loader.predicted",
    "SourcePath": "_loader.predicted",
    "through_batch_hooks": "_loader.lightning_internals",
    "NodeOrigins": "_batch.outline",
    "Outlined": "_batch.outline",
    "InputChunk": "_batch.input_rows",
    "InputRows": "_batch.input_rows",
    "KeptNodes": "_batch.input_rows",
    # A source without a data module
    "SourceFiles": "_formats",
    "WholeColumnOpener": "_formats.whole_columns",
    "Dataset": "_dataset.dataset",
    "FileReader": "_dataset.reader",
    "Leaf": "_dataset.schema",
    "matching": "_dataset.schema",
    "Draw": "_dataset.sample",
    "choose_row_groups": "_dataset.sample",
    "draw_sample": "_dataset.sample",
    "FlatColumn": "_dataset.flat_columns",
    "drawn_columns": "_dataset.flat_columns",
    "row_group_columns": "_dataset.flat_columns",
    "FILE": "_expressions.terms",
    # Files
    "File": "_files.location",
    "format_by_suffix": "_files.formats",
    "refuse_repeats": "_files.finding",
    "is_hidden": "_files.listing",
    "modified_time": "_files.remote",
    "raise_alone": "_files.secrets",
    "without_secrets": "_files.secrets",
    # Ranks
    "Team": "_workers",
    "team_of": "_loader.lightning_host",
    # Arrays, digests, and the checks and messages that should read alike everywhere
    "Array": "_offsets",
    "offsets_of": "_offsets",
    "parts_of_about": "_offsets",
    "ranges": "_offsets",
    "field_in": "_dataset.arrow_arrays",
    "list_lengths": "_dataset.arrow_arrays",
    "is_list": "_dataset.schema",
    "digest": "_hashing",
    "plain_digest": "_settings.fingerprint",
    "checked": "_settings.public",
    "plain": "_settings.public",
    "NO_DATA_SETTINGS": "_errors",
    "did_you_mean": "_errors",
    "as_typed": "_errors",
    "needs_extra": "_errors",
}

if TYPE_CHECKING:
    from jaggraph._batch.input_rows import InputChunk as InputChunk
    from jaggraph._batch.input_rows import InputRows as InputRows
    from jaggraph._batch.input_rows import KeptNodes as KeptNodes
    from jaggraph._batch.outline import NodeOrigins as NodeOrigins
    from jaggraph._batch.outline import Outlined as Outlined
    from jaggraph._batch.scaling import unscaled as unscaled
    from jaggraph._batch.view import BatchView as BatchView
    from jaggraph._batch.view import DenseView as DenseView
    from jaggraph._batch.view import GraphView as GraphView
    from jaggraph._batch.view import is_batch as is_batch
    from jaggraph._dataset.arrow_arrays import field_in as field_in
    from jaggraph._dataset.arrow_arrays import list_lengths as list_lengths
    from jaggraph._dataset.dataset import Dataset as Dataset
    from jaggraph._dataset.dataset import NoColumn as NoColumn
    from jaggraph._dataset.flat_columns import FlatColumn as FlatColumn
    from jaggraph._dataset.flat_columns import drawn_columns as drawn_columns
    from jaggraph._dataset.flat_columns import row_group_columns as row_group_columns
    from jaggraph._dataset.reader import FileReader as FileReader
    from jaggraph._dataset.sample import Draw as Draw
    from jaggraph._dataset.sample import choose_row_groups as choose_row_groups
    from jaggraph._dataset.sample import draw_sample as draw_sample
    from jaggraph._dataset.schema import Leaf as Leaf
    from jaggraph._dataset.schema import is_list as is_list
    from jaggraph._dataset.schema import matching as matching
    from jaggraph._errors import NO_DATA_SETTINGS as NO_DATA_SETTINGS
    from jaggraph._errors import as_typed as as_typed
    from jaggraph._errors import did_you_mean as did_you_mean
    from jaggraph._errors import needs_extra as needs_extra
    from jaggraph._expressions.terms import FILE as FILE
    from jaggraph._files.finding import refuse_repeats as refuse_repeats
    from jaggraph._files.formats import format_by_suffix as format_by_suffix
    from jaggraph._files.listing import is_hidden as is_hidden
    from jaggraph._files.location import File as File
    from jaggraph._files.remote import modified_time as modified_time
    from jaggraph._files.secrets import raise_alone as raise_alone
    from jaggraph._files.secrets import without_secrets as without_secrets
    from jaggraph._formats import SourceFiles as SourceFiles
    from jaggraph._formats.whole_columns import WholeColumnOpener as WholeColumnOpener
    from jaggraph._hashing import digest as digest
    from jaggraph._loader.lightning_host import team_of as team_of
    from jaggraph._loader.lightning_internals import through_batch_hooks as through_batch_hooks
    from jaggraph._loader.predicted import InputFiles as InputFiles
    from jaggraph._loader.predicted import PredictedSplit as PredictedSplit
    from jaggraph._loader.predicted import PredictSource as PredictSource
    from jaggraph._loader.predicted import SourcePath as SourcePath
    from jaggraph._offsets import Array as Array
    from jaggraph._offsets import offsets_of as offsets_of
    from jaggraph._offsets import parts_of_about as parts_of_about
    from jaggraph._offsets import ranges as ranges
    from jaggraph._prepare.flat import Flat as Flat
    from jaggraph._prepare.program import Fitted as Fitted
    from jaggraph._prepare.program import Program as Program
    from jaggraph._settings.fingerprint import plain_digest as plain_digest
    from jaggraph._settings.options import SPLITS as SPLITS
    from jaggraph._settings.options import is_fraction as is_fraction
    from jaggraph._settings.parsing import make_recipe as make_recipe
    from jaggraph._settings.public import checked as checked
    from jaggraph._settings.public import plain as plain
    from jaggraph._settings.recipe import SOLE as SOLE
    from jaggraph._settings.recipe import Output as Output
    from jaggraph._settings.recipe import Recipe as Recipe
    from jaggraph._settings.recipe import Relation as Relation
    from jaggraph._settings.recipe import RelationKey as RelationKey
    from jaggraph._settings.short_forms import LONG_FORMS as LONG_FORMS
    from jaggraph._splits.classes import ClassCounts as ClassCounts
    from jaggraph._workers import Team as Team
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"jaggraph.{_HOMES[name]}"), name)
