"""`build` as a mapping: how it is read, what it depends on, and what selects its cells."""

import json

import msgspec
import pytest
from support.linting import findings
from support.planning import as_repro, planned, refusal

from matrixkit.executors.docker import build_context, dockerfile
from matrixkit.executors.docker.built_base import build_inputs, build_parents
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Build, Settings
from matrixkit.plan.changes import Changes
from matrixkit.source.frozen import freeze
from matrixkit.source.listing import list_source

FILES = dict.fromkeys(("Dockerfile", "app/Dockerfile", "app/gpu", "docker/Dockerfile"), "FROM a:1")


def with_build(checkout, build, **more):
    checkout.write(FILES)
    return planned(checkout, suites={"s": {"build": build, "run": "true", **more}})


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ({"file": "./docker/Dockerfile"}, "docker/Dockerfile"),
        ({"dir": "app"}, "app/Dockerfile"),
        ({"dir": "app", "file": "gpu"}, "app/gpu"),
        ({"dir": "app", "file": "app/gpu"}, "app/gpu"),
        ({"dir": "app", "file": "docker/Dockerfile"}, "docker/Dockerfile"),
        ({"dir": "app", "file": "../Dockerfile"}, "Dockerfile"),
    ],
)
def test_file_is_from_the_root_or_from_dir(checkout, written, path):
    project = with_build(checkout, written)
    assert project.cells["s"].settings.image_build.dockerfile == path
    assert as_repro(project, "s", "timeout=1m").settings.image_build.dockerfile == path


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ({"dir": "app", "file": "Dockerfile"}, "write ../Dockerfile for the first, or app/Docke"),
        ({"dir": "app", "file": "cpu"}, "no file cpu or app/cpu"),
        ({"file": "../Dockerfile"}, "no file ../Dockerfile"),
        ({"file": "/Dockerfile"}, "not a path in the project"),
        ({"dir": "absent", "file": "app/gpu"}, "no folder absent"),
        ("app/gpu", "write build: {dir: ., file: app/gpu}"),
        ({"dockerfile": "app/gpu"}, "choose from file"),
        ({"target": "--push"}, "not a stage's name"),
        ({"args": ["A=1"]}, '{CUDA: "12.8"}'),
        ({"args": {"A=1": "x"}}, "not a name"),
        ({"args": {"A": "\0"}}, "NUL"),
        ({"args": {"A": "${{ env.HF_TOKEN }}"}}, "HF_TOKEN is a secret"),
        ({"args": {"A": "${{ env.MINE }}"}}, "MINE is a secret"),
    ],
)
def test_a_bad_build_is_refused(checkout, written, said):
    suite = {"build": written, "run": "true", "secrets": "MINE"}
    assert said in refusal(checkout.write(FILES), suites={"s": suite})


def test_an_arg_needs_a_value(checkout):
    text = "suites:\n  s:\n    run: x\n    build:\n      args:\n        A:\n"
    assert "${{ env.A }}" in refusal(checkout.write(FILES), text)


@pytest.mark.parametrize("written", ["app", {"dir": "app/", "file": "app/Dockerfile", "args": {}}])
def test_a_plain_folder_is_stored_as_ever(checkout, written):
    settings = with_build(checkout, written).cells["s"].settings
    assert msgspec.json.encode(settings) == b'{"build":"app","run":["true"]}'


def test_each_variant_has_its_own_base(checkout):
    build = {"target": "${{ matrix.t }}", "args": {"A": "${{ matrix.a }}", "B": ""}}
    matrix = {"t": ["x", "y"], "a": ["1.10", "1.1"]}
    cells = with_build(checkout, build, matrix=matrix).cells
    assert len({cell.settings.image_source for cell in cells.values()}) == 4
    settings = cells["s/x/1.10"].settings
    assert settings.image_build == Build(target="x", args={"A": "1.10", "B": ""})
    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


@pytest.mark.parametrize(
    ("assignment", "left"),
    [
        ("image=a", None),
        ("host=true", None),
        ("build=", None),
        ("build=app", Build(dir="app")),
        ("build={args: {B: 2}}", Build(args={"B": "2"})),
    ],
)
def test_a_later_place_replaces_the_whole(checkout, assignment, left):
    project = with_build(checkout, {"file": "app/gpu", "target": "x", "args": {"A": "1"}})
    from_config = project.planner.cell("s", project.last_layers([assignment], None))
    for cell in (from_config, as_repro(project, "s", assignment)):
        assert cell.settings.image_build == left
        assert bool(cell.settings.build_options) == bool(left and left.args)


def test_one_key_cannot_be_set_alone(checkout):
    with pytest.raises(UsageError, match="replaces the whole"):
        as_repro(with_build(checkout, "app"), "s", "build.args.A=1")


@pytest.mark.parametrize(
    ("path", "is_selected"),
    [
        ("docker/Dockerfile", True),
        ("docker/Dockerfile.dockerignore", True),
        ("app/gpu", True),
        ("app/deleted", True),
        ("app/notes.md", False),
        ("docker/other", False),
    ],
)
def test_a_change_that_the_build_can_see_selects_the_cell(checkout, path, is_selected):
    checkout.write({"docker/Dockerfile.dockerignore": "*.md", "app/notes.md": "", "src/a": ""})
    build = {"dir": "app", "file": "docker/Dockerfile"}
    project = with_build(checkout, build, only_if_changed="src/")
    assert bool(Changes(project, [path]).reason(project.cells["s"])) == is_selected


