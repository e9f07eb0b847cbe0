"""Reading `steps`, `services`, `teardown` and `junit`, and what layers do to them."""

import pytest
import yaml
from jsonschema import Draft7Validator
from support.planning import as_repro, planned, refusal

from matrixkit.config.schema import schema
from matrixkit.model.settings import ScriptStep, Service
from matrixkit.model.shell import step_arguments
from matrixkit.report.data import of_cell

WHOLE = """
suites:
  s:
    matrix: {limit: [5m]}
    services:
      api: {run: python -m server, ready: [test -e up, ask], timeout: off}
      cache: redis-server
    steps:
      - {name: lint, run: ruff check ., keep_going: true}
      - name: fast ${{ matrix.limit }}
        run: |
          cd tests
          pytest "$@"
        timeout: ${{ matrix.limit }}
      - echo ${{ 1 }}
    teardown: cp -r logs "$MATRIXKIT_ARTIFACTS"
    junit: ["./out/${{ matrix.limit }}/**/*.xml"]
    collect_tests: no
"""


def settings_of(checkout, suite, *assignments, defaults="{}"):
    project = planned(checkout, f"defaults: {defaults}\nsuites:\n  s: {suite}")
    cell = project.altered(["s"], assignments, None)[0]
    assert as_repro(project, "s", *assignments) == cell
    return cell.settings


@pytest.mark.parametrize("saved", [WHOLE, "\ufeff" + WHOLE.replace("\n", "\r\n")])
def test_every_key_is_read(checkout, saved):
    cell = planned(checkout, saved).cells["s/5m"]
    assert cell.settings.steps == (
        ScriptStep(name="lint", run=("ruff check .",), keep_going=True),
        ScriptStep(name="fast 5m", run=('cd tests\npytest "$@"',), timeout=300),
        ScriptStep(name="echo ${{ 1 }}", run=("echo ${{ 1 }}",)),
    )
    assert cell.settings.services == {
        "api": Service(run=("python -m server",), ready=("test -e up", "ask"), timeout=None),
        "cache": Service(run=("redis-server",), timeout=600),
    }
    assert (cell.settings.junit, cell.settings.collect_tests) == (("out/5m/**/*.xml",), False)
    listed = of_cell(cell)
    assert [step["timeout"] for step in listed["steps"]] == [None, 300, None]
    assert listed["services"]["cache"]["run"] == ("redis-server",)
    assert listed["teardown"] == ['cp -r logs "$MATRIXKIT_ARTIFACTS"']
    Draft7Validator(schema()).validate(yaml.safe_load(saved))


@pytest.mark.parametrize(
    ("steps", "names"),
    [
        ("pytest -q", ["pytest -q"]),
        ("[a, a, {name: a, run: b}]", ["a (2)", "a (3)", "a"]),
        (r'["# why\nset -eu\ncd x\n\npytest \\\n -q", [export A=1, make]]', ["pytest", "make"]),
        ("[cd x && make, cd y]", ["cd x && make", "cd y"]),
        (f"[python train.py --token={'x' * 40}]", ["python train.py …"]),
        (r'["echo \e[31m\tred"]', ["echo [31m red"]),
    ],
)
def test_a_step_without_a_name_is_named_after_its_script(checkout, steps, names):
    assert [step.name for step in settings_of(checkout, f"{{steps: {steps}}}").steps] == names


@pytest.mark.parametrize(
    ("defaults", "suite", "assignments", "run", "steps"),
    [
        ("{run: a}", "{steps: [b, c]}", [], "", "bc"),
        ("{steps: [a, b]}", "{run: c}", [], "c", ""),
        ("{steps: [a, b]}", "{steps: c}", [], "", "c"),
        ("{steps: a}", "{run: }", [], "", "a"),
        ("{run: a}", "{run: , steps: b}", [], "", "b"),
        ("{}", "{steps: [a, b]}", ["run=c"], "c", ""),
        ("{}", "{run: a}", ["steps=[b, c]"], "", "bc"),
        ("{}", "{run: a}", ["steps=b", "run=c"], "c", ""),
    ],
)
def test_run_and_steps_replace_each_other(checkout, defaults, suite, assignments, run, steps):
    settings = settings_of(checkout, suite, *assignments, defaults=defaults)
    assert settings.run == tuple(run)
    assert [step.name for step in settings.steps] == list(steps)


@pytest.mark.parametrize(
    ("later", "assignment", "api"),
    [
        ("{timeout: off}", "services.api.timeout=off", {"timeout": None}),
        ("{timeout: }", "services.api.timeout=", {"timeout": 600}),
        ("{ready: }", "services.api.ready=", {"ready": ()}),
        ("{ready: '[ -e up ]'}", "services.api.ready=[ -e up ]", {"ready": ("[ -e up ]",)}),
        ("other", "services.api=other", {"run": ("other",)}),
        ("", "services.api=", None),
    ],
)
def test_services_merge_by_name_and_key(checkout, later, assignment, api):
    defaults = "{run: x, services: {api: {run: a, ready: b, timeout: 1m}, db: c}}"
    expected = [("db", Service(run=("c",)))]
    if api:
        expected.insert(
            0, ("api", Service(**{"run": ("a",), "ready": ("b",), "timeout": 60} | api))
        )
    for suite, assignments in ((f"{{services: {{api: {later}}}}}", []), ("{}", [assignment])):
        services = settings_of(checkout, suite, *assignments, defaults=defaults).services
        assert list(services.items()) == expected


