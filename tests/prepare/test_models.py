"""`models` and `offline`, with the real huggingface_hub on both sides of the cache."""

import os
import signal
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from support import needs
from support.checkout import finished, wait_for
from support.hub import TOKEN, running_hub
from support.leftovers import ProcessMarker
from support.relay import engine_over_tcp

LIBRARIES = str(Path(huggingface_hub.__path__[0]).parent)
REAL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LOAD = """
import os
from huggingface_hub import hf_hub_download, snapshot_download

print("weights", open(hf_hub_download("org/m", "w.txt")).read())
print("rows", open(hf_hub_download("org/d", "a/rows.csv", repo_type="dataset")).read())
print("files", os.listdir(snapshot_download("org/d", repo_type="dataset")))
print("writable", os.access(os.environ["HF_HUB_CACHE"], os.W_OK))
"""
READ_MAIN = 'cd "$HF_HUB_CACHE/models--org--m"; cat "snapshots/$(cat refs/main)/w.txt"'


@pytest.fixture
def hub(checkout):
    with running_hub() as hub:
        checkout.env |= hub.env
        yield hub


def cache_of(checkout):
    return Path(checkout.env["HF_HOME"], "hub")


def cut_off(image):
    """A container with no network, which borrows the libraries of these tests."""
    borrowed = {"mounts": f"{LIBRARIES}:/libraries:ro", "env": {"PYTHONPATH": "/libraries"}}
    return {"image": image, "network": "none", **borrowed}


def test_a_name_loads_its_pin_and_the_users_main_stays(checkout, hub, python_image):
    pinned = hub.publish("org/m", {"w.txt": "pinned"})
    hub.publish("datasets/org/d", {"a/rows.csv": "1,2", "huge.bin": "unwanted"})
    models = ["org/m", {"repo": "org/d", "type": "dataset", "files": ["*.csv", "*.tsv"]}]
    places = {
        "host": {"host": True, "env": {"PYTHONPATH": LIBRARIES}},
        "box": cut_off(python_image),
    }
    suite = {"models": models, "offline": True, "shell": "python", "run": LOAD}
    checkout.configure(suites={"s": {**suite, "matrix": {"place": places}}})
    hub.scripted = [429]
    locked = checkout.matrixkit("lock").exits(0)
    assert f"pinned org/m@main to {pinned}\n  2 cells: s/host, s/box" in locked.out
    assert "rate limit" in locked.err
    newest = hub.publish("org/m", {"w.txt": "newest"})
    own = cache_of(checkout) / "models--org--m/refs/main"
    own.parent.mkdir(parents=True)
    own.write_text(newest)

    checkout.run("--fresh").exits(0)
    cells = checkout.cells()
    for cell in cells.values():
        assert "weights pinned\nrows 1,2\nfiles ['a']\n" in cell["output"]
    assert "writable False" in cells["s/box"]["output"]
    assert sorted(file for _, _, file in hub.downloads) == ["a/rows.csv", "w.txt"]
    assert own.read_text() == newest

    moved = checkout.matrixkit("lock", "--update", "org/m").exits(0).out
    assert f"moved org/m@main from {pinned} to {newest}" in moved
    assert "kept datasets/org/d@main" in moved


def test_a_pin_needs_no_hub_and_survives_a_cell_that_moves_it(checkout, hub):
    hub.publish("org/m", {"w.txt": "first"})
    hub.publish("org/m", {"w.txt": "second"}, branch="v2")
    run = f"{READ_MAIN}; printf moved > refs/main; mkdir ../added"
    suites = {"one": {"models": "org/m"}, "both": {"models": ["org/m", "org/m@v2"]}}
    suites["none"] = {"run": 'mkdir "$HF_HUB_CACHE/added"'}
    suites["online"] = {"models": "org/m", "offline": False, "run": "true"}
    checkout.configure(defaults={"host": True, "offline": True, "run": run}, suites=suites)
    checkout.matrixkit("lock").exits(0)
    said = checkout.run().exits(0).text
    assert "gets its pin only with offline: true" in said
    assert checkout.cells()["both"]["output"].strip() == "second"
    assert not (cache_of(checkout) / "added").exists()
    hub.requests.clear()
    checkout.run("one").exits(0)
    assert checkout.cells()["one"]["output"].strip() == "first"
    assert not [request for request in hub.requests if "org/m" in request]


