"""The public settings that say how files make events: `Source` and `Join`."""

from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from jaggraph._expressions.terms import FILE, OF_EDGES, Kind
from jaggraph._files.location import Location
from jaggraph._settings.public import Settings, Texts, checked
from jaggraph._settings.signatures import check_function
from jaggraph._settings.tables import TABLES, as_table, hint_for, is_array, is_in_memory, is_table

NOT_SAVED = "<not saved>"  # what stands for a `reader` among the hyperparameters
_Character = Annotated[str, Field(min_length=1, max_length=1)]


class _Files(Settings):
    files: Any

    @field_validator("files")
    @classmethod
    def _as_items(cls, value: Any) -> list[Any]:
        return items_of("files", value)


class _Csv(Settings):
    """What `Source.csv` may hold."""

    delimiter: _Character | None = None
    quote_char: _Character | Literal[False] = '"'
    escape_char: _Character | None = None
    decimal_point: _Character | None = None
    thousands: _Character | None = None
    skip_rows: NonNegativeInt = 0
    skip_rows_after_names: NonNegativeInt = 0
    block_size: PositiveInt | None = None
    encoding: str | None = None
    column_names: list[str] | None = None
    null_values: list[str] | None = None
    column_types: dict[str, str] | None = None
    timestamp_parsers: list[str] | None = None

    @field_validator("timestamp_parsers", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class Join(_Files):
    """A side table, whose rows are looked up by a key and added to the events.

    With `join={"truth": Join("truth.csv", "event_id")}` in a `Source`, the table's column `energy` becomes
    `truth.energy`.

    Attributes:
        files: The table's files, in any form that a split takes.
        key: The column to match on, or a list of columns. If the side table has another name for it, give
            `{"our_name": "their_name"}`. If the key column has a value for each node, such as a `sensor_id`,
            so have the joined columns. With `"file()"` among the keys, each of your files is joined only to
            the file of the table that has a matching name. Without any key, the files are paired in that way,
            and their rows are matched in order.
        many: Whether a key may have any number of rows in the table. They then become lists.
        required: Whether a key that the table lacks is an error. With `False`, its columns are null there.
    """

    files: Any
    key: Texts | Annotated[dict[str, str], Field(min_length=1)] | None = None
    many: bool = False
    required: bool = True

    def __init__(
        self, files: Any = None, key: Any = None, many: bool = False, required: bool = True, **unknown: Any
    ) -> None:
        super().__init__(**{"files": files, "key": key, "many": many, "required": required, **unknown})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.key is None and (self.many or not self.required):
            raise ValueError("many and required need a key. Without one, each row has one row of the table")
        return self

    def _keys(self) -> dict[str, str]:
        """Each of our key columns, with the table's."""
        return self.key if isinstance(self.key, dict) else {name: name for name in listed(self.key)}

    def _column_keys(self) -> dict[str, str]:
        """`_keys` without the `file()` that pairs the files."""
        return {ours: theirs for ours, theirs in self._keys().items() if (ours, theirs) != (FILE, FILE)}


class Source(_Files):
    """Files, and how to make events from their rows.

    For example, `Source("clicks.csv", group_by="user")` makes an event of each user's clicks. A `Source` can
    stand wherever files can. So can a dict that has the key `files`, which is how YAML writes one.

    Attributes:
        files: A file, a folder, a glob, a URL, a list of those, or a table in memory.
        group_by: A column, or a list of columns. All rows with the same values there make one event, wherever
            they lie in the files, and every other column becomes a list. If each file numbers its own events,
            add `"file()"` to the list. `"file()"` alone makes each file one event. You may also group by a
            name from `define`.
        join: Side tables, as `{name: Join}`. They are joined in that order, after the grouping.
        define: Columns that only these files get, as expressions or constants, such as `{"label": 1}`. They
            are computed after the joins.
        csv: Options for reading CSV files, such as `{"skip_rows": 2}`. If you set it, even to `{}`, files
            with an unknown suffix are read as CSV.
        reader: A function for a format of your own. It gets the local path of one file, and returns its
            events as a table, such as a list of dicts or a data frame. In each run, it is called once for
            each file of each split that names it. It is not saved in checkpoints.
    """

    files: Any
    group_by: Texts | None = None
    join: dict[str, Join] = Field(default={})
    define: dict[str, str | bool | int | float] = Field(default={})
    csv: dict[str, Any] | None = None
    reader: Any = None

    def __init__(
        self,
        files: Any = None,
        *,
        group_by: Any = None,
        join: Any = None,
        define: Any = None,
        csv: Any = None,
        reader: Any = None,
        **unknown: Any,
    ) -> None:
        given = {"files": files, "group_by": group_by, "join": join, "define": define, "csv": csv}
        super().__init__(**given, **{"reader": reader, **unknown})

    @model_validator(mode="after")
    def _check_reader(self) -> Self:
        if self.reader is not None and self.reader != NOT_SAVED:
            check_function("reader", self.reader, "a file's path")
        if self.reader is not None and any(map(is_in_memory, self.files)):
            raise ValueError("reader reads files, but these are events in memory. Unset reader")
        return self

    @field_validator("join", "define", "csv", mode="before")
    @classmethod
    def _drop_unset_items(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @field_validator("join", mode="before")
    @classmethod
    def _check_join_names(cls, given: Any) -> Any:
        is_one_join = isinstance(given, Mapping) and isinstance(given.get("files"), str | list)
        if is_one_join or isinstance(given, list):
            raise ValueError('give each table a name, as in join={"truth": Join(...)}')
        return given

    @field_validator("csv")
    @classmethod
    def _check_csv(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        return None if options is None else _Csv(**options).model_dump(exclude_unset=True)

    @field_validator("define")
    @classmethod
    def _check_define(cls, define: dict[str, Any]) -> dict[str, Any]:
        if define:
            _check_definitions(define)
        return define

    def _group_keys(self) -> list[str]:
        return listed(self.group_by)

    def _all_keys(self) -> list[str]:
        """The columns of its files by which rows are grouped or joined."""
        return [*self._group_keys(), *(key for join in self.join.values() for key in join._keys())]

    def _keeps_files_apart(self) -> bool:
        """Whether ids may restart in each file."""
        return FILE in self._all_keys()


def _check_definitions(define: Mapping[str, Any]) -> None:
    # Imported here, so that `jaggraph convert` does not wait for awkward.
    from jaggraph._expressions.parser import Parser

    parser = Parser({name: str(text) for name, text in define.items()})
    for expression in parser.defined.values():
        if terms := expression.term.uses(Kind.POSITION, Kind.REINDEX, *OF_EDGES):
            raise ValueError(f"{expression}: {terms[0].op} stands only in the data module's own define.")


def listed(names: str | Sequence[str] | None) -> list[str]:
    """One name, several or none as a list, without repeats."""
    if isinstance(names, str):
        return [names]
    return list(dict.fromkeys(names or ()))


def is_source(value: Any) -> bool:
    return isinstance(value, Source) or (isinstance(value, Mapping) and "files" in value)


def items_of(argument: str, value: Any) -> list[Any]:
    """What names some events, as a list of paths and `Source`s, or of `ak.Array`s and `Table`s."""
    if is_table(value):
        return [as_table(argument, value)]
    items = _listed_items(value)
    if all(is_array(item) or is_table(item) for item in items):
        return [item if is_array(item) else as_table(argument, item) for item in items]
    if all(is_source(item) or (isinstance(item, str | PathLike) and str(item)) for item in items):
        return [checked(Source, item, argument) if is_source(item) else str(item) for item in items]
    raise ValueError(
        f"{argument} must be a file, folder, glob or URL, a Source, a list of those, or {TABLES}, "
        f"not this {type(value).__name__}.{hint_for(items[0])}"
    )


def _listed_items(value: Any) -> list[Any]:
    if isinstance(value, Sequence | MappingView) and not isinstance(value, str):
        return list(value)  # type: ignore[arg-type]
    if not isinstance(value, Iterator | Set):
        return [value]
    # The order of a set or of `Path.glob` differs from one process to the next, but all ranks need one.
    items = list(value)
    if not items:
        raise ValueError(f"this {type(value).__name__} gives no files. Check its folder and its pattern.")
    are_paths = all(isinstance(item, str | PathLike) for item in items)
    return sorted(items, key=str) if are_paths else items


def paths_of(items: Sequence[Any], with_tables: bool = False) -> Iterator[str]:
    """The files, folders, globs and URLs that have the events, and if asked those of the side tables."""
    for item in items:
        if isinstance(item, str):
            yield item
        elif isinstance(item, Source):
            yield from paths_of(item.files, with_tables)
            if with_tables:
                for join in item.join.values():
                    yield from paths_of(join.files, with_tables)


def saved_items(items: Sequence[Any]) -> Any:
    """Items as they may be shown or saved: in plain types, without credentials, functions or tables."""
    saved = [
        str(Location(item)) if isinstance(item, str) else _saved(item)
        for item in items
        if not is_in_memory(item)
    ]
    return saved[0] if len(saved) == 1 else saved


def _saved(settings: Source | Join) -> dict[str, Any]:
    values = {"files": saved_items(settings.files)}
    values |= settings.model_dump(exclude_defaults=True, exclude={"files", "join", "reader"})
    if isinstance(settings, Source) and settings.reader is not None:
        values["reader"] = NOT_SAVED
    if isinstance(settings, Source) and settings.join:
        values["join"] = {name: _saved(join) for name, join in settings.join.items()}
    return values
