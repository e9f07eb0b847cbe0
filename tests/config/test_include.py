"""Suites, runtimes and overrides from other files and from commands."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator
from support.checkout import NOXFILE, wait_for
from support.planning import planned, refusal

from matrixkit.agent import capture
from matrixkit.check.review import review
from matrixkit.config import generator
from matrixkit.config.include import MAX_INCLUDED_BYTES
from matrixkit.config.schema import schema
from matrixkit.model.errors import UsageError
from matrixkit.model.possible_secrets import possible_secrets
from matrixkit.plan.project import load_context_without_generators, load_project
from matrixkit.plan.selection import Criteria, select
from matrixkit.record.format import Plan
from matrixkit.record.origin import Origin
from matrixkit.source.differences import changed_since

UNIT = "suites: {unit: {run: x}}"
PRINTS = "include: {run: cat printed}"
SECRET = "hf_abcdefghijklmnopqrstuv"


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    possible_secrets.cache_clear()
    yield
    possible_secrets.cache_clear()


def reloaded(checkout):
    """Load the project as a new invocation does."""
    generator.OUTPUTS.clear()
    return load_project(checkout.root / "matrixkit.yaml")


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_items_apply_in_order_and_the_main_file_last(checkout):
    checkout.write(
        {
            "b.yaml": "suites: {b: {run: x, runtime: box}}\noverrides: {'a*': {args: b}}",
            "ci/z/a.yaml": "x-note: 1\nsuites: {a: {discover: {files: '*.sh'}}}",
            "ci/.#a.yaml": "an editor's file",
            "ci/c.yaml": "runtimes: {box: {image: 'python:3.12'}}\noverrides: {a: {args: c}}",
            "printed": '{"suites": {"g": {"run": "x"}}, "overrides": {"a/*": {"args": "g"}}}',
            "t.sh": "true",
        }
    )
    (checkout.root / "link.yaml").symlink_to("b.yaml")
    config = """
        overrides: {a/t: {args: main}}
        suites: {own: {run: x}}
        include: [./b.yaml, {run: cat printed}, "**/*.yaml"]
    """

    project = planned(checkout, config)

    assert list(project.cells) == ["b", "g", "a/t", "own"]
    assert project.cells["a/t"].settings.args == ("b", "g", "c", "main")
    assert project.cells["b"].settings.image == "python:3.12"
    assert project.warnings == ()
    Draft7Validator(schema()).validate(yaml.safe_load(config))


@pytest.mark.parametrize("config", ["include: printed", PRINTS])
@pytest.mark.parametrize(
    ("encoding", "options"),
    [("utf-8", {}), ("utf-16", {"indent": "\t"}), ("utf-8-sig", {"ensure_ascii": False})],
)
def test_json_is_read_as_python_writes_it(checkout, config, encoding, options):
    odd = "🤗 \\ud83e\\udd17 \x7f \u2028 \t / null"
    suite = {"run": "x", "env": {"A": odd, "B": "null"}, "image": None, "retries": 2}
    text = json.dumps({"suites": {"a": suite}, "runtimes": None}, **options)
    (checkout.root / "printed").write_bytes(text.replace("\n", "\r\n").encode(encoding))

    settings = planned(checkout, config).cells["a"].settings

    assert (settings.env, settings.image, settings.retries) == (suite["env"], None, 2)


@pytest.mark.parametrize(
    ("config", "text", "expected"),
    [
        ("include: ci/a.yaml", "suites:\n a:\n  timeout: 5", "ci/a.yaml:3: '5' has no unit"),
        ("include: ci/a.yaml", '{"suites": {"a": {"rn": 1}}}', "a.yaml:1 (under suites.a): unk"),
        ("include: ci/a.yaml", f"{UNIT}\ninclude: b", "ci/a.yaml:2: what is included cannot"),
        ("include: ci/a.yaml", "defaults: {}", "ci/a.yaml:1: 'defaults' cannot be included"),
        ("include: ci/a.yaml", "suite: {}", "did you mean 'suites'?"),
        ("include: ci/a.yaml", "- a", "ci/a.yaml:1: expected a mapping"),
        ("include: ci/a.yaml", "runtimes: {a: }", "matrixkit.yaml:1: there are no suites"),
        (f"{UNIT}\ninclude: ci/*", f"\n#\n{UNIT}", "twice (first at ci/a.yaml:2)"),
        ("runtimes: {r: }\ninclude: ci/*", "runtimes: {r: }", "yaml:1: the runtime 'r' is defined"),
        (f"{UNIT}\noverrides: {{u*: }}\ninclude: ci/*", "overrides: {u*: }", "yaml:2: the overri"),
        (f"{UNIT}\ninclude: ci/b.yaml", "", "matrixkit.yaml:2: there is no file 'ci/b.yaml'"),
        ("include: [ci/*.yaml, ci/*.yml]", UNIT, "'ci/*.yml' matches no file"),
        ("include: '*.yaml'", "", "names only this config"),
        ("include: ci", "", "as in ci/*.yaml"),
        ("include: ../a.yaml", "", "outside the project"),
        ("include: python gen.py", "", "a command as {run: COMMAND}"),
        ("include: {local: ci/a.yaml}", "", "write the path alone"),
        ("include: {run: cat ci/a.yaml, inputs: cj}", UNIT, "the input 'cj' matches no"),
    ],
)
def test_a_mistake_is_named_at_its_file_and_line(checkout, config, text, expected):
    assert expected in refusal(checkout.write({"ci/a.yaml": text}), config)


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        (
            "suites:\n  a:\n    timeout: 5",
            "matrixkit.yaml:2 (line 3 of the output of `cat printed`, under suites.a.timeout): '5'",
        ),
        (UNIT, "twice (first at matrixkit.yaml:2 (line 1 of the output of `cat printed`"),
        (f"Using {SECRET}\n{UNIT}", "it starts with 'Using ***'"),
        (f"INFO: found 3\n{UNIT}", "send log lines to standard error"),
        ('\x1b[32mok\x1b[0m\n{"suites": {}}', "it starts with 'ok'"),
        ('{"suites": {"a": {"run": "x"}}}\nDone in 3s', "in 'Done in 3s'"),
        (f"suites: {{a: {{timeout: {SECRET}}}}}", "'***' is not a duration"),
        (" \n", "`cat printed` printed no config"),
        ("# nothing", "printed no suites"),
        ('{"suites": {}, "runtimes": {"a": {}}}', "printed no suites"),
    ],
)
def test_a_mistake_in_a_commands_output_can_be_found(checkout, secret, printed, expected):
    message = refusal(checkout.write({"printed": printed}), f"{UNIT}\n{PRINTS}")
    assert expected in message
    assert SECRET not in message


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"echo '{UNIT}'; echo no $SOME_TOKEN >&2; exit 7", "error:\n    no ***"),
        (f"false | echo '{UNIT}'", "failed with exit status 1\n"),
        (f"false; echo '{UNIT}'", "failed with exit status 1 |"),
        ("read line", "failed with exit status 1 |"),
        ("yes", "prints over the limit of 16 MiB"),
        ("python -m matrixkit list", "would start it again"),
    ],
)
def test_a_command_that_fails_is_refused_with_its_output(checkout, secret, command, expected):
    message = refusal(checkout, UNIT, include={"run": command})
    assert message.startswith("matrixkit.yaml:3: ")
    assert expected in message
    assert SECRET not in message


def test_a_command_that_hangs_is_killed_with_its_daemons(checkout):
    command = "(setsid sleep 600 & echo $! >pids); sleep 600 & echo $! >>pids; echo at it >&2; wait"
    message = refusal(checkout, include={"run": command, "timeout": "1s"})

    assert "did not end within 1s" in message
    assert "error:\n    at it" in message
    daemon, child = (checkout.root / "pids").read_text().split()
    wait_for(lambda: not is_alive(daemon) and not is_alive(child), seconds=10)


def test_a_command_does_not_outlive_a_killed_matrixkit(checkout):
    checkout.configure(include={"run": "sleep 600 & sleep 0.5; echo $! >new; mv new pid; wait"})
    process = checkout.start("matrixkit", "list")
    wait_for((checkout.root / "pid").exists)
    process.send_signal(signal.SIGKILL)
    wait_for(lambda: not is_alive((checkout.root / "pid").read_text().strip()), seconds=10)


def test_late_output_is_awaited_and_what_may_be_missing_is_said(checkout, monkeypatch):
    late = f"echo a log >&2; echo '{UNIT}'; (sleep 0.1; echo 'runtimes: {{a: }}') &"
    project = planned(checkout, include={"run": late})
    assert (list(project.config.runtimes), project.warnings) == (["a"], ())

    monkeypatch.setattr(capture, "_DRAIN_SECONDS", 0.1)
    checkout.write({"empty.yaml": "# suites: {}"})
    project = planned(checkout, include=[{"run": f"echo '{UNIT}'; sleep 600 &"}, "empty.yaml"])
    assert "suites may be missing" in project.warnings[0]
    assert project.warnings[1] == "empty.yaml is included, but defines nothing"


@pytest.mark.parametrize("in_venv", [True, False])
def test_python_is_found_where_path_has_none(checkout, tmp_path, monkeypatch, in_venv):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ("bash", "sh", "rm", "env"):
        (programs / name).symlink_to(shutil.which(name))
    if not in_venv:
        (programs / "python3").symlink_to(os.path.realpath(sys.executable))
        monkeypatch.setattr(sys, "executable", str(programs / "python3"))
    monkeypatch.setenv("PATH", str(programs))
    module = "yaml" if in_venv else "json"
    command = f"env python -c 'import {module}; print(\"{UNIT}\")'"
    assert list(planned(checkout, include={"run": command}).cells) == ["unit"]


def test_limits_apply_before_anything_is_parsed(checkout, monkeypatch):
    monkeypatch.setattr("matrixkit.plan.includes.MAX_FILES", 3)
    checkout.write({f"many/{number}.yaml": "[" for number in range(4)})
    assert "many/0.yaml:" in refusal(checkout, "include: many/[012].yaml")
    assert "limit of 3 included files" in refusal(checkout, "include: many/*.yaml")
    checkout.write({f"{name}.big": "[" * (MAX_INCLUDED_BYTES // 2 + 1) for name in "ab"})
    assert "b.big takes what is included over" in refusal(checkout, "include: '*.big'")


def test_check_and_show_give_the_included_file_and_line(checkout):
    suites = """
        suites:
          a:
            image: ubuntu:latest
            run: |
              python a.py
              pip install numpy>=2
              pip install torch>=2  # matrixkit: ignore[unquoted-version]
    """
    printed = "\n" * 50 + "suites:\n  g:\n    run: |\n      pip install a>=1\n      pytest"
    checkout.write({"ci/a.yaml": suites, "printed": "#" + printed, "a.py": "assert 1"})
    project = planned(checkout, "include:\n- ci/a.yaml\n- run: |\n    cat printed")

    findings = review(project, project.cells, "2030-01-01").findings

    places = [(str(each.place), *each.cells) for each in findings]
    assert places == [("ci/a.yaml:3", "a"), ("ci/a.yaml:6", "a"), ("matrixkit.yaml:3", "g")]
    for cell, place in (("a", ("ci/a.yaml", 4)), ("g", ("matrixkit.yaml", 3))):
        shown = json.loads(checkout.matrixkit("show", cell, "--json").exits(0).out)
        [origin] = shown["settings"]["run"]["from"]
        assert (origin["file"], origin["line"]) == place


def suite(name, more=""):
    return f"suites: {{{name}: {{run: x, only_if_changed: src/{name}}}}}\n{more}"


ALL = ["a", "b", "c", "own", "any"]
RETRY = "overrides: {own: {retries: 1}}"


@pytest.mark.parametrize(
    ("command", "change", "expected"),
    [
        (None, {"ci/a.yaml": suite("a", "# edited")}, ["a"]),
        (None, {"ci/d.yaml": suite("d")}, ["d"]),
        (None, {"ci/a.yaml": suite("a", "runtimes: {r: }")}, ALL),
        (None, {"ci/b.yaml": suite("b")}, ALL),
        (None, {"ci/b.yaml": None}, ["a", "c", "own", "any"]),
        (None, {"linked": suite("c", "# edited")}, ALL),
        (None, {"README": "a"}, ["any"]),
        ("", {}, []),
        ("", {"README": "a"}, ["g", "any"]),
        ("", {"data/g": suite("g", "# edited")}, ["g", *ALL]),
        (", inputs: data", {"README": "a"}, ["any"]),
        (", inputs: data", {"data/new": ""}, ["g", *ALL]),
        (", inputs: []", {"gen.sh": "cat  data/g"}, ["g", *ALL]),
    ],
)
def test_a_change_selects_what_it_can_shape(checkout, command, change, expected):
    files = {"ci/a.yaml": suite("a"), "ci/b.yaml": suite("b", RETRY), "linked": suite("c")}
    checkout.write({**files, "gen.sh": "cat data/g", "data/g": suite("g")})
    (checkout.root / "ci/c.yaml").symlink_to("../linked")
    first = "" if command is None else f"{{run: sh gen.sh{command}}}, "
    own = "suites: {own: {run: x, only_if_changed: src}, any: {run: x}}"
    checkout.configure(f"include: [{first}ci/*.yaml]\n{own}").commit()
    for name, text in change.items():
        if text is None:
            (checkout.root / name).unlink()
        else:
            checkout.write({name: text})
    project = reloaded(checkout)

    criteria = Criteria(changed=changed_since(project.source, "main"), changed_ref="main")

    assert [cell.id for cell in select(project, criteria).cells] == expected


@pytest.mark.parametrize("defaults", ["", "defaults: {env: {H: \"${{ env.H || 'h' }}\"}}"])
def test_shards_share_a_plan_only_if_the_command_gave_them_the_same_cells(checkout, defaults):
    def fingerprint(suites):
        checkout.write({"printed": f"suites: {{{suites}}}"}).configure(f"{defaults}\n{PRINTS}")
        return Plan.of(select(reloaded(checkout), Criteria()), "id", 0, Origin()).fingerprint

    first = fingerprint("a: {run: x, env: {A: 1, B: 2}}, b: {run: x}")

    assert fingerprint("b: {run: x}, a: {env: {B: 2, A: 1}, run: x}") == first
    assert fingerprint("a: {run: y, env: {A: 1, B: 2}}, b: {run: x}") != first
    assert fingerprint("a: {run: x, env: {A: 1, B: 2}}") != first


def test_a_record_keeps_what_was_included_and_needs_no_command(checkout):
    command = 'echo >>../calls; echo "suites: {b: {run: echo $WORD}} # $SOME_TOKEN"'
    checkout.write({"a.yaml": "suites: {a: {run: 'true'}}"})
    checkout.configure(include=["a.yaml", {"run": command}], notify={"slack": "HOOK"}).commit()
    checkout.env["SOME_TOKEN"] = SECRET
    for shard, word in (("1", "one"), ("2", "two")):
        words = ("--shard", f"{shard}/2", "--output", f"../shards/{shard}")
        checkout.run(*words, env={"WORD": word}).exits(0)

    merged = checkout.matrixkit("report", "../shards").exits(2)
    checkout.configure(include={"run": "echo >>../calls; false"}, notify={"slack": "HOOK"})
    again = checkout.matrixkit("repro", "b", "--from", "../shards/2").exits(0)
    checkout.matrixkit("notify", "--dry-run", "../shards/2").exits(0)

    assert "printed a different config" in merged.err
    assert "two" in again.out
    assert (checkout.root.parent / "calls").read_text() == "\n\n"
    plan = json.loads((checkout.root.parent / "shards/2/matrixkit-plan.json").read_text())
    file, printed = plan["includes"]
    assert (file["path"], len(file["sha256"])) == ("a.yaml", 64)
    assert (printed["command"], printed["output"]) == (
        command,
        "suites: {b: {run: echo two}} # ***\n",
    )


def test_a_rerun_prunes_nothing_unless_it_knows_every_cell(checkout):
    path = checkout.root / "matrixkit.yaml"
    checkout.write({"a.yaml": UNIT})
    for include, cells in (("a.yaml", 1), ("gone.yaml", 0), ("[a.yaml, {run: touch ran}]", 0)):
        checkout.configure(f"max_parallel: 3\ninclude: {include}")
        context = load_context_without_generators(path)
        assert (context.max_parallel, len(context.cells)) == (3, cells)
        assert (context.keep is None) == (cells == 0)
    assert not (checkout.root / "ran").exists()
    checkout.configure("include: {rum: x}")
    with pytest.raises(UsageError, match="unknown key 'rum'"):
        load_context_without_generators(path)


def test_a_command_runs_once_for_each_invocation(checkout, tmp_path):
    sessions = "import nox\nfor name in 'ab':\n"
    sessions += "    nox.session(name=name, python=False, allow_parallel=True)(lambda session: 0)\n"
    checkout.write({"noxfile.py": NOXFILE + sessions})
    planned(checkout, include={"run": f"echo >>calls; echo '{UNIT}'"})
    load_project(checkout.root / "matrixkit.yaml")
    assert (checkout.root / "calls").read_text() == "\n"
    (temporary := tmp_path / "temporary").mkdir()

    checkout.nox("-j", "2", "-s", "a", "b", env={"TMPDIR": str(temporary)}).exits(0)

    assert (checkout.root / "calls").read_text() == "\n\n"
    assert list(temporary.iterdir()) == []
