import codecs

import pytest
from support.planning import planned, refusal

from matrixkit.config.file import find_config
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import load_project

CLEAN = """\
defaults:
  timeout: 10m
  memory: 16g
  manual: true
suites:
  café:
    env: {GREETING: héllo}
    run: |
      echo one
      echo two
"""


def loaded(checkout, data, name="matrixkit.yaml"):
    (checkout.root / name).write_bytes(data)
    return load_project(find_config(checkout.root)).cells


def test_scalars_keep_their_text(checkout):
    words = ["3.10", "010", "no", "True", "null", "~", "1e3", "0x1F", "1:30", "2030-01-31", "1_000"]
    listed = ", ".join(words)
    cells = planned(
        checkout,
        f"""
        suites:
          s:
            run: echo
            args: [{listed}]
            env: {{V: "${{{{ matrix.v }}}}", N: null}}
            matrix: {{v: [{listed}]}}
        """,
    ).cells
    assert list(cells) == [f"s/{word}" for word in words]
    for word in words:
        settings = cells[f"s/{word}"].settings
        assert (settings.args, settings.env) == (tuple(words), {"V": word, "N": "null"})


@pytest.mark.parametrize(
    ("setting", "written", "value"),
    [
        ("timeout", "90s", 90),
        ("timeout", "1h30m", 5400),
        ("timeout", "10 min", 600),
        ("timeout", "1.5 Hours", 5400),
        ("timeout", "off", None),
        ("memory", "16GiB", 16 << 30),
        ("memory", "512 mb", 512 << 20),
        ("manual", "Yes", True),
        ("pipefail", "OFF", False),
        ("retries", "010", 10),
        ("tags", "slow", ("slow",)),
        ("args", "--one argument", ("--one argument",)),
        ("args", '[""]', ("",)),
        ("workdir", "./a/b/", "a/b"),
        ("only_if_changed", '"src/\\n# docs\\n\\n!*.md\\n"', ("src/", "!*.md")),
        ("docker", "{init: true, pids_limit: 9, user: 1000:10, hostname: '7'}",
         {"init": True, "pids_limit": 9, "user": "1000:10", "hostname": "7"}),
    ],
)  # fmt: skip
def test_typed_settings(checkout, setting, written, value):
    cells = planned(checkout, f"suites:\n  s:\n    run: echo\n    {setting}: {written}").cells
    assert getattr(cells["s"].settings, setting) == value


@pytest.mark.parametrize("written", ["2030-02-01", "2030/2/1", "1 Feb 2030", "February 1, 2030"])
def test_dates(checkout, written):
    suite = {"run": "echo", "quarantine": {"reason": "hangs", "until": written}}
    settings = planned(checkout, suites={"s": suite}).cells["s"].settings
    assert settings.quarantine.until == "2030-02-01"


def test_anchors_and_merges(checkout):
    cells = planned(
        checkout,
        """
        x-a: &a {run: first, retries: 1, timeout: 1m}
        x-b: &b {run: second, tags: b, x-note: anything}
        suites:
          s:
            retries: 2
            <<: [*a, *b]
          x-ray: *b
        """,
    ).cells
    settings = cells["s"].settings
    assert (settings.run, settings.retries, settings.timeout) == (("first",), 2, 60)
    assert (settings.tags, cells["x-ray"].settings.run) == (("b",), ("second",))


