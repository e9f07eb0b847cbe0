"""Dockerfiles written for BuildKit: each is built rightly or refused, and keeps its runtime."""

import base64
import json
import os
import re

import pytest
from support import images
from support.registry import running_registry

from matrixkit.executors.docker import dockerfile
from matrixkit.model.errors import MachineError

ABSENT = "127.0.0.1:9/absent:1"
NO_BUILDX = dockerfile.Obstacle("there is no buildx", "install docker buildx")


@pytest.fixture
def build(checkout, engine, image):
    """Runs a cell for each Dockerfile, with the host as its second runtime."""
    built = set()

    def run(texts, script="true", env=None):
        runtimes = {name: {"build": name} for name in texts}
        suites = {name: {"runtime": [name, "bare"], "run": script} for name in texts}
        for name, text in texts.items():
            checkout.write({f"{name}/Dockerfile": text.replace("BASE", image)})
        checkout.configure(runtimes={**runtimes, "bare": {"host": True}}, suites=suites)
        done = checkout.run(env=env)
        cells = checkout.cells()
        built.update(cell["image"] for cell in cells.values() if cell["image"])
        return cells, done.text

    yield run
    images.remove_snapshots_under(checkout.root.parent)
    images.remove_builds(built)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("RUN <<EOF\nexit 1\nEOF", "line 2 of the Dockerfile uses a heredoc in RUN"),
        ("run python3 - <<-'END' >log\n\tEND", "a heredoc in RUN"),
        ("RUN true && \\\n  # why\n  cat << EOF > a\nEOF", "a heredoc in RUN"),
        ('RUN [ -e a ] || cat 3<<"EOF" && [ -e b ]\nEOF', "a heredoc in RUN"),
        ("RUN echo it\\'s <<EOF\nEOF", "a heredoc in RUN"),
        ("COPY --chown=1 <<EOF /a\nEOF", "a heredoc in COPY"),
        ("ADD <<a <<b /to/\na\nb", "a heredoc in ADD"),
        ("ONBUILD RUN <<EOF\nEOF", "a heredoc in RUN"),
        ("ADD --checksum=sha256:0 https://example.invalid/a /a", "ADD --checksum"),
        ("ADD https://example.invalid/a.git#main /a", "a git repository in ADD"),
        ("ADD git@example.invalid:a/b /a", "a git repository in ADD"),
        ("COPY --parents a/b /", "COPY --parents"),
        ("COPY --exclude=*.md . /", "COPY --exclude"),
        ("COPY --chmod=755 a /", "COPY --chmod"),
        ("RUN \\\n --mount=type=cache,target=/a true", "RUN --mount"),
    ],
)
def test_what_needs_buildkit_is_refused(text, named):
    with pytest.raises(MachineError) as raised:
        dockerfile.check_buildable(f"FROM base\n{text}\n", None, NO_BUILDX)
    assert named in raised.value.problem
    assert "docker buildx" in raised.value.fix


def test_directives_are_read():
    with pytest.raises(MachineError, match="the syntax other/frontend:1"):
        dockerfile.check_buildable(
            "\ufeff# escape=\\\n#syntax = other/frontend:1\nFROM a\n", None, NO_BUILDX
        )
    with pytest.raises(MachineError, match="line 3 of the Dockerfile uses a heredoc"):
        dockerfile.check_buildable("# escape=`\nFROM a\nRUN cat `\n <<EOF\nEOF\n", None, NO_BUILDX)
    assert dockerfile.bases("# escape=`\nFROM `\n a:1\nWORKDIR c:\\\nFROM b:2\n") == ["a:1", "b:2"]


def test_what_only_looks_like_it_is_not_refused():
    text = """# syntax=docker/dockerfile:1.7
        FROM base
        # RUN <<EOF
        RUN echo "a <<EOF" 'b <<EOF' $((1 << 2)) && cat <<<word && tool --mount=x
        RUN ["echo", "a", "<<EOF"]
        ENV A=<<EOF
        COPY --link --from=0 --chown=1:1 a b
        ADD https://example.invalid/a.git/archive.tar /a
    """
    dockerfile.check_buildable(text, None, NO_BUILDX)
    assert dockerfile.bases(text) == ["base"]


def test_a_heredoc_s_body_and_a_platform_s_image_are_not_pinned():
    text = "FROM a:1\nRUN python <<EOF\nfrom x import y\nEOF\nFROM b:1-$TARGETARCH\nFROM c:1\n"
    assert dockerfile.bases(text) == ["a:1", "c:1"]


@pytest.mark.parametrize("name", ["Dockerfile", "linked"])
def test_a_heredoc_is_never_dropped(checkout, image, name):
    checkout.write({f"box/{name}": f"FROM {image}\nRUN <<EOF\nexit 1\nEOF\n"})
    if name == "linked":
        (checkout.root / "box/Dockerfile").symlink_to(name)
    checkout.configure(suites={"s": {"build": "box", "run": "true"}})
    checkout.run(env={"DOCKER_BUILDKIT": "0"})

    cell = checkout.cells()["s"]
    if images.is_podman() and cell["status"] == "failed":
        assert "exit status 1" in cell["reason"]
    else:
        assert (cell["status"], cell["cause"]) == ("error", "buildkit")
        assert "uses a heredoc" in cell["reason"]


