"""Giving a piece of set-up the highest limits of the cells that share it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from msgspec import structs

from matrixkit.model.settings import Settings
from matrixkit.prepare.recipe import LIMITS, Recipe, Recipes
from matrixkit.prepare.runtimes import Placement

_Limits = dict[str, float | None]


def recipes_by_cell(recipes: Recipes, cells: Sequence[Placement]) -> dict[str, Recipe]:
    """Make each cell's recipe, with the limits that it shares."""
    limits = _HighestLimits()
    names = {}
    distinct: dict[tuple[str, str], Recipe] = {}
    for each in cells:
        recipe = recipes.of(each.cell, each.settings, each.resources.count)
        limits.add(each.machine_name, recipe)
        names[each.cell.id] = (each.machine_name, recipe.key)
        distinct.setdefault(names[each.cell.id], recipe)
    shared = {name: limits.apply(name[0], recipe) for name, recipe in distinct.items()}
    return {cell_id: shared[name] for cell_id, name in names.items()}


def with_highest_limits(settings: Settings, others: Iterable[Settings]) -> Settings:
    limits = _limits_of(settings)
    for other in others:
        limits = _higher(limits, _limits_of(other))
    return structs.replace(settings, **limits)


class _HighestLimits:
    """Add every cell's recipe, and only then apply."""

    def __init__(self) -> None:
        # By the name of a base, a model or a layer.
        self._highest: dict[Hashable, _Limits] = {}

    def add(self, machine: str, recipe: Recipe) -> None:
        for piece in (*_downloads(machine, recipe), *_layers(machine, recipe)):
            self._highest[piece] = self._raised(recipe.settings, [piece])

    def apply(self, machine: str, recipe: Recipe) -> Recipe:
        layers = []
        for layer, piece in zip(recipe.layers, _layers(machine, recipe), strict=True):
            settings = structs.replace(layer.settings, **self._highest[piece])
            layers.append(replace(layer, settings=settings))
        limits = self._raised(recipe.settings, _downloads(machine, recipe))
        settings = structs.replace(recipe.settings, **limits)
        return replace(recipe, settings=settings, layers=tuple(layers))

    def _raised(self, settings: Settings, pieces: Iterable[Hashable]) -> _Limits:
        """Raise the limits of the settings to those that the pieces already have."""
        limits = _limits_of(settings)
        for piece in pieces:
            limits = _higher(limits, self._highest.get(piece, limits))
        return limits


def _limits_of(settings: Settings) -> _Limits:
    return {name: getattr(settings, name) for name in LIMITS}


def _higher(first: _Limits, second: _Limits) -> _Limits:
    higher: _Limits = {}
    for name in LIMITS:
        a, b = first[name], second[name]
        higher[name] = None if a is None or b is None else max(a, b)
    return higher


def _downloads(machine: str, recipe: Recipe) -> list[Hashable]:
    settings = recipe.settings
    pieces: list[Hashable] = list(settings.models)
    if settings.in_container:
        pieces.append((machine, settings.image_source))
    return pieces


def _layers(machine: str, recipe: Recipe) -> list[Hashable]:
    """Name each layer by all that lies under it too."""
    path: tuple[Hashable, ...] = (machine, recipe.settings.image_source)
    pieces: list[Hashable] = []
    for layer in recipe.layers:
        path += (layer.key,)
        pieces.append(path)
    return pieces
