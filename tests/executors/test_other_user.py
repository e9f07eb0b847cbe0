"""Run by a user who is not root."""

import os
import textwrap
from pathlib import Path

import pytest
from support.checkout import finished
from support.packages import project_files
from support.users import other_users


@pytest.fixture
def user():
    with other_users() as users:
        yield users.checkout()


@pytest.mark.parametrize("where", ["host", "container"])
def test_the_cell_works_and_the_user_can_delete_all_that_it_leaves(user, where, request):
    in_container = where == "container"
    place = {"image": request.getfixturevalue("python_image")} if in_container else {"host": True}
    script = """
        pip install --no-index ./extra
        python -c 'from extra import VALUE; import getpass; print("I am", getpass.getuser())'
        echo kept > "$HOME/.config-file"
        mkdir -p "$HF_HUB_CACHE/models--a--b/blobs" "$MATRIXKIT_ARTIFACTS/closed" closed
        echo weights > "$HF_HUB_CACHE/models--a--b/blobs/1"
        ln -s blobs/1 "$HF_HUB_CACHE/models--a--b/link"
        echo plot > "$MATRIXKIT_ARTIFACTS/closed/plot.txt"
        touch closed/file ~/.cache/tool/file
        mkdir out/sub; touch out/sub/file
        chmod 500 closed "$MATRIXKIT_ARTIFACTS/closed"
    """
    hung = 'mkdir "$HF_HUB_CACHE/half"; touch "$HF_HUB_CACHE/half/blob"; trap "" TERM; sleep 600'
    user.write({f"extra/{name}": text for name, text in project_files("extra").items()})
    user.write({"out/.keep": ""})
    if in_container:
        place["mounts"] = "out:/workspace/out"
    user.configure(
        defaults={**place, "caches": {f"tool-{os.getpid()}": "~/.cache/tool"}},
        suites={"works": {"run": textwrap.dedent(script)}, "hung": {"run": hung, "timeout": "2s"}},
    )
    try:
        user.nox("-s", "examples").exits(1)
    finally:
        if in_container:
            request.getfixturevalue("engine").api.remove_volume(
                f"matrixkit-cache-tool-{os.getpid()}"
            )

    cells = user.cells()
    assert (cells["works"]["status"], cells["hung"]["status"]) == ("passed", "timeout"), cells
    assert f"I am {'root' if in_container else user.env['USER']}" in cells["works"]["output"]
    assert (user.home / "hf/hub/models--a--b/link").read_text() == "weights\n"
    left = [Path(top, n) for top, *names in os.walk(user.home) for n in (*names[0], *names[1])]
    assert [path for path in left if path.lstat().st_uid != user.uid] == []
    finished(user.spawn(["rm", "-rf", user.root, user.home / "hf"], cwd=user.home)).exits(0)
