"""Captures the public surface: options, config keys and JSON output.

python tests/support/surface.py                    renew the pins after an intended change
python tests/support/surface.py --release NAME     list what a release promises from now on
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support.checkout import Checkout, finished, wait_for

RECORDS = Path(__file__).parents[1] / "record"
PINS = RECORDS / "surface"
RELEASES = RECORDS / "released"
RECORD = RECORDS / "format-1/record"
STALE = "if the change is intended, run: python tests/support/surface.py"

CONFIG = """
accelerators:
  rpu: {ids: [0, 1], env: RPU_IDS}
defaults: {timeout: 10m}
runtimes:
  boxed: {image: "base:latest", shm_size: 1g}
suites:
  apps:
    discover: {root: apps, dirs: "*", script: test.sh}
    tags: [quick]
    owners: [team]
  train:
    runtime: boxed
    runner: big
    setup: {run: pip install -r requirements.txt, inputs: requirements.txt}
    run: python train.py
    args: ["--engine=${{ matrix.engine }}"]
    env: {SEED: 1}
    accelerator: rpu
    models: org/model@main
    metrics: {loss: {pattern: "loss (.+)", max: 3}}
    log_rules: {pattern: NaN, cause: diverged}
    quarantine: {reason: slow, until: 2999-01-31}
    matrix:
      engine:
        one:
        two: {devices: 2}
  away: {run: "true", skip: no hardware, manual: true}
  locked: {run: python train.py, secrets: ABSENT_TOKEN}
"""
FILES = {
    "apps/ignores/test.sh": "python ../../train.py || true\n",
    "apps/unparsed/test.sh": "if python ../../train.py; then (\n",
    "requirements.txt": "lib==1.0\n",
    "train.py": "import lib\n",
}

# Prints the parser that --help would print. Its text varies with the terminal and with Python.
_DESCRIBE_PARSER = """
import argparse, json, runpy