def test_a_config_that_a_program_wrote(checkout):
    data = (
        b'{"defaults": {"env": {"A": "1"}},\n'
        b'\t"suites": {"s": {"run": "echo", "env": null, "matrix": {"e": {"plain": null}}}}}'
    )
    assert loaded(checkout, data)["s/plain"].settings.env == {}


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        f"---\n{CLEAN}---\n".encode(),
        CLEAN.replace(": 10m", ":\t10 min ")
        .replace("16g", "16GiB")
        .replace("true", "Yes")
        .encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "crcrlf", "cr", "markers", "spelling"],
)
def test_files_as_people_save_them(checkout, new_checkout, data):
    clean = loaded(new_checkout("clean"), CLEAN.encode())
    assert clean["café"].settings.run == ("echo one\necho two",)
    assert loaded(checkout, data, "matrixkit.yml") == clean


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (CLEAN.encode("cp1252"), ":6: byte 0xe9 is not valid UTF-8"),
        (CLEAN.encode("utf-16-le", "strict").replace(b"\xe9", b"e"), "save the file as UTF-8"),
        (CLEAN.encode("utf-32"), ":1: .* UTF-32 is not read"),
        (codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be"), ":1: .* UTF-32 is not read"),
        (CLEAN.replace("  memory", "\tmemory").encode(), ":3: .* indent with spaces"),
        (CLEAN.replace("  timeout", "\ttimeout").encode(), ":2: .* indent with spaces"),
        (CLEAN.replace("  manual", "\xa0\xa0manual").encode(), r":4: .*U\+00A0"),
        (f"{CLEAN}---\nsuites: {{}}".encode(), ":12: a second YAML document"),
        (CLEAN.replace("timeout: ", "timeout:\xa0").encode(), r"U\+00A0 on line 2"),
        ("defaults:\n  timeout:\xa01m".encode(), r":2: .*U\+00A0"),
        (f"```yaml\n{CLEAN}```".encode(), ":1: .* remove the Markdown fence"),
        (b"", ":1: there are no suites"),
    ],
)
def test_files_that_cannot_be_read_name_the_cause(checkout, data, words):
    with pytest.raises(UsageError) as caught:
        loaded(checkout, data)
    caught.value.args = (f"{caught.value.problem} {caught.value.fix}",)
    caught.match(words)


def test_the_config_is_found_from_a_subfolder_and_two_are_refused(checkout):
    checkout.write({"matrixkit.yml": CLEAN, "deep/er/file": ""})
    assert find_config(checkout.root / "deep/er") == checkout.root / "matrixkit.yml"
    checkout.write({"matrixkit.yaml": CLEAN})
    with pytest.raises(UsageError, match=r"holds both matrixkit\.yaml and matrixkit\.yml"):
        find_config(checkout.root / "deep/er")