def test_the_platform_arguments_have_their_values(build, engine):
    text = """
        # syntax=docker/dockerfile:1
        ARG TARGETOS
        FROM --platform=$BUILDPLATFORM BASE AS for-linux
        FROM for-${TARGETOS}
        ARG TARGETARCH
        ARG BUILDOS=mine
        RUN echo "$TARGETARCH $BUILDOS [$TARGETPLATFORM]" > /seen
    """
    if images.is_podman():
        # Version 4.3 leaves out a stage that only a variable names.
        text = text.replace("${TARGETOS}", "linux")
    cells, said = build({"box": text}, "cat /seen")
    assert (cells["box"]["status"], cells["box"]["runtime"]) == ("passed", "box"), said
    architecture, system, undeclared = cells["box"]["output"].split()
    assert (architecture, undeclared) == (engine.version()["Arch"], "[]")
    # Podman 5 lets its own value beat the default.
    assert system == "mine" or images.is_podman()


def test_only_a_needed_base_that_cannot_be_had_changes_the_runtime(build):
    faults = {
        "platform": "FROM --platform=no/such/kind/here BASE",
        "blank": "FROM $UNSET",
        "name": "FROM absent:$UNSET",
        "trigger": "FROM BASE AS one\nONBUILD RUN exit 1\nFROM one\nRUN true",
        "later": "FROM BASE\nRUN echo 'Step 2/2 : FROM absent'; exit 1",
    }
    unused = f"FROM {ABSENT} AS other\nFROM BASE\nRUN exit 1"
    needed = f"FROM BASE AS one\nFROM {ABSENT}\nCOPY --from=one /etc/passwd /a"
    cells, text = build({**faults, "unused": unused, "needed": needed})

    endings = {name: (cell["status"], cell["runtime"]) for name, cell in cells.items()}
    assert endings.pop("needed") == ("passed", "bare"), text
    assert endings == {name: ("failed", name) for name in (*faults, "unused")}, text


def test_an_image_s_malformed_name_does_not_change_the_runtime(checkout, engine):
    runtimes = {"box": {"image": "Python:3"}, "bare": {"host": True}}
    checkout.configure(runtimes=runtimes, suites={"s": {"runtime": ["box", "bare"], "run": "true"}})
    checkout.run().exits(3)
    assert checkout.cells()["s"]["runtime"] == "box"


def test_ignore_files(build, checkout):
    files = ("a.log", "B.LOG", "keep.log", "sub/c.log", "sub/deep/d.tmp", "data/e", "data/f", "x1")
    rules = "\ufeff/*.log\n!keep.log\n**/*.tmp\n# sub\n ./data/ \n!data/f\nx[0-9]\n*ocker*\n"
    for folder in ("plain", "own"):
        checkout.write({f"{folder}/{name}": "" for name in files})
    checkout.write({"plain/.dockerignore": rules, "own/Dockerfile.dockerignore": rules})
    text = "FROM BASE\nCOPY . /context"
    listing = "cd /context; find . -type f ! -name '*ocker*' | sort"
    cells, said = build({"plain": text, "own": text}, listing)
    kept = "./B.LOG\n./data/f\n./keep.log\n./sub/c.log\n"
    assert {cell["output"] for cell in cells.values()} == {kept}, said


def test_only_the_needed_credential_programs_run(build, checkout, tmp_path):
    programs, asked = tmp_path / "bin", tmp_path / "asked"
    programs.mkdir()
    (programs / "docker-credential-broken").write_text(
        f"#!/bin/sh\ncat >> {asked}; echo >> {asked}; echo the login expired; exit 1\n"
    )
    (programs / "docker-credential-broken").chmod(0o755)
    with running_registry(tmp_path / "registry") as registry:
        reference = registry.publish("open:1", {"edition": "one"})
        helpers = dict.fromkeys([registry.address, "other.invalid"], "broken")
        (tmp_path / "config.json").write_text(json.dumps({"credHelpers": helpers}))
        env = {"DOCKER_CONFIG": str(tmp_path), "PATH": f"{programs}:{os.environ['PATH']}"}
        cells, text = build({"box": f"FROM {reference}"}, "cat /edition", env)
        images.remove_snapshots_under(tmp_path)

    assert (cells["box"]["runtime"], cells["box"]["output"]) == ("box", "one"), text
    assert re.search(r"docker-credential-broken failed.*the login expired", text, re.DOTALL)
    assert asked.read_text().split() == [registry.address]


def test_a_login_reaches_the_registry_of_a_build_and_of_a_pull(
    build, checkout, engine, tmp_path, monkeypatch
):
    program, accounts = tmp_path / "docker-credential-good", tmp_path / "htpasswd"
    # The password is "secret".
    accounts.write_text("me:$2y$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n")
    monkeypatch.setenv("REGISTRY_AUTH_HTPASSWD_REALM", "test")
    monkeypatch.setenv("REGISTRY_AUTH_HTPASSWD_PATH", str(accounts))
    with running_registry(tmp_path / "registry") as registry:
        auth = base64.b64encode(b"me:secret").decode()
        (tmp_path / "config.json").write_text(
            json.dumps({"auths": {registry.address: {"auth": auth}}})
        )
        engine.api.reload_config(str(tmp_path / "config.json"))
        references = [registry.publish(f"{name}:1", {"edition": name}) for name in ("a", "b")]
        engine.api.reload_config()
        answer = {"Username": "me", "Secret": "secret"}
        program.write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'\n")
        program.chmod(0o755)
        helpers = {registry.address: "good", "other.invalid": "absent"}
        (tmp_path / "config.json").write_text(json.dumps({"credHelpers": helpers}))
        env = {"DOCKER_CONFIG": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        cells, text = build({"box": f"FROM {references[0]}"}, "cat /edition", env)
        assert (cells["box"]["runtime"], cells["box"]["output"]) == ("box", "a"), text

        checkout.configure(suites={"s": {"image": references[1], "run": "true"}})
        checkout.run().exits(3)
        checkout.run(env=env).exits(0)
        images.remove_snapshots_under(tmp_path)
