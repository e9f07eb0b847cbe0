"""`check` finds the project's files where the `workspace` setting puts them."""

import pytest
from support.linting import findings
from support.planning import planned

FILES = {
    "a.py": "import torch",
    "ci/lax.sh": "python a.py\necho done\n",
    "ci/outer.sh": 'bash "$(dirname "${BASH_SOURCE[0]}")/lax.sh"\n',
}
LAX = ("ignored-status", "ci/lax.sh")


def found_with(checkout, **suite):
    project = planned(checkout.write(FILES), suites={"s": suite})
    return [(each.rule.value, each.place.file) for each in findings(project)]


@pytest.mark.parametrize(
    ("workspace", "run", "expected"),
    [
        ("/workspace/app", "bash /workspace/app/ci/lax.sh", [LAX]),
        ("/workspace/app", "bash /workspace/app/absent.sh", [("absent-script", "matrixkit.yaml")]),
        ("/workspace/app", "bash /workspace/of_the_image.sh", []),
        ("/opt/app", "cd /opt/app; bash ci/outer.sh", [LAX]),
        ("/opt/app", "bash ../app/ci/lax.sh", [LAX]),
        ("/opt/app", 'bash "$MATRIXKIT_WORKSPACE/ci/lax.sh"', [LAX]),
        ("/opt/app", 'bash "$(git rev-parse --show-toplevel)/ci/lax.sh"', [LAX]),
        ("/opt/app", "for each in /opt/app/ci/l*.sh; do bash $each; done", [LAX]),
        ("/opt/app", "bash /opt/app-2/ci/lax.sh", []),
        ("/opt/app", "bash /workspace/ci/lax.sh", []),
    ],
)
def test_paths_are_followed_in_the_workspace_only(checkout, workspace, run, expected):
    assert found_with(checkout, image="python:3.12.1", workspace=workspace, run=run) == expected


def test_the_setting_does_not_move_a_host_cell(checkout):
    assert found_with(checkout, workspace="/opt/app", run="bash /opt/app/of_the_host.sh") == []