def describe(parser):
    commands, arguments = {}, {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                commands |= describe(command)
        elif action.dest != "help":
            name = " ".join(action.option_strings) or action.metavar or action.dest
            is_optional = action.nargs in ("*", "?") and not action.option_strings
            arguments[name] = {
                "values": 1 if action.nargs is None else action.nargs,
                "metavar": action.metavar,
                "choices": list(action.choices or ()),
                "default": action.default,
                "required": action.required and not is_optional,
                "help": action.help,
            }
    about = {"description": parser.description, "epilog": parser.epilog.splitlines()}
    return {parser.prog: {**about, "arguments": arguments}, **commands}

argparse.ArgumentParser.print_help = lambda parser: print(json.dumps(describe(parser)))
runpy.run_module("matrixkit", run_name="__main__")
"""


def new_project(checkout):
    """Write the sample project, and drop the variables that differ between machines."""
    kept = ("PATH", "HOME", "MATRIXKIT_LOCK_DIR", "HF_HOME", "PYTHONPATH")
    checkout.env = {name: value for name, value in checkout.env.items() if name in kept}
    return checkout.configure(CONFIG).write(FILES)


def _output(project, *words):
    done = project.matrixkit(*words)
    assert done.out, done.err
    text = done.out.replace(str(RECORD), "<record>").replace(str(project.root), "<project>")
    return {"exit_status": done.status, "output": json.loads(text)}


def _types_only(captured):
    """Drop the values of an output that varies with the machine or the time."""
    return {"exit_status": captured["exit_status"], "fields": fields_of(captured["output"])}


def fields_of(value, path=""):
    """Return a sorted `path: type` line for each part of a JSON value."""
    names = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
    lines = {f"{path or '.'}: {names.get(type(value), 'number')}"}
    if isinstance(value, dict):
        for key, part in value.items():
            lines.update(fields_of(part, f"{path}.{key}"))
    elif isinstance(value, list):
        for part in value:
            lines.update(fields_of(part, f"{path}[]"))
    return sorted(lines)


def _help(project):
    command = [sys.executable, "-c", _DESCRIBE_PARSER, "--help"]
    return json.loads(subprocess.check_output(command, cwd=project.root, env=project.env))


def _show(project):
    captured = _output(project, "show", "train/two", "--json")
    # It holds this user's id and folders.
    assert "docker run" in captured["output"]["docker_run"]
    captured["output"]["docker_run"] = "<command>"
    return captured


def _doctor(project):
    return _types_only(_output(project, "doctor", "locked", "--json"))


def _after_a_regression(project, *words):
    """Capture a command's output once a setting has broken a cell that passed."""
    suite = {"run": 'echo "loss $LOSS"', "metrics": {"loss": {"pattern": "loss (.+)", "max": 3}}}
    for loss, status in (("1", 0), ("4", 1)):
        project.configure(suites={"train": {**suite, "env": {"LOSS": loss}}}).commit()
        project.run().exits(status)
    return _types_only(_output(project, *words))


def _status(project):
    """Capture it while one cell holds a device and another waits. Real GPUs would add a model."""
    suite = {"run": "sleep 600", "accelerator": "rpu", "matrix": {"n": [1, 2]}}
    project.configure(accelerators={"rpu": {"ids": [0]}}, suites={"hold": suite})
    process = project.start("matrixkit", "run")

    def when_busy():
        captured = _output(project, "status", "--json")
        found = captured["output"]
        found["devices"] = [each for each in found["devices"] if each["pool"] == "rpu"]
        return found["waiting"] and found["running"] and captured

    captured = wait_for(when_busy, "a cell to wait")
    project.matrixkit("cancel").exits(0)
    finished(process).exits(130)
    return _types_only(captured)


# These run no cell.
PLANNING = {
    "help": _help,
    "schema": lambda project: _output(project, "schema")["output"],
    "list": lambda project: _output(project, "list", "--json"),
    "list-why": lambda project: _output(project, "list", "train", "--why", "--json"),
    "show": _show,
    "show-host": lambda project: _output(project, "show", "apps/ignores", "--json"),
    "check": lambda project: _output(project, "check", "--json"),
    "doctor": _doctor,
    "estimate": lambda project: _output(project, "estimate", "apps", "--json"),
    "ci-plan": lambda project: _output(project, "ci", "plan", "--shards=2", "--output=plan"),
    "report": lambda project: _output(project, "report", RECORD, "--format=json"),
    "why": lambda project: _output(project, "why", "train", "--from", RECORD, "--json"),
}
RUNNING = {
    "report-new-run": lambda project: _after_a_regression(project, "report", "--format=json"),
    "why-new-run": lambda project: _after_a_regression(project, "why", "train", "--json"),
    "runs": lambda project: _after_a_regression(project, "runs", "--json"),
    "status": _status,
    "blame": lambda project: _after_a_regression(project, "blame", "train", "--repeat=1", "--json"),
}
CAPTURES = PLANNING | RUNNING


def as_text(captured):
    return json.dumps(captured, indent=1, ensure_ascii=False) + "\n"


def promises(name, captured):
    """Return the facts of a capture that a later release must keep. Wording is not among them."""
    if name == "help":
        facts = _option_facts(captured)
    elif name == "schema":
        facts = _config_facts(captured, captured["definitions"], "")
    else:
        fields = captured.get("fields") or fields_of(captured["output"])
        # In `show`, every setting's origins have one shape.
        fields = [re.sub(r"^\.settings\.\w+\.from", ".settings.*.from", line) for line in fields]
        facts = [f"exits {captured['exit_status']}", *fields]
    return {f"{name} {fact}" for fact in facts}


def _option_facts(commands):
    for command, parser in commands.items():
        yield command
        for spellings, argument in parser["arguments"].items():
            default = json.dumps(argument["default"])
            for name in spellings.split():
                yield f"{command} {name}: values={argument['values']} default={default}"
                if not argument["required"]:
                    yield f"{command} {name}: optional"
                for choice in argument["choices"]:
                    yield f"{command} {name}: accepts {choice}"


def _config_facts(schema, definitions, path):
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name.startswith("setting."):
            # Listed once, and not for each layer that may hold it.
            path = name
        if name != "empty":
            yield from _config_facts(definitions[name], definitions, path)
    for choice in schema.get("enum", ()):
        yield f"{path}: accepts {choice}"
    for alternative in schema.get("anyOf", []) + schema.get("allOf", []):
        yield from _config_facts(alternative, definitions, path)
    for key, part in schema.get("properties", {}).items():
        if key != "<<" and part is not False:
            yield f"{path}.{key}"
            yield from _config_facts(part, definitions, f"{path}.{key}")
    yield from _config_facts(schema.get("items"), definitions, path)
    yield from _config_facts(schema.get("additionalProperties"), definitions, f"{path}.*")


def main():
    parser = argparse.ArgumentParser(description="Write the pins of the public surface.")
    parser.add_argument("--release", metavar="NAME", help="write that release's promises instead")
    parser.add_argument("--source", metavar="DIR", help="a checkout to capture, and not this one")
    given = parser.parse_args()
    if given.source:
        os.environ["PYTHONPATH"] = os.path.abspath(given.source)
    captures = {}
    for name, capture in CAPTURES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary).resolve()
            captures[name] = capture(new_project(Checkout(folder / "project", folder / "machine")))
    if given.release:
        facts = set().union(*(promises(name, each) for name, each in captures.items()))
        with (RELEASES / f"{given.release}.txt").open("x") as file:
            file.writelines(f"{fact}\n" for fact in sorted(facts))
        return
    for name, captured in captures.items():
        (PINS / f"{name}.json").write_text(as_text(captured))


if __name__ == "__main__":
    main()
