"""A changed arg of `build` is a change that can be named, and undone."""

import secrets
from contextlib import suppress

from docker.errors import APIError
from support import images
from support.explaining import blame, culprit_of


def test_why_blame_and_repro_know_a_changed_arg(checkout, engine, image):
    mark = secrets.token_hex(4)
    checkout.write({"ci/df": f"FROM {image}\nLABEL test={mark}\nARG A\nARG B\nENV SEEN=$B\n"})

    def commit_and_run(value):
        build = {"file": "ci/df", "args": {"A": value, "B": value}}
        checkout.configure(suites={"s": {"build": build, "run": "test $SEEN = good"}}).commit()
        return checkout.run()

    try:
        commit_and_run("good").exits(0)
        commit_and_run("bad").exits(1)
        assert "build.args.B" in checkout.matrixkit("why", "s").out
        found = blame(checkout, "s", "--repeat", "1")
        assert culprit_of(found) == ("setting", "build.args.B", "good", "bad")
        checkout.matrixkit("repro", "s", "--set", "build={file: ci/df, args: {B: good}}").exits(0)
    finally:
        images.remove_snapshots_under(checkout.root.parent)
        for built in engine.api.images(filters={"label": f"test={mark}"}):
            with suppress(APIError):
                engine.api.remove_image(built["Id"], force=True)
