"""A data module's settings as text."""

from collections.abc import Iterator, Sequence

from jaggraph._expressions.terms import columns_of
from jaggraph._settings.options import DEFAULT_BATCH, Groups, Options, Sources, saved
from jaggraph._settings.public import Settings
from jaggraph._settings.recipe import Output, Recipe
from jaggraph._settings.tables import is_array, is_in_memory

_MOST_SHOWN = 3  # of a source's paths


def summary(title: str, sources: Sources, recipe: Recipe, options: Options, columns: Sequence[str]) -> str:
    """What is read and what is computed. It shows no credentials and touches no file."""
    read = dict.fromkeys([*columns, *(".".join(path) for path in columns_of(recipe.expressions()))])
    default = {} if options.node_budget else {"batch_size": DEFAULT_BATCH}
    lines = [
        *((name, _source(source)) for name, source in sources.items()),
        ("columns", ", ".join(read)),
        *_computed(recipe),
        *(default | options.model_dump(exclude_defaults=True)).items(),
    ]
    return "\n".join([f"{title}(", *(f"  {name}: {text}" for name, text in lines if text != ""), ")"])


def _source(source: Groups | float) -> str:
    if not isinstance(source, dict):
        return f"{source:g} of train"
    texts = []
    for name, items in source.items():
        if items and is_in_memory(items[0]):
            kind = "an ak.Array" if is_array(items[0]) else "a table"
            text = f"{kind} of {sum(map(len, items))} events"
        else:
            text = str(saved({None: items[:_MOST_SHOWN]}))
            if len(items) > _MOST_SHOWN:
                text += f" and {len(items) - _MOST_SHOWN} more"
        texts.append(text if name is None else f"{name}={text}")
    return ", ".join(texts)


def _computed(recipe: Recipe) -> Iterator[tuple[str, str]]:
    yield from ((expression.argument, expression.text) for expression in recipe.defined.values())
    if recipe.explode:
        yield "explode", ", ".join(recipe.explode)
    if recipe.cut:
        yield "cut", recipe.cut.text
    yield from ((f"cut of {split}", expression.text) for split, expression in recipe.split_cuts.items())
    for name, nodes in recipe.nodes.items():
        prefix = f"{name}." if recipe.named else ""
        for tensor, output in nodes.outputs.items():
            yield prefix + tensor, _output(output)
        yield from (
            (expression.argument, expression.text) for expression in (nodes.cut, nodes.sort_by) if expression
        )
        if nodes.limit:
            yield prefix + "limit", f"{nodes.limit} ({nodes.keep})"
        if name in recipe.pads:
            yield prefix + "pad", _settings(recipe.pads[name]) or "to the longest"
    yield from ((name, _output(output)) for name, output in recipe.event.items())
    yield from (
        (relation.argument, _settings(relation.settings) or "all pairs") for relation in recipe.relations
    )
    if recipe.weighting:
        yield "weight", _settings(recipe.weighting.settings)


def _output(output: Output) -> str:
    texts = ", ".join(expression.text for expression in output.expressions)
    shown = f"[{texts}]" if output.matrix else texts
    return f"{shown}, standardized" if output.standardize else shown


def _settings(settings: Settings) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.model_dump(exclude_defaults=True).items())