def test_check_and_show_know_the_keys(checkout):
    build = {"file": "app/gpu", "target": "test", "args": {"B": "b:latest", "C": "$(a b)"}}
    project = with_build(checkout, build, run="python a.py")
    checkout.write({"app/gpu": "ARG B\nFROM $B AS test\nFROM c"})
    found = repr(findings(project))
    assert "has no ARG C" in found
    assert "b:latest floats" in found
    assert "tag of c" not in found
    shown = json.loads(checkout.matrixkit("show", "s", "--json").exits(0).out)
    assert shown["settings"]["build"]["value"] == {"dir": ".", **build}
    flags = f"--target test --build-arg B=b:latest --build-arg 'C=$(a b)' {checkout.root})"
    assert f"docker build --quiet --file {checkout.root}/app/gpu {flags}" in shown["docker_run"]


STAGES = """
ARG FLAVOR=cpu
ARG VERSION
FROM python:3 AS cpu
FROM cuda:${VERSION:-12} AS gpu
FROM $FLAVOR AS test
RUN --mount=type=cache,target=/a --mount=from=uv:1,source=/uv,target=/uv <<EOF
FROM here:1
EOF
COPY --from=Later /a /a
FROM tools:1 AS later
FROM absent:1
"""


@pytest.mark.parametrize(
    ("build", "parents"),
    [
        ({"dir": "."}, ["absent:1"]),
        ({"target": "TEST"}, ["python:3", "uv:1", "tools:1"]),
        ({"target": "gpu", "args": {"VERSION": "13"}}, ["cuda:13"]),
        ({"target": "test", "args": {"FLAVOR": "gpu"}}, ["cuda:12", "uv:1", "tools:1"]),
        ({"target": "absent"}, []),
    ],
)
def test_parents_follow_args_and_target_and_can_be_pinned(checkout, build, parents):
    settings = with_build(checkout, build).cells["s"].settings
    checkout.write({"Dockerfile": STAGES})
    assert build_parents(settings, freeze(list_source(checkout.root))) == parents

    build = settings.image_build
    pinned = dockerfile.pinned(STAGES, dict.fromkeys(parents, "sha256:0"), build.args)
    assert dockerfile.needed_bases(pinned, build) == [f"{name}@sha256:0" for name in parents]


CONTEXT = ["a b", "poetry.lock", "req.txt", "src/m.py", "src/sub/n.py"]


@pytest.mark.parametrize(
    ("text", "used"),
    [
        ("RUN true", []),
        ("COPY --chown=1 ./req.txt /src/sub/ /to/", ["req.txt", "src/sub/n.py"]),
        ("copy *.txt poetry.loc[^x] \\\r\n  s?c/*.py /to/\r", CONTEXT[1:4]),
        ('ADD ["a b", "https://example.invalid/$A", "/to/"]', ["a b"]),
        ("COPY --parents src/**/n.py /", CONTEXT[3:]),
        ("COPY --from=other . /a\nCOPY <<EOF /a\nCOPY . /b\nEOF", []),
        ("RUN --mount=type=cache,target=/$A --mount=type=bind,src=req.txt,dst=/r x", ["req.txt"]),
        ("COPY . /a\nFROM a\nCOPY req.txt /", ["req.txt"]),
        ("COPY . /a\nFROM b-$TARGETARCH", CONTEXT),
        ("COPY . /a\nFROM a\nRUN --mount=from=0,target=/a true", CONTEXT),
        ("COPY / /a", CONTEXT),
        ("COPY $FILE /a", CONTEXT),
        ('COPY "req.txt" /a', CONTEXT),
        ("COPY src/../req.txt /a", CONTEXT),
        ("COPY re\\\nq.txt /a", CONTEXT),
        ("RUN --mount=target=/src true", CONTEXT),
        ('RUN --mount="type=bind,source=a b,target=/a" true', CONTEXT),
        ('RUN --mount=type=bind,source=req.txt,target="/a b" --mount=target=/b true', CONTEXT),
    ],
)
def test_only_files_that_are_surely_not_read_are_left_out(checkout, text, used):
    checkout.write({f"app/{name}": "" for name in (*CONTEXT, "src/x.log")})
    checkout.write({"df": f"FROM a\n{text}\n", "df.dockerignore": "**/*.log"})
    source = freeze(list_source(checkout.root))
    found = build_context.used(source, Build(dir="app", file="df"))
    assert sorted(file.path for file in found.files) == used


def test_what_changes_the_inputs(checkout):
    checkout.write({"Dockerfile": "FROM a AS t\nCOPY req.txt /", "req.txt": "", "other": ""})

    def inputs(**keys):
        return build_inputs(Settings(**Build(**keys).as_settings()), source())

    def source():
        return freeze(list_source(checkout.root))

    seen = [inputs(), inputs(target="t"), inputs(args={"A": "1"}), inputs(args={"A": "2"})]
    checkout.write({"other": "edited"})
    assert inputs() == seen[0]
    for edit in ({"req.txt": "x"}, {"Dockerfile": "FROM a\nCOPY link /"}):
        checkout.write(edit)
        seen.append(inputs())
    (checkout.root / "link").symlink_to("other")
    seen.append(inputs())
    checkout.write({"other": "again"})
    assert len({*seen, inputs()}) == len(seen) + 1
