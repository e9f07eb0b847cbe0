"""The workspace, artifacts, caches and the Hub cache, on the host and in a container."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import pytest
from docker.errors import NotFound
from support import images, needs
from support.checkout import finished, wait_for
from support.places import everywhere


def contents(root):
    """All of a checkout but matrixkit's own folder."""
    paths = (p for p in root.rglob("*") if ".matrixkit" not in p.relative_to(root).parts)
    return {p: (p.lstat().st_ctime_ns, p.is_file() and p.read_bytes()) for p in paths}


@pytest.fixture
def cache_name(place):
    name = f"test-{secrets.token_hex(4)}"
    yield name
    for suffix in () if place.get("host") else ("", "-b", "-c"):
        with suppress(NotFound):
            images.engine().api.remove_volume(f"matrixkit-cache-{name}{suffix}")


@everywhere
def test_each_attempt_has_a_private_copy_of_the_source(checkout, place):
    checkout.write({".gitignore": "*.key", "tracked": "old", "gone": "", "tool": "echo ran"})
    (checkout.root / "tool").chmod(0o755)
    (checkout.root / "link").symlink_to("tracked")
    script = [
        'test "$(cat link)" = new -a -L link -a -e "sub/é x" -a "$(./tool)" = ran',
        "test ! -e gone -a ! -e my.key -a ! -e .git -a ! -e litter -a ! -e ~/litter",
        'test -z "$(ls -A "$MATRIXKIT_ARTIFACTS")"',
        'echo bad > tracked; rm -r tool sub; touch litter ~/litter "$MATRIXKIT_ARTIFACTS/litter"',
        'test "$MATRIXKIT_ATTEMPT" = 2',
    ]
    suite = {**place, "run": script, "retries": 1, "matrix": {"setup": {"no": {}}}}
    suite["matrix"]["setup"]["yes"] = {"setup": "echo built > product"}
    checkout.configure(suites={"s": suite}).commit()
    checkout.write({"tracked": "new", "sub/é x": "", "my.key": ""})
    (checkout.root / "gone").unlink()
    before = contents(checkout.root)

    checkout.run("-j", 1).exits(0)

    assert checkout.statuses() == {"s/no": "flaky", "s/yes": "flaky"}
    assert contents(checkout.root) == before


@everywhere
def test_artifacts_are_kept_however_the_cell_ends(checkout, place):
    make = 'cd "$MATRIXKIT_ARTIFACTS"; mkdir -p "a b/c"; echo 1 > "a b/c/.plot"; ln "a b/c/.plot" 2'
    suites = {
        "passes": {"run": [make, "ln -s /etc/passwd outside", "mkfifo pipe"]},
        "fails": {"run": [make, "false"]},
        "hangs": {"run": [make, "sleep 600"], "timeout": "5s"},
        "none": {"run": "true"},
    }
    checkout.configure(defaults=place, suites=suites).run().exits(1)

    cells, record = checkout.cells(), Path(checkout.report()["path"])
    for name in ("passes", "fails", "hangs"):
        folder = record / cells[name]["artifacts"]
        kept = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
        assert kept == {"a b/c/.plot": "1\n", "2": "1\n"}
    assert [text.split()[2] for text in sorted(cells["passes"]["warnings"])] == ["outside", "pipe"]
    assert cells["none"]["artifacts"] is None


def test_caches_last_until_they_are_cleared(checkout, place, cache_name, tmp_path):
    paths = ["~/.cache/tool", "build/objects", str(tmp_path / "absolute")]
    caches = dict(zip((cache_name, f"{cache_name}-b", f"{cache_name}-c"), paths, strict=True))
    suite = {
        **place,
        "caches": caches,
        "setup": "echo set-up >> ~/.cache/tool/log",
        "run": [f"echo cell >> {path}/log; wc -l < {path}/log" for path in paths],
    }
    checkout.configure(suites={"s": suite})

    def counts(*words):
        checkout.run(*words).exits(0)
        return checkout.cells()["s"]["output"].split()

    assert counts() == ["2", "1", "1"]
    cleared = ("--clear-cache", cache_name, "--clear-cache", f"{cache_name}-c")
    # The step runs again, as the cache has lost what it wrote.
    assert counts(*cleared) == ["2", "2", "1"]