@pytest.mark.parametrize(
    ("steps", "given"),
    [("[pytest]", [True]), ("""[ruff check, 'pytest "$@"', echo '$1']""", [False, True, False])],
)
def test_of_several_steps_only_those_that_name_the_arguments_get_them(checkout, steps, given):
    settings = settings_of(checkout, f"{{steps: {steps}}}", "args=-x")
    found = step_arguments(settings.steps, settings.shell, settings.args)
    assert found == [("-x",) if each else () for each in given]


def test_steps_stand_in_for_a_discovered_script_only_if_that_is_absent(checkout):
    files = {"ex/none/x": "", "ex/called/x": "", "ex/empty/t.sh": "", "ex/fine/t.sh": "true"}
    suites = {
        "s": {"discover": {"root": "ex", "dirs": "*", "script": "t.sh"}},
        "plain": {"discover": {"root": "ex", "dirs": "none"}, "steps": ["make"]},
    }
    overrides = {"s/*": {"steps": ["make"]}, "s/called": {"steps": ["make", "bash t.sh"]}}
    cells = planned(checkout.write(files), suites=suites, overrides=overrides).cells
    assert {cell.id: cell.defect for cell in cells.values() if cell.defect} == {
        "s/called": "ex/called/t.sh is absent from the source",
        "s/empty": "ex/empty/t.sh is empty",
    }
    assert not any(cell.settings.run for cell in cells.values())
    assert cells["plain/none"].settings.workdir == "ex/none"


def test_a_time_limit_that_cannot_act_gets_a_warning(checkout):
    services = (
        "{a: {run: x, timeout: 1m}, b: {run: x, ready: y, timeout: 6m}, c: {run: x, ready: y}}"
    )
    steps = "[{run: short, timeout: 5m}, {run: long, timeout: 6m}]"
    settings = settings_of(checkout, f"{{timeout: 5m, services: {services}, steps: {steps}}}")
    assert settings.caveats == [
        "the timeout of the service 'a' has no effect without ready",
        "the timeout of the step 'long' has no effect, as the cell's own is 5m",
        "the timeout of the service 'b' has no effect, as the cell's own is 5m",
    ]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("run: a, steps: b", "'run' and 'steps' both say"),
        ("steps: []", "has nothing to run"),
        ("steps: [a, '']", "this step runs nothing"),
        ("steps: [{name: a}]", "'run' is missing"),
        ("steps: [{name: a, run: x}, {name: 'a ', run: y}]", "two steps have the name 'a'"),
        (r'steps: [{name: "a\nb", run: x}]', "control character"),
        ("steps: {build: make, test: pytest}", "write a list: [{name: build, run: ...}]"),
        ("steps: [echo a: b]", "put quotes around a script"),
        ("steps: [{run: x, continue-on-error: true}]", "keep_going: true, though the cell still"),
        ("steps: [{run: x, timeout-minutes: 5}]", "timeout: 10m"),
        ("steps: [{uses: actions/checkout@v4}]", "a step is a script"),
        ("steps: [{command: x}]", "write run"),
        ("steps: [{run: x, retries: 2}]", "put retries on the cell"),
        ("steps: ['echo ${{ matrix.n }}']", 'write "$MATRIX_N"'),
        ("steps: [a, b], args: x", 'none of its steps takes them | write "$@"'),
        ("services: [a]", "expected a mapping"),
        ("services: {run: a, ready: b}", "'run' stands where a service's name belongs"),
        ("services: {../a: b}", "is not a name"),
        ("services: {' a': b}", "is not a name"),
        (f"services: {{{'a' * 101}: b}}", "over 100 characters"),
        ("services: {a: false}", "leave the value empty to remove"),
        ("services: {a: {ready: b}}", "the service 'a' has no run"),
        ("services: {a: {image: redis}}", "a service runs inside the cell"),
        ("services: {a: {run: x, healthcheck: y}}", "write ready"),
        ("services: {a: {run: x, ready: 'http://localhost:80/up'}}", "ready is a script"),
        ("services: {a: {run: x, ready: 8000}}", "ready is a script"),
        ("services: {a: {run: x, ready: [CMD, curl]}}", "ready is a script"),
        ("teardown: {run: x}", "write the command alone"),
        ("after_script: x", "did you mean 'teardown'?"),
        ("junit: /tmp/a.xml", "is absolute"),
        ("junit: '${{ matrix.n }}/a.xml', matrix: {n: [..]}", "holds '..'"),
        ("junit: $MATRIXKIT_ARTIFACTS/a.xml", "names a variable"),
        ("junit: reports/", "can match no file"),
        ("junit: true", "expected a glob"),
        ("junit: '{a,b}.xml'", "write them as a list"),
        ("junit: '!a.xml'", "cannot leave files out"),
        ("junit: '**.xml'", "** inside a name"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_fix(checkout, written, said):
    default = "{}" if written.startswith("steps") else "{run: x}"
    found = refusal(checkout, f"defaults: {default}\nsuites:\n  s: {{{written}}}")
    assert found.startswith("matrixkit.yaml:3: ")
    assert said in found
