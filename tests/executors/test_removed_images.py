"""Runs share an engine, so one may remove images while another builds or looks at them."""

import secrets

import pytest
from docker.errors import APIError
from support import images
from support.checkout import wait_for
from support.gated_cells import BackgroundRun

from matrixkit.executors.docker.build import build_error
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.snapshots import SnapshotImages
from matrixkit.model.errors import BuildError, MachineError, UnavailableError


@pytest.fixture
def own_base(engine, image):
    """An image with no other test's snapshots on it, whose removal could fail a build."""
    name = secrets.token_hex(4)
    container = engine.api.create_container(image, "true")
    engine.api.commit(container, "matrixkit-test-base", name, conf={"Labels": {"base": name}})
    engine.api.remove_container(container)
    yield f"matrixkit-test-base:{name}"
    while left := engine.api.images(filters={"label": f"base={name}"}):
        parents = {each["ParentId"] for each in engine.api.images(all=True)}
        leaf = next(each["Id"] for each in left if each["Id"] not in parents)
        engine.api.remove_image(leaf, noprune=True)


@pytest.mark.parametrize(
    ("retries", "exit_status", "ending"), [(2, 0, ("passed", None)), (0, 3, ("error", "daemon"))]
)
def test_an_image_removed_during_a_build_is_not_the_code_s_fault(
    checkout, engine, own_base, retries, exit_status, ending
):
    images.only_on_docker("Podman's builds run in no container that can be listed")
    mark = secrets.token_hex(4)
    dockerfile = f"""
        FROM {own_base}
        LABEL stage={mark}
        FROM {own_base}
        RUN until test -e /go-{mark}; do sleep 0.1; done
        COPY --from=0 /etc/passwd /copied
    """
    checkout.write({"box/Dockerfile": dockerfile})
    suite = {"build": "box", "run": "test -s /copied", "infra_retries": retries}
    run = BackgroundRun(checkout.configure(suites={"s": suite}), env={"DOCKER_BUILDKIT": "0"})
    [builder] = wait_for(lambda: [c for c in engine.api.containers() if mark in c["Command"]])

    [first_stage] = engine.api.images(filters={"label": f"stage={mark}"})
    engine.api.remove_image(first_stage["Id"], noprune=True)
    engine.api.exec_start(engine.api.exec_create(builder, ["touch", f"/go-{mark}"]), detach=True)

    run.exits(exit_status)
    cell = checkout.cells()["s"]
    assert (cell["status"], cell["cause"]) == ending
    assert "as some image was removed" in (cell["reason"] or run.progress)


@pytest.mark.parametrize(
    ("instruction", "failure", "kind"),
    [
        # What Docker 20.10 says when images are removed beside a build.
        ("RUN make", 'unable to find image "sha256:ab12"', MachineError),
        ("FROM first", "No such image: sha256:ab12", MachineError),
        ("WORKDIR /a", "failed to get digest sha256:ab12: open ab12: no such file", MachineError),
        (
            "COPY a /a",
            "failed to export image: failed to set parent sha256:ab12: "
            "unknown parent image ID sha256:ab12",
            MachineError,
        ),
        # The failure quotes a command's own text.
        ("RUN a", "The command 'echo No such image: sha256:ab12' returned 1", BuildError),
        # An id that the Dockerfile itself names will not come back.
        ("FROM sha256:ab12", "No such image: sha256:ab12", UnavailableError),
        ("COPY --from=sha256:ab12 /a /a", "No such image: sha256:ab12", BuildError),
    ],
)
def test_whose_fault_a_missing_image_is(instruction, failure, kind):
    stage = 1 if instruction.startswith("FROM") else None
    error = build_error(failure, stage, f"FROM base AS first\n{instruction}\n", lambda _: False)

    assert type(error) is kind
    assert getattr(error, "transient", False) is (kind is MachineError)


def test_a_snapshot_that_is_half_removed_does_not_stop_the_listing(checkout, image, monkeypatch):
    checkout.configure(suites={"s": {"image": image, "setup": "true", "run": "true"}})
    checkout.run().exits(0)
    engine = Engine()
    snapshots = SnapshotImages(engine, checkout.root)
    before = {each.id for each in snapshots.entries()}

    def half_removed(_):
        raise APIError("500", explanation="layer does not exist")

    monkeypatch.setattr(engine.api, "inspect_image", half_removed)

    assert {each.id for each in snapshots.entries()} == before
    assert {engine.image(each) for each in before} == {None}


def test_a_registry_s_words_are_not_taken_for_our_time_limit():
    error = build_error("not finished: manifest unknown", 0, "FROM base\n", lambda _: False)

    assert type(error) is UnavailableError
