import json

import pytest
from support.images import REPOSITORY
from support.linting import findings
from support.planning import planned

from matrixkit.check.review import review
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import load_project

SUITES = {"s": {"discover": {"root": "examples", "dirs": "*", "script": "test.sh"}}}


def test_it_names_only_the_cells_with_a_problem_and_needs_no_daemon(checkout, tmp_path):
    scripts = {"examples/lax/test.sh": "\npytest\necho done\n", "examples/fine/test.sh": "pytest\n"}
    checkout.write(scripts).configure(defaults={"image": "python:3.12.1"}, suites=SUITES)
    checkout.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine.sock"
    done = checkout.matrixkit("check", cwd=checkout.root / "examples").exits(1)
    assert done.out.splitlines()[:6] == [
        "examples/lax/test.sh:1: pytest can fail unnoticed: without -e, the script carries on "
        "[ignored-status]",
        "  cell:  s/lax",
        "  why:   the cell stays green when that command fails, unless it reports a failed test",
        "  fix:   add 'set -e' at the top of the script, or '|| exit' after the command",
        "",
        "1 finding in 1 of 2 cells",
    ]
    assert "fine" not in done.text
    assert checkout.matrixkit("check", "s/fine").exits(0).out == "no findings in 1 cell\n"
    checkout.configure("suites: {s: {rnu: pytest}}")
    assert "matrixkit.yaml:1: unknown key 'rnu'" in checkout.matrixkit("check").exits(2).err


def test_what_cannot_be_parsed_is_said_to_be_unchecked(checkout):
    checkout.write({"examples/a/test.sh": "pytest\nif then fi (\n"}).configure(suites=SUITES)
    report = json.loads(checkout.matrixkit("check", "--json").exits(0).out)
    assert [each["file"] for each in report["unchecked"]] == ["examples/a/test.sh"]


def test_a_script_in_utf_16_is_said_to_be_unchecked(checkout):
    checkout.write({"examples/a/test.sh": ""})
    (checkout.root / "examples/a/test.sh").write_text("pytest\n", encoding="utf-16")
    project = planned(checkout, suites=SUITES)
    ((where, why),) = review(project, project.cells, "2030-01-01").unread
    assert (where.file, why) == ("examples/a/test.sh", "it is not UTF-8 text")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lines_of_the_config_are_found_in_any_encoding(checkout, encoding):
    text = "suites:\n a:\n  run: echo # matrixkit: ignore[only-echoes]\n b:\n  run: ls"
    (checkout.root / "matrixkit.yaml").write_text(text, encoding=encoding)
    project = load_project(checkout.root / "matrixkit.yaml")
    (finding,) = review(project, project.cells, "2030-01-01").findings
    assert finding.place.line == 5


def test_another_revision_is_not_judged_by_the_work_tree(checkout):
    suites = {"absent": {"run": "bash ci.sh"}, "lax": {"run": "bash lax.sh"}}
    checkout.write({"lax.sh": "pytest\necho done\n"})
    project = planned(checkout, defaults={"ref": "v1"}, suites=suites)
    result = review(project, project.cells, "2030-01-01")
    assert result.findings == ()
    assert [why for _, why in result.unread] == ["its scripts are not the work tree's"] * 2


@pytest.mark.parametrize("end", ["\r\n", "\r", "\r\r\n"])
def test_lines_of_the_config_are_found_with_any_line_ending(checkout, end):
    lines = ["suites:", " a:", "  run: echo # matrixkit: ignore[only-echoes]", " b:", "  run: ls"]
    (config := checkout.root / "matrixkit.yaml").write_bytes(end.join(lines).encode())
    assert [str(each.place) for each in findings(load_project(config))] == ["matrixkit.yaml:5"]


def test_findings_are_silenced_one_by_one(checkout):
    lax = """
        # matrixkit: ignore[ignored-status]
        pytest a
        pytest b  # matrixkit: ignore[masked-pipe, ignored-status]
        pytest c  # matrixkit: ignore[masked-pipe]
        echo done
    """
    checkout.write(
        {
            "examples/lax/test.sh": lax,
            "examples/one/test.sh": "pip install a>=1\n",
            "examples/two/test.sh": "pip install a\n",
            "examples/three/test.sh": "pip install a\n# matrixkit: ignore[only-installs]\n",
        }
    )
    project = planned(
        checkout,
        "defaults:\n  image: mine  # matrixkit: ignore[floating-image]",
        suites=SUITES,
        check={"ignore": {"s/one": "only-installs"}},
    )
    assert [(str(each.place), each.rule.value) for each in findings(project)] == [
        ("examples/lax/test.sh:4", "ignored-status"),
        ("examples/one/test.sh:1", "unquoted-version"),
        ("examples/two/test.sh", "only-installs"),
    ]


@pytest.mark.parametrize(
    ("ignore", "advice"),
    [({"unit": "only-echos"}, "only-echoes"), ({"unti": "only-echoes"}, "unit")],
)
def test_a_misspelt_silence_is_a_config_error(checkout, ignore, advice):
    project = planned(checkout, suites={"unit": {"run": "echo"}}, check={"ignore": ignore})
    with pytest.raises(UsageError) as caught:
        findings(project)
    assert advice in caught.value.fix


def test_this_repository_is_clean():
    assert findings(load_project(REPOSITORY / "matrixkit.yaml")) == ()


def test_an_exit_trap_that_removes_itself_is_followed_on_every_path(checkout):
    script = "trap 'trap - EXIT' EXIT\nif grep -q a b; then exit 1; fi\npytest\n"
    checkout.write({"examples/a/test.sh": script})
    project = planned(checkout, suites=SUITES)
    assert review(project, project.cells, "2030-01-01").findings == ()
