"""pip's and uv's downloads are shared between set-ups. Nothing that was built or may be old is."""

import pytest
from support.caching_index import running_caching_index, use_index
from support.installers import package_project, with_uv
from support.leftovers import files_holding
from support.places import everywhere

from matrixkit.executors.docker.executor import DockerExecutor

QUIET_PIP = "pip install --disable-pip-version-check"


@pytest.fixture
def index(checkout, tmp_path):
    with running_caching_index(tmp_path / "index") as running:
        for name in ("first", "second", "third", "fourth"):
            running.release(name)
        use_index(checkout, running)
        yield running


def with_python(checkout, place, request):
    """The place's settings, with pip and uv there."""
    if "image" in place:
        place = {**place, "image": request.getfixturevalue("python_image"), "network": "host"}
    return with_uv(checkout, place)


def last_line(checkout, cell="a"):
    return checkout.cells()[cell]["output"].splitlines()[-1]


@everywhere
def test_a_new_requirement_is_the_only_download(checkout, place, index, request):
    place = with_python(checkout, place, request)
    uv, step = "uv", {}
    if "ssh" in place:
        # This machine's loopback index is not passed to another machine.
        step["env"] = index.variables
        uv = uv if "image" in place else checkout.root.parent / "tools/uv"
    # The last command would change the cache, if the installed file were a link to it.
    step["run"] = [
        f"{QUIET_PIP} -r pip.txt",
        f"{uv} pip install -r uv.txt",
        "echo 'VERSION += \"+\"' >>$(python -c 'import second; print(second.__file__)')",
    ]
    run = "python -c 'import first, second; print(second.VERSION)'"
    checkout.configure(suites={"a": {**place, "setup": [step], "run": run}})

    checkout.write({"pip.txt": "first\n", "uv.txt": "second\n"}).run().exits(0)
    assert index.downloads() == ["first", "second"]
    checkout.write({"pip.txt": "first\nthird\n", "uv.txt": "second\nfourth\n"}).run().exits(0)
    assert index.downloads() == ["fourth", "third"]
    assert last_line(checkout) == "1.0+"
    logs = list((checkout.root / ".matrixkit/runs").glob("*/setup/*pip-install*"))
    assert logs
    assert not any("hardlink" in log.read_text() for log in logs)

    checkout.run("--clear-cache", "downloads").exits(0)
    assert index.downloads() == []
    checkout.write({"pip.txt": "first\n\n", "uv.txt": "second\n"}).run().exits(0)
    assert index.downloads() == ["first", "second"]
    assert "pip's and uv's downloads" not in checkout.matrixkit("clean").exits(0).out
    assert "pip's and uv's downloads" in checkout.matrixkit("clean", "--all").exits(0).out


def test_builds_and_index_pages_are_not_shared(checkout, place, index, request):
    place = with_python(checkout, place, request)
    index.release_source()
    checkout.write(package_project("mine", "mine"))
    show = "python -c 'import compiled as c, first as f, mine; print(c.ON, f.VERSION, mine.WHO)'"

    def run_on(system, *words):
        suites = {
            name: {
                "setup": [{"env": {"ON": system}, "run": f"{install} compiled first ."}],
                "run": ["cd /", show],
            }
            for name, install in (("pip", QUIET_PIP), ("uv", "uv pip install"))
        }
        checkout.configure(defaults=place, suites=suites).run(*words).exits(0)
        return {last_line(checkout, name) for name in suites}

    assert run_on("old") == {"old 1.0 source"}
    index.release("first", "2.0")
    checkout.write({"mine/__init__.py": "WHO = 'edited'"})
    assert run_on("new") == {"new 2.0 edited"}
    assert files_holding(index.password, checkout.root) == []


def test_a_snapshot_has_no_downloads_and_an_offline_cell_finds_them(
    checkout, python_image, index, engine
):
    """In an image that wants no caches, and as a user other than root."""
    place = with_uv(checkout, {"image": python_image})
    docker = {"user": "1234", "network_mode": "host"}
    docker["environment"] = {"PIP_NO_CACHE_DIR": "1"}
    install = [f"{QUIET_PIP} --target /tmp/p first", "uv pip install --target /tmp/u second"]
    step = {"run": [*install, "rm -r /tmp/p /tmp/u"]}
    offline = "uv pip install --offline --target /tmp/u second"
    suite = {**place, "docker": docker, "setup": [step], "run": offline}
    checkout.configure(suites={"a": suite}).run().exits(0)
    assert index.downloads() == ["first", "second"]
    checkout.run("--fresh").exits(0)
    assert index.downloads() == []

    search = "find /matrixkit -name 'second.py' -o -name 'http*' -o -name '*.http' -o -type l"
    snapshots = DockerExecutor(checkout.root, "test").snapshots.entries()
    newest = max(snapshots, key=lambda snapshot: snapshot.last_used).id
    script = ["sh", "-c", f"test -d /matrixkit/home/.cache/uv && {search}"]
    logged = {"log_config": {"type": "json-file"}, "network_mode": "none"}
    assert engine.containers.run(newest, script, remove=True, **logged) == b""


def test_an_image_s_wish_to_stay_small_does_not_stop_it(checkout, python_image, index):
    dockerfile = f"FROM {python_image}\nENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1\n"
    place = with_uv(checkout.write({"image/Dockerfile": dockerfile}), {"image": ""})
    step = {"run": [f"{QUIET_PIP} first", "uv pip install second"]}
    suite = {
        "build": "image",
        "mounts": place["mounts"],
        "network": "host",
        "setup": [step],
        "run": "test ! -e ~/.cache/uv/CACHEDIR.TAG",
    }
    checkout.configure(suites={"a": suite}).run().exits(0)
    assert index.downloads() == ["first", "second"]
    checkout.write({"edit": ""}).run().exits(0)
    assert index.downloads() == []


def test_a_cache_of_the_user_s_own_is_left_alone(checkout, place, request):
    if "image" in place:
        place = {"image": request.getfixturevalue("python_image")}
    run = 'echo pip uv: "${PIP_CACHE_DIR:+set}" "${UV_LINK_MODE-}" "${PIP_REFRESH_PACKAGE-}".'
    suites = {
        "ours": {},
        "variables": {"env": {"PIP_CACHE_DIR": "/tmp/p", "UV_CACHE_DIR": "/tmp/u"}},
        "off": {"env": {"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}},
        "caches": {"caches": {"test-own-pip": "~/.cache/pip", "test-own-uv": "~/.cache/uv"}},
        "files": {"env": {"PIP_CONFIG_FILE": "own.ini", "UV_LINK_MODE": "symlink"}},
    }
    checkout.write({"own.ini": "[global]\ncache-dir = /tmp/p\n"})
    checkout.configure(defaults={**place, "run": run}, suites=suites).run().exits(0)
    assert {name: last_line(checkout, name).split()[2:] for name in suites} == {
        "ours": ["set", "copy", ":all:."],
        "variables": ["set", "."],
        "off": ["."],
        "caches": ["."],
        "files": ["symlink", "."],
    }


def test_a_large_cache_gets_a_warning(checkout):
    checkout.configure(suites={"a": {"host": True, "setup": "true", "run": "true"}})
    assert "has grown" not in checkout.run().exits(0).text
    (checkout.root / ".matrixkit/caches/.downloads/size").write_text(f"{21 << 20}\t.\n")
    assert "has grown to 21 GB; to empty it" in checkout.run("--fresh").exits(0).text