def test_the_hub_cache_is_shared_but_no_token_file(checkout, place, tmp_path):
    home = tmp_path / "elsewhere"
    (home / "hub").mkdir(parents=True)
    (home / "hub/model").write_text("weights\n")
    for name in ("token", "stored_tokens"):
        (home / name).write_text("hf_private")
    script = [
        'cat "$HF_HUB_CACHE/model"; echo more > "$HF_HUB_CACHE/added"',
        'test -z "$HF_HOME$HF_TOKEN$HF_TOKEN_PATH" -a ! -e ~/.cache/huggingface/token',
        "true" if place.get("host") else 'test ! -e "$HF_HUB_CACHE/../token"',
    ]
    checkout.configure(suites={"s": {**place, "run": script}})
    checkout.run(env={"HF_HOME": str(home)}).exits(0)

    assert checkout.cells()["s"]["output"] == "weights\n"
    assert (home / "hub/added").read_text() == "more\n"


def test_what_root_adds_to_the_hub_cache_goes_to_its_owner(checkout, place, tmp_path):
    needs.root("give a folder to another user")
    (cache := tmp_path / "hub").mkdir()
    os.chown(cache, 61001, 61002)
    add = 'cd "$HF_HUB_CACHE"; mkdir model; touch model/blob; ln -s /bin/sh model/link; false'
    checkout.configure(suites={"s": {**place, "run": add}})
    checkout.run(env={"HF_HUB_CACHE": str(cache)}).exits(1)

    assert [(p.lstat().st_uid, p.lstat().st_gid) for p in cache.rglob("*")] == [(61001, 61002)] * 3


def test_token_files_inside_the_hub_cache_are_covered(checkout, image, tmp_path):
    for name in ("token", "stored_tokens", "model"):
        (tmp_path / "hf").mkdir(exist_ok=True)
        (tmp_path / "hf" / name).write_text(name)
    checkout.configure(suites={"s": {"image": image, "run": 'cat "$HF_HUB_CACHE"/*'}})
    checkout.run(env=dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(tmp_path / "hf"))).exits(0)

    assert checkout.cells()["s"]["output"] == "model"
    assert (tmp_path / "hf/token").read_text() == "token"


def test_the_source_is_not_copied_into_a_mounted_part_of_the_checkout(checkout, image):
    checkout.write({"data/rows": "rows\n", "frozen/rows": "more\n"})
    suite = {
        "image": image,
        "mounts": ["data:/workspace/data", "frozen:/workspace/frozen:ro"],
        "setup": "cat data/rows frozen/rows > seen",
        "run": ["cat seen", "! touch frozen/new 2>/dev/null"],
    }
    before = contents(checkout.configure(suites={"s": suite}).root)
    checkout.run().exits(0)

    assert checkout.cells()["s"]["output"] == "rows\nmore\n"
    assert contents(checkout.root) == before


def test_results_arrive_whole_at_any_size_and_without_tar(checkout, image):
    def report(passed):
        cases = "".join(f'<testcase name="t{n}"/>' for n in range(passed))
        return f'<testsuite>{cases}<testcase name="last"><failure/></testcase></testsuite>'

    # The container sends small results itself if it can. Otherwise the engine copies them.
    cells = {
        "small": {"run": "cp few.xml out.xml", "env": {"TAR_OPTIONS": "--exclude=junit*"}},
        "large": {"run": "cp many.xml out.xml"},
        "no-tar": {"run": ["cp few.xml out.xml", 'rm "$(command -v tar)"']},
        "no-base64": {"run": ["cp few.xml out.xml", 'rm "$(command -v base64)"']},
    }
    checkout.write({"few.xml": report(2), "many.xml": report(12_000)})
    checkout.configure(defaults={"image": image, "junit": "out.xml"}, suites=cells)

    checkout.run().exits(1)

    counts = {name: cell["tests"] for name, cell in checkout.cells().items()}
    passed = {name: each["passed"] for name, each in counts.items()}
    assert passed == {"small": 2, "large": 12_000, "no-tar": 2, "no-base64": 2}
    assert {each["failed"] for each in counts.values()} == {1}


def test_a_cache_is_not_cleared_under_a_running_cell(checkout, place, cache_name):
    hub = Path(checkout.env["HF_HOME"], "hub")
    wait = 'cd "$HF_HUB_CACHE"; touch ~/c/kept begun; until test -e go; do sleep 0.1; done'
    suites = {"busy": {"run": [wait, "test -e ~/c/kept"]}, "other": {"run": "true"}}
    checkout.configure(defaults={**place, "caches": {cache_name: "~/c"}}, suites=suites)
    busy = checkout.start("matrixkit", "run", "busy")
    wait_for((hub / "begun").exists)

    assert "is not cleared" in checkout.run("other", "--clear-cache", cache_name).exits(0).err

    (hub / "go").touch()
    finished(busy).exits(0)
