"""Planted regressions, found by real runs. test_search.py has the many shapes of a search."""

import json
import signal

from support import images
from support.checkout import finished, wait_for
from support.explaining import Releases, blame, culprit_of
from support.hub import running_hub
from support.registry import running_registry

INSTALL = {"run": "pip install -r requirements.txt", "inputs": "requirements.txt"}


def test_one_commit_among_thirty_and_the_checkout_is_left_alone(checkout):
    checkout.configure(suites={"s": {"run": "grep -q good state"}})
    checkout.write({"state": "good"}).commit()
    checkout.run().exits(0)
    commits = [
        checkout.write({"n": str(n), "state": "good" if n < 19 else "bad"}).commit(f"step {n}")
        for n in range(30)
    ]
    checkout.run().exits(1)
    checkout.write({"state": "good, and not to be lost", "matrixkit.yaml": "{broken"})
    looks = [("status", "--porcelain"), ("diff",), ("reflog",), ("show-ref",), ("worktree", "list")]
    before = [checkout.git(*look) for look in looks], checkout.report()["run"]

    found = blame(checkout)

    assert culprit_of(found) == ("commit", "source", commits[18], commits[19])
    assert "step 19" in found["reason"]
    assert found["runs"] <= 5 + 10
    assert ([checkout.git(*look) for look in looks], checkout.report()["run"]) == before


def test_one_package_among_ten_with_innocent_commits(checkout, tmp_path):
    releases, names = Releases(tmp_path / "releases"), [f"lib{each}" for each in "abcdefghij"]
    for name in names:
        releases.publish(name, "1.0")
    suite = {"setup": [INSTALL], "run": f"python -c 'import {', '.join(names)}'"}
    checkout.configure(suites={"s": {**suite, **releases.settings()}})
    checkout.write({"requirements.txt": "\n".join(names)}).commit()
    checkout.run().exits(0)
    for name in names:
        releases.publish(name, "2.0", "raise TypeError('no')" if name == "libg" else "")
        checkout.write({"notes": name}).commit()
    checkout.run("--fresh").exits(1)
    releases.publish("libg", "3.0")

    changes = json.loads(checkout.matrixkit("why", "s", "--json").exits(0).out)["changes"]
    found = blame(checkout, "s", "--repeat", "1")

    assert [each["name"] for each in changes] == ["source", *names]
    assert culprit_of(found) == ("package", "libg", "1.0", "2.0")
    assert found["runs"] <= 4 + 2 + 4 + 2


def test_what_a_release_brings_a_bumped_pin_and_a_broken_set_up(checkout, tmp_path):
    releases = Releases(tmp_path / "releases")
    for name in ("app", "base", "pinned", "tool"):
        releases.publish(name, "1.0")
    releases.publish("pinned", "2.0", "raise TypeError('pinned')")
    suites = {
        "brought": {
            "setup": [{"run": "pip install app base", "inputs": []}],
            "run": "python -m base",
        },
        "bumped": {"setup": [INSTALL], "run": "python -m pinned"},
        "unbuilt": {
            "setup": [{"run": ["pip install tool", "python -m tool"], "inputs": []}],
            "run": "true",
        },
    }
    checkout.configure(defaults=releases.settings(), suites=suites)
    checkout.write({"requirements.txt": "pinned==1.0"}).commit()
    checkout.run().exits(0)
    releases.publish("app", "2.0", requires=["base>=2"])
    releases.publish("base", "2.0", "raise TypeError('base')")
    releases.publish("tool", "2.0", "raise TypeError('tool')")
    bump = checkout.write({"requirements.txt": "pinned==2.0"}).commit()
    checkout.commit()
    checkout.run("--fresh").exits(1)

    found = {name: blame(checkout, name, "--repeat", "1") for name in suites}

    assert culprit_of(found["brought"]) == ("package", "base", "1.0", "2.0")
    assert culprit_of(found["unbuilt"]) == ("package", "tool", "1.0", "2.0")
    assert culprit_of(found["bumped"])[::3] == ("commit", bump)
    assert "it brings pinned 1.0 → 2.0" in found["bumped"]["reason"]


def test_a_moved_tag(checkout, engine, tmp_path):
    with running_registry(tmp_path / "registry") as registry:
        tag = registry.publish("base:latest", {"state": "good"})
        checkout.configure(suites={"s": {"image": tag, "run": "grep -q good /state"}}).commit()
        checkout.run().exits(0)
        registry.publish("base:latest", {"state": "bad"})
        checkout.commit()
        checkout.run("--fresh").exits(1)
        registry.publish("base:latest", {"state": "good again"})

        kind, name, before, after = culprit_of(blame(checkout, "s", "--repeat", "1"))

        assert (kind, name) == ("image", tag)
        assert before != after
        assert all("/base@sha256:" in each for each in (before, after))
        images.remove_snapshots_under(tmp_path)


