"""Snapshots that one engine pushes and another takes, through a real registry."""

import base64
import json
import re
import secrets
import socket
import threading
from concurrent.futures import wait
from contextlib import closing, contextmanager, suppress
from functools import partial

import pytest
from docker.errors import APIError
from support import images
from support.building import built_images
from support.registry import PASSWORD, USER, running_registry
from support.second_engine import SecondEngine
from support.sshd import running_sshd

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.agent.threads import in_thread, parallel_map
from matrixkit.executors.docker import transfers, unused_copies
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.executors.protocol import Registry, Task
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings

# What it writes shows which run of the step a cell got.
STAMP = "tee < /proc/sys/kernel/random/uuid"
SETUP = [
    {"run": f"{STAMP} /first; head -c 400000 /dev/urandom > /bulk", "inputs": []},
    {"run": f"{STAMP} /second", "inputs": "requirements.txt"},
]
SHOW = "cat /first /second code"


@pytest.fixture(scope="module")
def registry(engine, tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as running:
        yield running
        images.remove_snapshots_under(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def base(registry):
    return registry.publish("base:1", {"mark": secrets.token_hex(8)})


@pytest.fixture(scope="module")
def second_engine():
    with closing(SecondEngine()) as engine:
        yield engine


@pytest.fixture(scope="module")
def route(second_engine, registry):
    return second_engine.route_to(registry.address)


@pytest.fixture
def machines(new_checkout, registry, base, second_engine, route):
    route.mend()
    second_engine.empty()
    return Machines(new_checkout, registry, base, second_engine)


class Machines:
    """One project, checked out on this machine's engine and on the second."""

    def __init__(self, new_checkout, registry, base, engine):
        self.name = f"snapshots-{secrets.token_hex(4)}"
        self.repository = f"{registry.address}/{self.name}"
        self.here, self.there = new_checkout("here"), new_checkout("over/there")
        self.there.env["DOCKER_HOST"] = engine.address
        self._base = base
        self.write({"requirements.txt": self.name, "code": "one\n"})

    def write(self, files):
        for each in (self.here, self.there):
            each.write(files)

    def configure(self, suites=None, **settings):
        # The second engine has no bridge. The name keeps tests from sharing snapshots.
        setup = [{**SETUP[0], "env": {"TEST": self.name}}, SETUP[1]]
        defaults = {"network": "host", "run": SHOW, **settings}
        defaults = {
            "setup": setup,
            **({} if "build" in settings else {"image": self._base}),
        } | defaults
        suites = suites or {"a": {}, "b": {}}
        for each in (self.here, self.there):
            each.configure(registry=self.repository, defaults=defaults, suites=suites)
        return self

    def push(self, *words):
        """Returns the tag of the deepest snapshot."""
        done = self.here.matrixkit("prepare", "--push", *words).exits(0)
        return re.search(r"push \S+:(\w+)", done.err)[1]

    def stamps(self):
        """What the steps wrote in the last `prepare`."""
        logs = sorted(self.here.root.glob(".matrixkit/prepare/runs/*/setup/*-set-up-*"))
        return [log.read_text().strip() for log in logs]


def output(checkout, cell="a"):
    [log] = max(checkout.root.glob(".matrixkit/runs/*")).glob(f"cells/{cell}-*/attempt-1.log")
    return log.read_text().split()


def steps_run(done):
    return re.findall(r"preparing set-up: .*? /(\w+)(?:;|\n)", done.err)


def test_a_second_engine_runs_no_set_up(machines, second_engine, route):
    there = machines.configure().there
    machines.push()
    stamps = machines.stamps()

    route.requests.clear()
    done = there.run().exits(0)
    assert (steps_run(done), output(there)) == ([], [*stamps, "one"])
    assert done.err.count(f"preparing pull {machines.repository}") == 1
    assert all(request.startswith(("GET", "HEAD")) for request in route.requests)
    [plan] = there.root.glob(".matrixkit/runs/*/matrixkit-plan.json")
    assert json.loads(plan.read_text())["registry"] == machines.repository

    # An edit of the source takes the steps, and asks silently for what is absent.
    there.write({"code": "two\n"})
    done = there.run().exits(0)
    assert (steps_run(done), output(there)) == ([], [*stamps, "two"])
    assert done.err.count("preparing pull") == 1
    assert "gave up" not in done.err

    there.write({"requirements.txt": "more"})
    assert steps_run(there.run().exits(0)) == ["second"]
    assert output(there)[0] == stamps[0]

    route.requests.clear()
    there.write({"requirements.txt": machines.name, "code": "one\n"})
    assert (steps_run(there.run().exits(0)), output(there)) == ([], [*stamps, "one"])
    assert route.requests == []

    there.matrixkit("clean", "--all").exits(0)
    assert len(second_engine.client.api.images(all=True)) == 1
    assert second_engine.containers() == []


def test_a_build_on_an_image_that_only_the_first_engine_has(machines, registry, engine, base):
    images.only_on_docker("Podman cannot say whether a name came from a registry")
    # No registry has this name, and the engine asks only the test's for it.
    name = f"{registry.address}/{machines.name}-by-hand"
    start = 'COPY start /start\nENTRYPOINT ["sh", "/start"]'
    machines.write({"image/Dockerfile": f"FROM {name}\nRUN {STAMP} /built\n{start}\n"})
    machines.write({"image/start": 'export ENTERED=entered; exec "$@"\n'})
    built = {"build": "image", "entrypoint": True, "run": f"{SHOW} /built; echo $ENTERED"}
    machines.configure({"a": built, "b": {"image": name}}, image=None)
    here, there = machines.here, machines.there
    with built_images(images.shell_image()) as build:
        engine.api.tag(by_hand := build(""), name)
        try:
            machines.push()
            here.run().exits(0)
            done = there.run().exits(0)
        finally:
            images.remove_snapshots_under(here.root.parent)
            for each in engine.api.images(
                filters={"label": ["matrixkit=build", f"test={by_hand}"]}
            ):
                with suppress(APIError):
                    engine.api.remove_image(each["Id"], force=True)
            engine.api.remove_image(name)
    assert (steps_run(done), "build image" in done.err) == ([], False)
    assert f"{name} is now the copy that was pushed to" in done.err
    assert (output(there), output(there, "b")) == (output(here), output(here, "b"))
    assert output(there)[-1] == "entered"
    assert "preparing" not in there.run().exits(0).err


def test_a_wrong_image_under_the_tag_is_never_taken(
    machines, registry, engine, second_engine, base
):
    there = machines.configure().there
    deepest = machines.push()
    by_depth = sorted(
        (tag for tag in registry.tags(machines.name) if "-" not in tag),
        key=lambda tag: len(registry.contents(machines.name, tag)),
    )
    assert by_depth[2:] == [deepest]
    # It has the right labels, by inheritance.
    reference = f"{machines.repository}:{deepest}"
    pulled = engine.images.pull(reference).id
    with built_images(reference) as build:
        engine.api.tag(build("COPY code /workspace/code", {"code": "planted"}), reference)
        assert "error" not in engine.api.push(reference)
        engine.api.remove_image(reference)
    with suppress(APIError):
        engine.api.remove_image(pulled)
    registry.retag(machines.name, by_depth[0], by_depth[1])

    done = there.run().exits(0)
    assert done.err.count("is another image than its tag says") == 2
    assert (steps_run(done), output(there)[2]) == (["second"], "one")

    # On that machine the base's name now means another image, with the same layers.
    api = second_engine.client.api
    container = api.create_container(base, ["sh"])
    api.commit(container, *base.rsplit(":", 1), changes=["ENV CC=clang"])
    api.remove_container(container)
    assert steps_run(there.run().exits(0)) == ["first", "second"]


def test_fresh_once_takes_exactly_what_was_pushed_for_it(machines):
    there = machines.configure().there
    machines.push("--fresh-once", "42")
    assert steps_run(there.run("--fresh").exits(0)) == ["first", "second"]
    assert steps_run(there.run("--fresh-once", "42").exits(0)) == []
    assert output(there)[:2] == machines.stamps()
    # As when the next week's prepare job has failed.
    assert steps_run(there.run("--fresh-once", "43").exits(0)) == ["first", "second"]


def test_a_registry_that_stops_mid_pull_costs_one_warning(machines, second_engine, route, base):
    suites = {name: {"setup": f"echo {name} > /{name}"} for name in "ab"}
    machines.configure(suites).push()
    second_engine.client.api.pull(base)
    route.fault = "dies"

    done = machines.there.run().exits(0)

    assert route.has_stopped
    assert len(re.findall(r"warning: cannot pull from .*building here instead", done.err)) == 1
    assert sorted(steps_run(done)) == ["a", "b", "first", "second"]


def test_a_registry_that_hangs_is_given_up(machines, registry, route, second_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", second_engine.address)
    repository = transfers.Repository(Engine(), f"{registry.address}/base", threading.Event())
    assert repository.pull("absent", None, None) is None
    monkeypatch.setattr(transfers, "PULL_SILENCE_SECONDS", 4.0)
    route.fault = "hangs"
    # In the middle of a layer, and then before its first answer.
    for _ in range(2):
        with pytest.raises(transfers.RegistryError, match="the registry has been silent"):
            repository.pull("1", None, None)
        assert route.has_stopped


def test_a_registry_that_needs_a_login(machines, second_engine, tmp_path):
    here, there = machines.here, machines.there
    with running_registry(tmp_path / "private", needs_login=True) as private:
        second_engine.route_to(private.address)
        machines.repository = f"{private.address}/snapshots"
        machines.configure()
        here.env["DOCKER_CONFIG"] = there.env["DOCKER_CONFIG"] = str(tmp_path)
        (tmp_path / "config.json").write_text("{}")
        refused = here.matrixkit("prepare", "--push").exits(3)
        assert re.search(
            r"error +a, b\n +cannot push to .*\n +fix: run 'docker login'", refused.out
        )
        assert refused.err.count("warning: cannot pull from") == 1
        assert re.search(r"warning +registry", there.matrixkit("doctor").exits(0).out)

        login = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
        (tmp_path / "config.json").write_text(json.dumps({"auths": {private.address: login}}))
        machines.push()
        assert f"{machines.repository} answers" in there.matrixkit("doctor").exits(0).out
        assert steps_run(there.run().exits(0)) == []


def test_no_secret_and_nothing_of_this_machine_is_pushed(machines, registry, tmp_path):
    values = {name: secrets.token_hex(8) for name in ("KEY", "HF_TOKEN", "index", "proxy", "ca")}
    (tmp_path / "ca.pem").write_text(values["ca"])
    proxy = f"http://user:{values['proxy']}@{registry.address}"
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": {"ftpProxy": proxy}}}))
    here = machines.here
    here.env |= {"KEY": values["KEY"], "HF_TOKEN": values["HF_TOKEN"], "ftp_proxy": proxy}
    here.env |= {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "DOCKER_CONFIG": str(tmp_path)}
    here.env["PIP_INDEX_URL"] = f"http://user:{values['index']}@{registry.address}/simple"
    uses = 'test "$KEY" -a "$HF_TOKEN" -a "$PIP_INDEX_URL" -a "$ftp_proxy" -a -s "$SSL_CERT_FILE"'
    step = {"secrets": ["KEY", "HF_TOKEN"], "inputs": []}
    suites = {
        "clean": {"setup": {**step, "run": uses}},
        # Gone from the snapshot, but not from its lower layer.
        "kept": {"setup": [{**step, "run": "echo $KEY > /root/.netrc"}, "rm /root/.netrc"]},
        "index": {"setup": {**step, "run": "echo $PIP_INDEX_URL > /etc/index"}},
    }
    machines.configure(suites, setup=[])

    done = here.matrixkit("prepare", "--push").exits(3)

    assert "KEY is in the file /root/.netrc, from the set-up step 'echo $KEY >" in done.out
    assert "a package index is in the file /etc/index" in done.out
    assert "3 cells: 1 pushed, 2 error" in done.out
    tags = [tag for tag in registry.tags(machines.name) if "-" not in tag]
    pushed = [registry.contents(machines.name, tag) for tag in tags]
    assert len(pushed) == 2
    everything = b"".join(part for image in pushed for part in image) + done.text.encode()
    for text in values.values():
        assert text.encode() not in everything
    for config, *_ in pushed:
        assert str(tmp_path).encode() not in config
        assert f"{socket.gethostname()}-".encode() not in config


def test_a_cpu_runner_prepares_cells_that_need_accelerators(machines, second_engine, tmp_path):
    counted = {"run": "echo $MATRIXKIT_DEVICES > /count", "inputs": []}
    vm = {"project": "p", "zone": "us-east5-b", "type": "v6e-4", "version": "v2-alpha-tpuv6e"}
    suites = {
        "a": {"accelerator": "gpu", "devices": 4, "setup": counted, "run": "cat /count"},
        "tpu": {"accelerator": "tpu", "devices": "all", "tpu_vm": vm, "setup": counted},
        "all": {"accelerator": "gpu", "devices": "all", "setup": counted},
        "kernels": {"accelerator": "gpu", "setup": {"run": "false", "devices": 1}},
        "host": {"host": True},
    }
    here = machines.configure(suites).here
    done = here.matrixkit("prepare", "--push").exits(0)
    assert sorted(steps_run(done)) == ["count", "first", "second"]
    assert "pushed    a, tpu\n" in done.out
    assert "names MATRIXKIT_DEVICES" in done.out
    assert "the step 'false' takes devices" in done.out
    assert "5 cells: 2 pushed, 2 pushed in part, 1 left out" in done.out

    # A run over SSH, on a host whose engine is the second one.
    with running_sshd(tmp_path / "board", DOCKER_HOST=second_engine.address) as sshd:
        suites["a"] |= {"accelerator": "none", "ssh": sshd.setting()}
        machines.configure(suites)
        done = here.run("a").exits(0)
    assert (steps_run(done), output(here)) == ([], ["4"])
    assert f"pull {machines.repository}" in done.err


def test_a_push_names_the_very_image_and_is_made_once(machines, registry, base, tmp_path):
    titles = []

    @contextmanager
    def start(title):
        titles.append(title)
        with Log(tmp_path / "log", Secrets()) as log:
            yield Task(log, lambda _: None, threading.Event())

    def pusher(**how):
        shared = Registry(machines.repository, threading.Event(), **how)
        executor = DockerExecutor(tmp_path, "run", registry=shared)
        snapshot = executor.base(Settings(image=base), None, start, fresh=False)
        titles.clear()
        return partial(executor.push, snapshot, start, None), snapshot

    push, snapshot = pusher(is_trial=True)
    [reference] = set(parallel_map(range(4), lambda _: push()))
    assert len(titles) == 1
    [exact] = registry.tags(machines.name)
    _, *layers = registry.contents(machines.name, reference.partition("@")[2])
    assert layers[:2] == registry.contents("base", "1")[1:]

    assert pusher()[0]() == reference
    assert registry.tags(machines.name) == {exact, snapshot.key}
    with pytest.raises(MachineError, match="names no registry"):
        DockerExecutor(tmp_path, "run").push(snapshot, start, None)


def test_runs_that_share_an_engine_push_one_image_while_another_cleans(
    machines, registry, image, engine, tmp_path
):
    """They all use the same tags there, and each removes those when it is done."""

    @contextmanager
    def start(_):
        with Log(tmp_path / secrets.token_hex(4), Secrets()) as log:
            yield Task(log, lambda _: None, threading.Event())

    def push(_):
        shared = Registry(machines.repository, threading.Event())
        executor = DockerExecutor(tmp_path, "run", registry=shared)
        snapshot = executor.base(Settings(image=image), None, start, fresh=False)
        return executor.push(snapshot, start, None)

    pushing = in_thread(lambda: parallel_map(range(4), push))
    while not wait([pushing], timeout=0.05).done:
        unused_copies.remove_unused_copies(Engine(), machines.repository, dry_run=False)

    for reference in pushing.result():
        config, *_ = registry.contents(machines.name, reference.partition("@")[2])
        assert json.loads(config)["config"]["Labels"]["matrixkit"] == "shared"
    assert engine.api.images(machines.repository) == []


def test_clean_takes_what_a_killed_transfer_left_once_it_is_old(
    machines, second_engine, monkeypatch
):
    reference = f"{machines.repository}:{machines.configure().push()}"
    second_engine.client.api.pull(reference)
    monkeypatch.setenv("DOCKER_HOST", second_engine.address)
    clean = partial(unused_copies.remove_unused_copies, Engine(), machines.repository)

    assert clean(dry_run=False) == []
    monkeypatch.setattr(unused_copies, "_HOUR", 0)
    assert len(clean(dry_run=False)) == 1
    assert second_engine.client.api.images(all=True) == []


def test_a_failed_set_up_keeps_its_log_and_leaves_the_history_alone(checkout):
    suites = {"good": {"setup": "true"}, "bad": {"setup": "echo 'no such wheel'; exit 3"}}
    checkout.configure(defaults={"host": True, "run": "false"}, suites=suites)
    assert "names none" in checkout.matrixkit("prepare", "--push").exits(2).err

    done = checkout.matrixkit("prepare").exits(1)

    assert "2 cells: 1 ready, 1 failed" in done.out
    log = checkout.root / re.search(r"log: (\S+)", done.out)[1]
    assert "no such wheel" in log.read_text()
    assert not (checkout.root / ".matrixkit/runs").exists()
    assert "set-up" not in checkout.run("good").exits(1).err
