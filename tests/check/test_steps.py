"""`check` follows each step, service and teardown as a shell of its own."""

import pytest
from support.linting import findings
from support.planning import planned

FILES = {"a.py": "import torch", "lax.sh": "python a.py\necho done\n"}
SCATTERED = """\
defaults:
  services:
    api:
      run: python a.py
      ready: bash absent-probe.sh
suites:
  s:
    services:
      api: {timeout: 1m}
    steps:
      - python a.py
      - name: train
        run: |
          python a.py
          set +e
          python a.py
          echo done
      - bash lax.sh
    teardown:
      - python a.py || true
      - pip install numpy>=2
"""


def found_in(checkout, text):
    found = findings(planned(checkout.write(FILES), text))
    return [(each.rule.value, str(each.place)) for each in found]


def test_each_finding_is_at_its_own_line(checkout):
    assert sorted(found_in(checkout, SCATTERED)) == [
        ("absent-script", "matrixkit.yaml:5"),
        ("ignored-status", "lax.sh:1"),
        ("ignored-status", "matrixkit.yaml:16"),
        ("unquoted-version", "matrixkit.yaml:21"),
    ]


@pytest.mark.parametrize(
    ("suite", "rules"),
    [
        ("steps: [echo start, python a.py]", []),
        ("steps: [{run: python a.py, keep_going: true}, echo done]", []),
        ("steps: [set +e, [python a.py, echo done]]", []),
        ("steps: [echo a, echo b]", ["only-echoes"]),
        ("steps: [echo a, pip install .]", ["only-installs"]),
        ("run: echo a, teardown: python a.py", ["only-echoes"]),
        ("run: echo a, services: {api: python a.py}", []),
        ("steps: [echo a, bash absent.sh]", ["absent-script"]),
        ("steps: [echo true >made.sh, bash made.sh, python a.py]", []),
        ("steps: [python a.py, bash made.sh]", []),
        ("steps: [python a.py, 'bash lax.sh \"$@\"'], args: x", ["ignored-status", "unread-args"]),
        ("steps: [print(1), print(2)], shell: python", ["only-echoes"]),
        ("steps: [print(1), import a], shell: python", []),
    ],
)
def test_the_cell_is_judged_as_a_whole(checkout, suite, rules):
    assert sorted(rule for rule, _ in found_in(checkout, f"suites:\n  s: {{{suite}}}")) == rules