def test_a_dockerfile_and_a_deleted_script(checkout, engine, image, tmp_path):
    suites = {
        "s": {"build": "img", "run": "test ! -e /broken"},
        "d": {"discover": {"root": "e", "dirs": "*", "script": "t.sh"}},
    }
    start = f"FROM {image}\nLABEL project={tmp_path}\n"
    checkout.configure(suites=suites)
    checkout.write({"img/Dockerfile": start, "e/a/t.sh": "echo", "e/a/data": ""}).commit()
    checkout.run().exits(0)
    built = [checkout.cells()["s"]["image"]]
    (checkout.root / "e/a/t.sh").unlink()
    deleted = checkout.commit()
    edited = checkout.write({"img/Dockerfile": f"{start}COPY Dockerfile /broken\n"}).commit()
    checkout.run().exits(1)

    assert culprit_of(blame(checkout, "s", "--repeat", "1"))[::3] == ("commit", edited)
    assert culprit_of(blame(checkout, "d/a", "--repeat", "1"))[::3] == ("commit", deleted)
    images.remove_snapshots_under(tmp_path)
    for each in (checkout.cells()["s"]["image"], *built):
        engine.api.remove_image(each, noprune=True)


def test_a_model_a_setting_a_flake_and_the_unrecorded(checkout, tmp_path):
    outside, count = tmp_path / "outside", tmp_path / "count"
    read = 'cd "$HF_HUB_CACHE/models--org--m"; grep -q good "snapshots/$(cat refs/main)/w"'
    suites = {
        "model": {"models": "org/m", "offline": True, "run": read},
        "setting": {"env": {"A": "1", "B": "1", "C": "1"}, "run": 'test "$B" = 1'},
        "alternating": {"run": f"echo >> {count}; test $(($(wc -l < {count}) % 2)) = 1"},
        # Last week's snapshot still passes, and any commit would rebuild it.
        "stale": {"setup": f"cp {outside} copy", "run": "grep -q good copy"},
    }
    with running_hub() as hub:
        checkout.env |= hub.env
        good = hub.publish("org/m", {"w": "good"})
        outside.write_text("good")
        checkout.configure(suites=suites).commit()
        checkout.run().exits(0)
        bad = hub.publish("org/m", {"w": "bad"})
        outside.write_text("bad")
        suites["setting"] |= {"env": {"A": "2", "B": "2", "C": "2"}, "timeout": "9m"}
        checkout.configure(suites=suites).commit()
        checkout.run().exits(1)
        hub.publish("org/m", {"w": "good again"})

        found = {
            name: blame(checkout, name, "--repeat", "1") for name in ("model", "setting", "stale")
        }
        flake = blame(checkout, "alternating")
        checkout.matrixkit("repro", "model").exits(1)

    assert culprit_of(found["model"]) == ("model", "org/m", good, bad)
    assert culprit_of(found["setting"]) == ("setting", "env.B", "1", "2")
    assert found["stale"]["culprit"] is None
    assert "the good end now fails too" in found["stale"]["reason"]
    assert (flake["culprit"], flake["runs"]) == (None, 2)
    assert "flaky" in flake["reason"]


def test_ctrl_c_ends_the_search_and_names_nobody(checkout, tmp_path):
    wait, waiting = tmp_path / "wait", tmp_path / "waiting"
    script = f"if test -e {wait}; then touch {waiting}; sleep 600; fi; test ! -e broken"
    checkout.configure(suites={"s": {"run": script}}).commit()
    checkout.run().exits(0)
    checkout.write({"broken": ""}).run().exits(1)
    wait.touch()
    process = checkout.start("matrixkit", "blame", "s", "--json")
    wait_for(waiting.exists)

    process.send_signal(signal.SIGINT)

    done = finished(process).exits(130)
    assert (done.out, "interrupted after 0 runs" in done.err) == ("", True)


def test_a_move_from_run_to_steps_and_then_one_step_among_several(checkout):
    checkout.configure(suites={"s": {"run": "true"}}).commit()
    checkout.run().exits(0)
    first, second = {"name": "first", "run": "true"}, {"name": "second", "run": "exit 3"}
    checkout.run("--set", f"steps={json.dumps([first, second])}").exits(1)

    assert culprit_of(blame(checkout, "s", "--repeat", "1"))[:2] == ("setting", "steps")

    checkout.run("--set", f"steps={json.dumps([first, {**second, 'run': 'true'}])}").exits(0)
    checkout.run("--set", f"steps={json.dumps([first, second])}").exits(1)

    changes = json.loads(checkout.matrixkit("why", "s", "--json").exits(0).out)["changes"]
    assert [(each["name"], each["after"]) for each in changes] == [("steps.second", "exit 3")]
    found = blame(checkout, "s", "--repeat", "1")
    assert culprit_of(found) == ("setting", "steps.second", "true", "exit 3")