def test_what_cannot_be_had_is_an_error_before_set_up(checkout, hub):
    hub.publish("org/gated", {"w.txt": "secret"})
    hub.publish("org/m", {"w.txt": "open"})
    hub.gated.add("org/gated")
    wrong = {
        "gated": ("org/gated", "org/gated is gated"),
        "gated-too": ("org/gated", "org/gated is gated"),
        "absent": ("org/absent", "does not exist, or is private"),
        "revision": ("org/m@v9", "has no revision v9"),
        "file": ({"repo": "org/m", "files": ["w.txt", "w.bin"]}, "no file that matches w.bin"),
    }
    suites = {name: {"models": [model]} for name, (model, _) in wrong.items()}
    checkout.configure(defaults={"host": True, "setup": "true", "run": "true"}, suites=suites)
    said = checkout.run().exits(3).text
    assert said.count("preparing fetch org/gated") == 1
    assert "set-up" not in said
    for name, cell in checkout.cells().items():
        assert (cell["status"], cell["cause"], cell["attempts"]) == ("error", "hub", 0)
        assert wrong[name][1] in cell["reason"]
    checkout.run("gated", env={"HF_TOKEN": TOKEN}).exits(0)


def test_a_sick_hub_is_retried_and_a_partial_copy_is_not_taken_for_whole(checkout, hub):
    commit = hub.publish("org/m", {"config.json": "{}", "w.txt": "weights"})
    partial = cache_of(checkout) / f"models--org--m/snapshots/{commit}"
    partial.mkdir(parents=True)
    (partial / "config.json").write_text("{}")
    hub.scripted = [429, 503]
    suite = {"host": True, "models": f"org/m@{commit}", "offline": True, "run": READ_MAIN}
    checkout.configure(suites={"s": suite})
    assert checkout.run().exits(0).out.startswith("weights")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_download_holds_no_lease_and_ends_with_its_run(checkout, hub, ending):
    hub.publish("org/m", {"w.txt": "slow"})
    hub.flowing.clear()
    common = {"host": True, "exclusive": "board", "run": "true"}
    checkout.configure(defaults=common, suites={"a": {"models": "org/m"}, "b": {}})
    mark = ProcessMarker()
    process = checkout.start("matrixkit", "run", env=mark.env, stderr=subprocess.STDOUT)
    wait_for(lambda: hub.downloads, "the download")
    assert list(cache_of(checkout).rglob("*.incomplete"))
    assert b"passed    b  " in next(line for line in process.stdout if b"passed" in line)
    process.send_signal(ending)
    assert finished(process).status == (130 if ending == signal.SIGINT else -9)
    wait_for(lambda: not mark.processes(), "the download to end", seconds=7)
    assert not list(cache_of(checkout).rglob("*.incomplete"))


def test_what_root_fetches_belongs_to_the_caches_owner(checkout, hub):
    needs.root("give files away")
    hub.publish("org/m", {"w.txt": "weights"})
    cache_of(checkout).mkdir(parents=True)
    os.chown(cache_of(checkout), 4321, 4321)
    suite = {"host": True, "models": "org/m", "offline": True, "setup": "false", "run": "true"}
    checkout.configure(suites={"s": suite}).run().exits(1)
    assert {path.lstat().st_uid for path in cache_of(checkout).rglob("*")} == {4321}


def test_a_remote_engine_is_refused_before_the_download(checkout, hub, image):
    checkout.configure(suites={"s": {"image": image, "models": "org/m", "run": "true"}})
    with engine_over_tcp() as relay:
        assert "remote engine" in checkout.run(env={"DOCKER_HOST": relay.address}).exits(3).text
    assert not hub.requests


def test_a_real_model_loads_by_name_with_no_network(checkout, python_image):
    script = f"""
        import json, socket
        from huggingface_hub import hf_hub_download

        assert [name for _, name in socket.if_nameindex() if name.startswith("eth")] == []
        config = json.load(open(hf_hub_download("{REAL_MODEL}", "config.json")))
        with open(hf_hub_download("{REAL_MODEL}", "model.safetensors"), "rb") as weights:
            tensors = json.loads(weights.read(int.from_bytes(weights.read(8), "little")))
        print(config["hidden_size"], tensors["embeddings.word_embeddings.weight"]["shape"])
    """
    model = {"repo": REAL_MODEL, "files": ["config.json", "model.safetensors"]}
    suite = {"models": [model], "offline": True, "run": "python load.py"}
    checkout.write({"load.py": script}).configure(suites={"s": {**suite, **cut_off(python_image)}})
    if "cannot be fetched" in (locked := checkout.matrixkit("lock")).err:
        needs.lacking(f"the Hub cannot be reached: {locked.err}")
    locked.exits(0)
    assert "384 [30522, 384]" in checkout.run().exits(0).out
