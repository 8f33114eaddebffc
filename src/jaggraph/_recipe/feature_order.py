"""Refuses a checkpoint whose model got the same features in another order."""

from collections.abc import Mapping

from jaggraph._recipe.recipe import Recipe

Features = dict[str, list[str]]  # for each tensor that is given as a list, the text of its expressions


def features_of(recipe: Recipe) -> Features:
    features = {}
    for output in recipe.outputs():
        if output.matrix and output.expressions:
            argument = output.expressions[0].argument.rpartition("[")[0]
            features[argument] = ["".join(expression.text.split()) for expression in output.expressions]
    return features


def refuse_moved(trained: Mapping[str, list[str]], now: Features) -> None:
    """Other expressions may take a feature's place, as when new files have other names for it."""
    for argument in trained.keys() & now.keys():
        if len(trained[argument]) != len(now[argument]):
            continue
        changes = [
            (old, new) for old, new in zip(trained[argument], now[argument], strict=True) if old != new
        ]
        if moved := {old for old, _ in changes} & {new for _, new in changes}:
            raise ValueError(
                f'{argument}: "{min(moved)}" has moved. The checkpoint was trained on '
                f"[{', '.join(trained[argument])}], so its weights and its scaling would get other values "
                f"from [{', '.join(now[argument])}]. Restore the order. To swap features on purpose, give "
                "them new names in define."
            )
