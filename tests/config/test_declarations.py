"""Every setting behaves as its declaration says. A new, ordinary setting needs no edit here."""

import itertools
from functools import partial
from typing import Literal, get_args, get_origin

import msgspec
import pytest
from support.planning import planned, refusal

from matrixkit.model.declaration import Scope, declared_fields
from matrixkit.model.settings import BACKEND_SETTINGS, SETTINGS, Settings
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.patching import EarlierSources
from matrixkit.prepare.recipe import Recipes
from matrixkit.prepare.sources import Sources
from matrixkit.source.revision import Repositories, work_tree

BASE = {
    "image": "base",
    "accelerator": "gpu",
    "setup": {"run": "install", "devices": 1},
    "run": "true",
}
# A change to each snapshot setting that set-up gets indirectly.
INDIRECT = {
    "image": "other",
    "build": "docker",
    "host": True,
    "setup": "another step",
    "shell": "sh",
    "env": {"A": "1"},
    "pass_env": "PASSED",
    "ref": "HEAD~",
    "repo": "../other",
    "git": True,
    "caches": {"build": "build"},
    "mounts": "/data:/data",
    "docker": {"user": "1000"},
    "packages": "numpy==2.*",
}
BACKENDS = {
    "ssh": "board",
    "slurm": True,
    "tpu_vm": {"type": "v6e-4", "zone": "us-east5-b", "version": "v2", "project": "mine"},
}


def named(*scopes, indirect=False):
    return [n for n, s in SETTINGS.items() if s.scope in scopes and s.indirect == indirect]


def other_value(kind, default=None):
    """Make a value of that type which is not the default."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return next(each for each in arguments if each != default)
    if origin is tuple:
        return (other_value(arguments[0]),)
    if origin is dict:
        return {"key": other_value(arguments[1])}
    if arguments:
        return other_value(arguments[0], default)
    if issubclass(kind, msgspec.Struct):
        return kind(**{name: other_value(t) for name, (t, _) in declared_fields(kind).items()})
    return {bool: not default, str: "other"}.get(kind, 77)


def recipe_of(project, **changes):
    cell = project.cells["s"]
    repositories = Repositories(project.root, project.state / "git")
    sources = Sources(repositories, partial(work_tree, project.source, "HEAD"))
    recipes = Recipes(
        sources, HostEnvironment([cell]), EarlierSources(project.state / "sources", 1)
    )
    return recipes.of(cell, msgspec.structs.replace(cell.settings, **changes), 1)


def snapshot_of(recipe):
    return recipe.settings.image, recipe.settings.build, [layer.key for layer in recipe.layers]


@pytest.mark.parametrize("name", named(*Scope))
def test_scope_decides_what_set_up_gets_and_what_the_snapshot_key_holds(checkout, name):
    project = planned(checkout, suites={"s": BASE})
    value = other_value(declared_fields(Settings)[name][0], getattr(Settings(), name))
    scope = SETTINGS[name].scope

    before, after = recipe_of(project), recipe_of(project, **{name: value})

    (step,) = after.layers
    assert (getattr(step.settings, name) == value) == (scope in (Scope.SNAPSHOT, Scope.SETUP))
    assert (snapshot_of(after) != snapshot_of(before)) == (scope is Scope.SNAPSHOT)


@pytest.mark.parametrize(
    "name", [name for name in named(Scope.SNAPSHOT, indirect=True) if SETTINGS[name].kind]
)
def test_an_indirect_snapshot_setting_changes_the_snapshot(checkout, monkeypatch, name):
    monkeypatch.setenv("PASSED", "1")
    checkout.write({"docker/Dockerfile": "FROM base"}).commit()
    checkout.git("clone", "-q", ".", "../other")
    checkout.write({"later": ""}).commit()
    # One config for both, as it is part of the source.
    overrides = {"changed": {name: INDIRECT[name]}}
    if name in ("env", "pass_env", "mounts"):
        # A step sees only its own and earlier layers.
        overrides["changed"]["setup"] = BASE["setup"]
        overrides["s"] = {"setup": BASE["setup"]}
    project = planned(checkout, suites={"s": BASE, "changed": BASE}, overrides=overrides)
    changes = msgspec.structs.asdict(project.cells["changed"].settings)

    assert snapshot_of(recipe_of(project, **changes)) != snapshot_of(recipe_of(project))


@pytest.mark.parametrize("name", BACKENDS)
def test_a_back_end_is_selected_by_its_setting(checkout, name):
    suites = {"there": {name: BACKENDS[name]}, "here": {}}
    cells = planned(checkout, defaults={"run": "true"}, suites=suites).cells

    assert name in BACKEND_SETTINGS
    assert (cells["there"].settings.backend, cells["here"].settings.backend) == (name, "local")
    assert cells["there"].settings.backend_options == getattr(cells["there"].settings, name)


@pytest.mark.parametrize("names", list(itertools.combinations(BACKENDS, 2)), ids=" and ".join)
def test_back_ends_exclude_one_another(checkout, names):
    suite = {"run": "true", **{name: BACKENDS[name] for name in names}}
    first, second = (name for name in BACKEND_SETTINGS if name in names)

    assert f"s has both {first} and {second} | " in refusal(checkout, suites={"s": suite})