@pytest.mark.parametrize(
    ("line", "problem", "fix"),
    [
        ("timout: 1m", "unknown key 'timout'", "did you mean 'timeout'?"),
        ("exclude: a", "unknown key 'exclude'", "under matrix or discover"),
        ("run: again", "'run' is repeated (first at matrixkit.yaml:3)", "remove one"),
        ("timeout: 10", "'10' has no unit", "10s, 10m or 10h"),
        ("timeout: 1,5h", "not a duration", "1h30m"),
        ("quarantine: {reason: x, until: 01/02/2030}", "not a date", "year-month-day"),
        ("memory: 16", "not a size", "16g"),
        ("skip: false", "would skip the cell", "remove the line"),
        ("manual: maybe", "neither true nor false", "true or false"),
        ("devices: 2", "devices but no accelerator", "accelerator: none"),
        ("setup: {run: make, devices: 1}", "devices but no accelerator", "accelerator: gpu"),
        ("accelerator: gpus", "unknown accelerator 'gpus'", "'gpu'"),
        ("runtime: cuda", "there is no runtime 'cuda'", "define it"),
        ("workdir: ../up", "outside the project", "from the project root"),
        ("build: containers", "no containers/Dockerfile", "holds a Dockerfile"),
        ("setup: {run: make, inputs: nope.txt}", "matches no source file", "project root"),
        ("expect: '(a'", "not a regular expression", "backslash"),
        ('expect: "loss \\d+"', "not valid YAML", "single quotes"),
        ("preflight: ! grep error log", 'leading "!"', "quotes"),
        ("preflight: echo a: b", "not valid YAML", "quotes"),
        ("tags: *slow", "no such anchor", "quotes"),
        ("tags: slow, gpu", "would be one tag", "[slow, gpu]"),
        ("env: {JAX_PLATFORMS: tpu,cpu}", "cuts off 'cpu'", "quotes"),
        ("env: [A=1]", "expected a mapping", "{NAME: value}"),
        ("args: [${{ matrix.a }}]", "not valid YAML", "put quotes around a value that holds ${{"),
        ("args: ${{ matrix.a }}", "has no axis 'a'", "cells that have the axis"),
        ("args: ${{ secrets.A }}", "cannot replace", "under secrets"),
        ("preflight: echo ${{ matrix.my-axis }}", "never pasted", '"$MATRIX_MY_AXIS"'),
        ("setup: echo ${{ matrix.a || 'b' }}", "never pasted", '"$MATRIX_A"'),
        ("matrix: {a: [x], include: [{a: y}]}", "no include", "union"),
        ("matrix: {a: [x, x]}", "two cells have the id s/x", "rename or exclude"),
        ("matrix: {a: []}", "has no values", "at least one"),
        ("matrix: {a: [one], exclude: {a: ome}}", "matches no cell", "'one'"),
        ("matrix: {a: [x], exclude: {b: x}}", "which is no axis", "choose from a"),
        ("matrix: {a: [x], exclude: {a: x}}", "drops every cell", "skip"),
        ("matrix: {a-b: [x], A_B: [y]}", "would both set MATRIX_A_B", "rename"),
        ("discover: {files: '*.sh'}", "finds nothing", "check the pattern"),
        ("discover: {files: '{1..5000}.sh'}", "too many alternatives", "*"),
        ("discover: {root: a}", "either dirs or files", "write it like"),
        ("docker: {entrypoint: sh}", "sets docker.entrypoint itself", "use run"),
    ],
)
def test_errors_give_file_line_and_fix(checkout, line, problem, fix):
    found, _, advice = refusal(checkout, f"suites:\n  s:\n    run: echo\n    {line}").rpartition(
        " | "
    )
    assert found.startswith("matrixkit.yaml:4: ")
    assert problem in found
    assert fix in advice


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("SUITES: {}", "did you mean 'suites'?"),
        ("suits: {}", "did you mean 'suites'?"),
        ("timeout: 1m", "move it under defaults"),
        ("overrides: {'unti/*': {retries: 1}}", "matches no cell | the nearest id is unit"),
        ("max_parallel: 0", "from 1 up"),
        ("keep: {run: 1}", "did you mean 'runs'?"),
        ("accelerators: {rpu: {ids: [0, 0]}}", "list each device once"),
        ("runtimes: {a: {image: x, host: true}}", "both say where the cell runs"),
        ("defaults: {matrix: {a: [b]}}", "directly under a suite"),
    ],
)
def test_errors_at_the_top_level(checkout, line, words):
    message = refusal(checkout, f"suites: {{unit: {{run: echo}}}}\n{line}")
    assert message.startswith("matrixkit.yaml:2: ")
    assert words in message


def chain(link, count):
    return "x-0: &a0 {k: v}\n" + "".join(
        f"x-{n + 1}: &a{n + 1} {link.replace('@', f'*a{n}')}\n" for n in range(count)
    )


TEN = list(range(10))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# " + "x" * (1 << 20), "limit of 1 MiB"),
        ("x-a: " + "[" * 400_000, "limit of 50 deep"),
        (chain("[@]", 2000), "limit of 50 deep"),
        (chain("[@, @, @, @, @, @, @, @, @]", 12), "limit of 1,000,000 values"),
        (chain("{<<: [@, @, @, @, @, @, @, @, @]}", 12), "limit of 1,000,000 values"),
        (f"x-a: &a {'x' * 200_000}\nx-b: [{'*a, ' * 1000}]", "limit of 1,000,000 values"),
        ("x-a: &a [*a]", "no such anchor ends above it"),
        (
            f"x-a: &a {TEN}\nx-m: &m {{a: *a, b: *a, c: *a, d: *a, e: *a}}\n"
            f"suites: {{s: {{run: x, matrix: [{', '.join(['*m'] * 1000)}]}}}}",
            "limit of 100,000 cells",
        ),
    ],
    ids=["size", "nesting", "alias-nesting", "aliases", "merges", "long-text", "loop", "cells"],
)
def test_limits(checkout, text, words):
    assert words in refusal(checkout, text)


def test_a_bad_config_is_one_message_and_status_2_in_both_front_ends(checkout):
    checkout.configure("suites:\n  s: {run: echo, timout: 1m}")
    message = (
        "matrixkit: error: matrixkit.yaml:2: unknown key 'timout'\n  fix: did you mean 'timeout'?\n"
    )
    assert checkout.run().exits(2).text == message
    assert checkout.nox("-s", "examples").exits(2).text == message
