import pytest
from support.planning import planned, refusal

from matrixkit.model.errors import UsageError

LAYERED = """
defaults: {args: d, env: {A: d, B: d, C: d}, retries: 1, owners: d, run: echo}
runtimes:
  box: {image: one, args: r, env: {B: r}, retries: 2}
  here: {host: true}
suites:
  s:
    runtime: box
    args: s
    owners: s
    matrix:
      first: {a: {args: a, retries: 3}}
      second: {b: {args: b, env: {C: }}, c: {args: , env: , retries: }}
overrides:
  "*/b": {args: o1, retries: 4}
  s: {args: o2}
"""


def altered(project, cell_id, *assignments, runtime=None):
    return project.altered([cell_id], assignments, runtime)[0].settings


def test_layers_apply_in_order(checkout):
    settings = altered(planned(checkout, LAYERED), "s/a/b", "args=last")
    assert settings.args == ("d", "r", "s", "a", "b", "o1", "o2", "last")
    assert (settings.env, settings.retries, settings.owners) == ({"A": "d", "B": "r"}, 4, ("s",))


def test_an_empty_value_clears(checkout):
    settings = planned(checkout, LAYERED).cells["s/a/c"].settings
    assert (settings.args, settings.env, settings.retries) == (("o2",), {}, 0)


@pytest.mark.parametrize(
    "name",
    ["setup", "args", "tags", "secrets", "pass_env", "exclusive", "mounts", "expect", "forbid"],
)
def test_settings_that_append(checkout, name):
    one, two = ("/a:/a", "/b:/b") if name == "mounts" else ("a", "b")
    cells = planned(
        checkout,
        defaults={"run": "echo", name: one},
        suites={"more": {name: [two]}, "both": {name: []}},
        overrides={"both": {name: [one, two]}},
    ).cells
    assert len(getattr(cells["more"].settings, name)) == 2
    assert cells["more"].settings == cells["both"].settings


@pytest.mark.parametrize(
    ("assignment", "name", "value"),
    [
        ("timeout=2h", "timeout", 7200),
        ("env.A=x=[y]", "env", {"A": "x=[y]", "B": "r"}),
        ("env.A=", "env", {"B": "r"}),
        ("env={A: 1, Z: 3.10}", "env", {"A": "1", "B": "r", "Z": "3.10"}),
        ("args=", "args", ()),
        ("tags=[a, b]", "tags", ("a", "b")),
        ("preflight=[ -f x ]", "preflight", ("[ -f x ]",)),
        ("image=x:${{ matrix.first }}", "image", "x:a"),
        ("host=true", "image", None),
        ("runtime=here", "image", None),
        ("docker.labels.org.team=ml", "docker", {"labels": {"org.team": "ml"}}),
    ],
)
def test_set(checkout, assignment, name, value):
    assert getattr(altered(planned(checkout, LAYERED), "s/a/b", assignment), name) == value


@pytest.mark.parametrize(
    "assignment",
    ["timeout", "timeout=10", "timout=1m", "x-a=1", "args.a=1", "devices=2", "env.A=\udcff", "=1"],
)
def test_a_bad_set_names_the_option(checkout, assignment):
    with pytest.raises(UsageError, match=r"^--set "):
        altered(planned(checkout, LAYERED), "s/a/b", assignment)


def test_the_runtime_option_beats_a_suite_s_own_image(checkout):
    project = planned(
        checkout, runtimes={"here": {"host": True}}, suites={"s": {"run": "x", "image": "own"}}
    )
    assert altered(project, "s", runtime="here").image is None
    with pytest.raises(UsageError, match="there is no runtime ''"):
        altered(project, "s", runtime="")


def test_an_axis_chooses_hardware(checkout):
    cells = planned(
        checkout,
        """
        runtimes:
          cuda: {image: "torch:${{ matrix.size }}", accelerator: gpu}
          cpu: {host: true, accelerator: none}
        suites:
          s:
            run: x
            devices: ${{matrix.size}}
            runtime: ["${{ matrix.on }}"]
            matrix: {on: {cuda: , cpu: , any: {runtime: [cuda, cpu]}}, size: [2]}
        """,
    ).cells
    places = {
        cell.id: [(each.image, each.accelerator, each.devices) for each in cell.variants]
        for cell in cells.values()
    }
    cuda, cpu = ("torch:2", "gpu", 2), (None, "none", 2)
    assert places == {"s/cuda/2": [cuda], "s/cpu/2": [cpu], "s/any/2": [cuda, cpu]}


def test_a_template_that_is_replaced_needs_no_axis(checkout):
    cells = planned(
        checkout,
        defaults={"image": "python:${{ matrix.py }}", "run": "x"},
        suites={"a": {"matrix": {"py": "3.10"}}, "b": {"image": "own"}, "c": {"host": True}},
    ).cells
    assert [cell.settings.image for cell in cells.values()] == ["python:3.10", "own", None]


def test_a_step_sees_the_env_of_its_own_and_earlier_layers(checkout):
    cell = planned(
        checkout,
        """
        defaults: {setup: first, env: {A: 1}}
        suites:
          s:
            run: x
            setup: {run: second, env: {C: "${{ matrix.v }}"}}
            env: {B: 2}
            matrix: {v: {three: {env: {LATER: 4}}}}
        """,
    ).cells["s/three"]
    assert [step.env for step in cell.settings.setup] == [
        {"A": "1"},
        {"A": "1", "B": "2", "C": "three"},
    ]


def test_args_need_somewhere_to_go(checkout):
    assert '"$@"' in refusal(checkout, suites={"s": {"run": "a | b", "args": "x"}})
    assert "nothing to run" in refusal(checkout, suites={"s": {"args": "x"}})


def test_unions_and_exclusions(checkout):
    cells = planned(
        checkout,
        """
        suites:
          s:
            run: x
            matrix:
              - model: [org/b, a]
                size: [2, 1, 4]
                exclude: [{model: a, size: [1, 4]}, {size: 4}]
              - {size: 8, model: a}
        """,
    ).cells
    assert list(cells) == ["s/org/b/2", "s/org/b/1", "s/a/2", "s/8/a"]
    assert cells["s/org/b/1"].matrix == {"model": "org/b", "size": "1"}


def test_two_suites_cannot_share_an_id(checkout):
    message = refusal(checkout, "suites:\n  a/b: {run: x}\n  a: {run: x, matrix: {v: b}}")
    assert "two cells have the id a/b (from matrixkit.yaml:2 and matrixkit.yaml:3)" in message
