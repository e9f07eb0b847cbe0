"""What a generated workflow installs: never a package by its name alone."""

import shlex

import pytest
import yaml
from support.origins import COMMIT, GIT_ORIGIN, installed_from

from matrixkit.ci.files import warnings, workflow_files
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import load_project

SUITES = "suites: {a: {run: 'true', host: true}}\n"
SELF_HOSTED = {"runner": "self-hosted", "report_runner": "self-hosted"}


def git(url, **more):
    return {**GIT_ORIGIN, "url": url, **more}


@pytest.fixture
def project(checkout, tmp_path, monkeypatch):
    def make(origin, suites=SUITES, **workflow):
        monkeypatch.syspath_prepend(installed_from(checkout, tmp_path, origin))
        checkout.configure(suites, ci={"weekly": workflow})
        return load_project(checkout.root / "matrixkit.yaml")

    return make


def installed(project):
    """The one requirement that every job installs."""
    [file] = workflow_files(project)
    jobs = yaml.safe_load(file.wanted)["jobs"].values()
    [line] = {job["steps"][1]["run"].splitlines()[-1] for job in jobs}
    pip, install, requirement = shlex.split(line)
    assert (pip, install) == ("pip", "install")
    return requirement


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        (GIT_ORIGIN, f"git+https://git.example.org/acme/matrixkit.git@{COMMIT}"),
        (git("https://me:s3cr@t@a.org:8443/m"), f"git+https://a.org:8443/m@{COMMIT}"),
        (git("https://s3cret@a.org/m"), f"git+https://a.org/m@{COMMIT}"),
        (git("https://${TOKEN}@a.org/m"), f"git+https://a.org/m@{COMMIT}"),
        (git("ssh://git:s3cret@a.org/m"), f"git+ssh://git@a.org/m@{COMMIT}"),
        (git("https://a.org/m';$(id)'"), f"git+https://a.org/m';$(id)'@{COMMIT}"),
        (
            git("https://a.org/mono", subdirectory="tools/mk"),
            f"git+https://a.org/mono@{COMMIT}#subdirectory=tools/mk",
        ),
        (
            {"url": "https://u:s3cret@a.org/m.whl", "archive_info": {"hashes": {"sha256": "ab"}}},
            "https://a.org/m.whl#sha256=ab",
        ),
        (
            {"url": "https://a.org/m.zip", "archive_info": {"hash": "md5=c"}, "subdirectory": "m"},
            "https://a.org/m.zip#md5=c&subdirectory=m",
        ),
        ({"url": "https://a.org/m.zip", "archive_info": {}}, "https://a.org/m.zip"),
    ],
)
def test_jobs_install_from_where_this_copy_came(project, origin, url):
    assert installed(project(origin)) == f"nox-matrixkit @ {url}"


@pytest.mark.parametrize(
    "origin",
    [
        None,
        {"url": "file:///src/matrixkit", "dir_info": {"editable": True}},
        {"url": "file:///src/m.whl", "archive_info": {}},
        {"url": "https://a.org/m.whl?signature=s3cret", "archive_info": {}},
        {"url": 1},
        git("file:///src/matrixkit"),
        git("https://a.org/${{secrets.A}}"),
        git("https://[broken/m"),
        *(
            git(f"http://me:s3cret@{host}/m")
            for host in (
                "localhost:80",
                "a.localhost",
                "127.1",
                "[::1]",
                "0.0.0.0",
                "10.0.0.2",
                "x",
            )
        ),
    ],
)
def test_an_origin_that_a_runner_cannot_reach_is_refused(project, origin):
    with pytest.raises(UsageError, match="weekly has no 'install'") as raised:
        workflow_files(project(origin))
    assert "install: pip install 'nox-matrixkit @ git+https://HOST/" in raised.value.fix
    assert "s3cret" not in raised.value.problem


def test_self_hosted_runners_reach_a_private_network(project):
    assert "git+http://10.0.0.2/m@" in installed(project(git("http://10.0.0.2/m"), **SELF_HOSTED))


def test_self_hosted_runners_do_not_reach_this_machine(project):
    with pytest.raises(UsageError, match="on this machine"):
        workflow_files(project(git("http://127.0.0.1/m"), **SELF_HOSTED))


def test_cells_on_tpu_vms_get_the_extra(project):
    machine = "{project: acme-tests, type: v5litepod-4, zone: us-east1-c, version: v2-alpha}"
    suites = f"suites: {{a: {{run: x, host: true, tpu_vm: {machine}}}}}"
    assert installed(project(GIT_ORIGIN, suites)).startswith("nox-matrixkit[tpu] @ git+https")


def test_cells_on_kubernetes_get_the_extra(project):
    suites = "suites: {a: {run: x, image: 'base:1', kubernetes: true}}"
    assert installed(project(GIT_ORIGIN, suites)).startswith("nox-matrixkit[kubernetes] @ git+")


def test_the_line_that_a_refusal_shows_is_accepted(checkout, project):
    project({"url": (checkout.root / "tools/matrixkit").as_uri(), "dir_info": {}})
    path = ".github/workflows/matrixkit-weekly.yml"
    header = "# Written by `matrixkit ci github` from matrixkit.yaml. Edit that, and write this"
    checkout.write({path: f"{header} again.\nrun: |\n  pip install matrixkit==0.1.0\n"})
    said = checkout.matrixkit("ci", "github").exits(2).err
    assert f"{path} installs matrixkit by name" in said

    checkout.configure(SUITES, ci={"weekly": yaml.safe_load(said.splitlines()[-1])})
    checkout.matrixkit("ci", "github").exits(0)
    assert "  pip install ./tools/matrixkit\n" in (checkout.root / path).read_text()
    assert checkout.matrixkit("ci", "github").exits(0).err == ""


@pytest.mark.parametrize(
    ("install", "said"),
    [
        ("pip install matrixkit", "unrelated project"),
        ("pip install -U 'MatrixKit[tpu] >= 0.1' six", "unrelated project"),
        ("cd x&&python3 -m pip install \\\n  matrixkit==0.1.0;true", "unrelated project"),
        (["pip install uv", "$HOME/bin/uv tool install matrixkit@latest"], "unrelated project"),
        ("pip install nox_matrixkit", "not published"),
        ("pip install 'matrixkit[tpu] @ git+https://a.org/m'", "call it nox-matrixkit"),
        ("pip install git+https://a.org/m#egg=matrixkit", "call it nox-matrixkit"),
        ("pip install './tools/matrixkit[tpu]' && matrixkit --version", None),
        ("git clone https://a.org/m matrixkit && pip install -e matrixkit", None),
        ("pip install 'nox-matrixkit @ git+https://a.org/matrixkit' matrixkit-extras", None),
        ("pip install .  # not matrixkit", None),
    ],
)
def test_an_install_of_the_user_s_own_is_kept_and_a_bare_name_gets_a_warning(
    project, install, said
):
    loaded = project(None, install=install)
    assert [said in warning for warning in warnings(loaded)] == ([True] if said else [])
    assert len(workflow_files(loaded)) == 1


def test_an_origin_behind_ssh_gets_a_warning(project):
    [warning] = warnings(project(git("ssh://git@a.org/m")))
    assert "needs a login" in warning
