"""`shell: pwsh`, on the real PowerShell."""

import json

import pytest
from support import needs

from matrixkit.model.shell import takes_arguments

ARGS = ["a b", "", "*", "~", "-x:y", "--k=1,2", 'say "hi"', "it's \u2019", "$HOME;", "a\\", "010"]
SHOW = "import json, sys\nprint(json.dumps(sys.argv[1:]))\n"
# Each script, and the status that it must end with.
SCRIPTS = {
    "args": ("python show.py  # a comment", 0),
    "native": ("sh -c 'exit 7'\necho too far", 7),
    "list": (["echo a && sh -c 'exit 3' && echo too far", "echo too far"], 3),
    "pipe": ("$a = sh -c 'exit 4' | cat\necho too far", 4),
    "cmdlet": ("Get-Item absent\necho too far", 1),
    "syntax": ("echo too far\nif (", 1),
    "script": ("if ($true) { ./fails.ps1 }\necho too far", 1),
    "exit": ("exit 5", 5),
    "handled": ("using namespace IO\ntry { false } catch { }\nsh -c 'echo é >&2'", 0),
}


def test_any_failure_ends_the_script_and_arguments_arrive_whole(checkout):
    needs.program("pwsh")
    suites = {name: {"run": run} for name, (run, _) in SCRIPTS.items()}
    suites["args"]["args"] = ARGS
    checkout.write({"show.py": SHOW, "fails.ps1": "exit 2\n"})
    checkout.configure(defaults={"host": True, "shell": "pwsh"}, suites=suites)
    done = checkout.run("-j2").exits(1)

    cells = checkout.cells()
    wanted = {name: status for name, (_, status) in SCRIPTS.items()}
    assert {name: cell["exit_code"] for name, cell in cells.items()} == wanted, done.text
    assert not [name for name, cell in cells.items() if "too\nfar" in cell["output"]]
    assert json.loads(cells["args"]["output"]) == ARGS
    assert cells["handled"]["output"] == "é\n"
    assert "line 1" in cells["native"]["reason"]


@pytest.mark.parametrize(
    ("run", "takes"),
    [
        *((run, True) for run in (["a 'x;y' 2>&1"], ["& 'my tool' `\n -v"], ["a", "b @args"])),
        *((run, False) for run in (["a; b"], ["a | b"], ["a", "b"], ["$a = 1"], ["a '$args'; b"])),
    ],
)
def test_arguments_are_appended_only_to_one_simple_command(run, takes):
    assert takes_arguments(run, "pwsh") == takes
