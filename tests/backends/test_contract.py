"""What every back end must do, checked in this process through the five protocols.

To add a back end, add an entry to `PLACES`. Tests tell them apart only by the protocols' flags.
"""

import itertools
import os
import secrets
import shlex
import sys
import threading
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import pytest
from support import needs, quick
from support.checkout import Checkout, wait_for
from support.cloud_tpu import running_cloud, tpu_vm
from support.leftovers import ProcessMarker
from support.planning import planned
from support.registry import running_registry
from support.slurm import running_slurm
from support.sshd import running_sshd

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.agent.supervise import Limits, Stop
from matrixkit.agent.threads import in_thread
from matrixkit.backends.hub_cache import CachedFile, CachedModel
from matrixkit.backends.protocol import AllocationRequest, Refusal, State
from matrixkit.backends.registry import BACKENDS, open_backends
from matrixkit.backends.resources import Allocation, NoHardwareError
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.outputs import unpack
from matrixkit.executors.protocol import HostInputs, Job, ShellRequest, Task
from matrixkit.executors.running import run_to_completion
from matrixkit.model.shell import script
from matrixkit.source.frozen import freeze

# Each entry has the name in the registry, and a function that starts what the back end needs and
# returns the settings that lead there.
PLACES = {
    "local-host": ("local", lambda servers: {"host": True}),
    "local-container": ("local", lambda servers: {"image": servers.image()}),
    "ssh-host": ("ssh", lambda servers: {"ssh": servers.ssh()}),
    "ssh-container": ("ssh", lambda servers: {"ssh": servers.ssh(), "image": servers.image()}),
    "slurm": ("slurm", lambda servers: {"slurm": servers.slurm()}),
    "apptainer": ("slurm", lambda servers: {"slurm": servers.slurm(), "image": servers.sif()}),
    "tpu-vm": ("tpu_vm", lambda servers: {"tpu_vm": servers.tpu_vm()}),
    "kubernetes": ("kubernetes", lambda servers: servers.kubernetes()),
}
# A declared pool stands in for GPUs, except where a scheduler has its own.
GPUS = {"gpu": {"ids": [0, 1], "env": "CUDA_VISIBLE_DEVICES"}}
SUITES = {
    "plain": {"accelerator": "none"},
    "one-gpu": {"accelerator": "gpu", "devices": 1},
    "too-big": {"accelerator": "gpu", "devices": 99},
    "exclusive": {"accelerator": "none", "exclusive": "licence"},
    "model": {"accelerator": "none", "models": "org/m"},
}
SOURCE = {"data": "from the source\n", "sub/tool": "#!/bin/sh\necho a tool\n"}
# The audit events of files, processes, the network and new threads.
IO_EVENTS = ("open", "os.", "subprocess.", "socket.connect", "socket.getaddrinfo", "_thread.start")
SECONDS = 90
NEVER = threading.Event()
numbers = itertools.count()


@dataclass
class Servers:
    """Starts servers, which last for all tests of one place."""

    folder: Path
    stack: ExitStack
    patch: pytest.MonkeyPatch
    request: pytest.FixtureRequest
    # What the config needs at its top level.
    sections: dict = field(default_factory=dict)

    def export(self, env):
        for name, value in env.items():
            self.patch.setenv(name, str(value))

    def image(self):
        return self.request.getfixturevalue("image")

    def sif(self):
        """An image that Apptainer can pull."""
        needs.program("apptainer")
        needs.program("mksquashfs")
        self.export({"APPTAINER_CACHEDIR": self.folder / "apptainer"})
        registry = self.stack.enter_context(running_registry(self.folder / "registry"))
        return registry.publish("contract:1", {"etc/version": ""})

    def ssh(self):
        engine = {name: os.environ[name] for name in ["DOCKER_HOST"] if name in os.environ}
        return self.stack.enter_context(running_sshd(self.folder / "sshd", **engine)).setting()

    def slurm(self):
        self.export(self.stack.enter_context(running_slurm()).env)
        return True

    def kubernetes(self):
        cluster = self.request.getfixturevalue("cluster")
        self.export(cluster.namespace(self.folder).env)
        self.sections["registry"] = cluster.registry
        return {"kubernetes": True, "image": self.image()}

    def tpu_vm(self):
        cloud = self.stack.enter_context(running_cloud(self.folder / "cloud"))
        self.export(cloud.env)
        self.patch.setattr("tempfile.tempdir", cloud.env["TMPDIR"])
        return tpu_vm()


class Driver:
    """Uses one machine as a run does."""

    def __init__(self, project, backends):
        self.project = project
        self.settings = {name: cell.variants[0] for name, cell in project.cells.items()}
        self.plain = self.settings["plain"]
        self.source = freeze(project.source)
        self.backend = backends[self.plain.backend]
        for settings in self.settings.values():
            self.backend.expect(settings)
        self.machine = self.backend.machine(self.plain)
        self.executor = self.machine.executor(containers=self.plain.in_container)
        self.base = self.executor.base(self.plain, self.source, self.start_task, fresh=False)
        self.slot = self.executor.slots("contract")[0]

    @cached_property
    def with_source(self):
        return self.copy(self.base, new_key(), self.source)

    def new_log(self):
        return Log(self.project.root.parent / f"logs/{next(numbers)}", Secrets())

    @contextmanager
    def start_task(self, title):
        with self.new_log() as log:
            yield Task(log, print, NEVER)

    def request(self, suite, *, ready=True):
        name = f"{suite}-{next(numbers)}"
        resources = self.machine.resolve(self.settings[suite])
        in_container = self.plain.in_container
        return AllocationRequest(name, resources, name, in_container=in_container, ready=ready)

    def poll(self, *requests):
        """Poll once. Returns the allocation, if there is one."""
        answers = self.machine.poll(requests)
        assert not any(isinstance(answer, Refusal) for answer in answers), answers
        assert {answer.name for answer in answers} <= {request.name for request in requests}
        granted = [answer for answer in answers if isinstance(answer, Allocation)]
        assert len(granted) <= 1
        return granted[0] if granted else None

    def grant(self, *requests):
        return wait_for(lambda: self.poll(*requests), "an allocation", SECONDS)

    def passes_over(self, request):
        """Whether a request that comes after this one is granted first.

        A machine may answer late, so that an empty answer alone would prove nothing.
        """
        later = self.request("plain")
        granted = self.grant(request, later)
        self.machine.release(later.name)
        return granted.name == later.name

    @contextmanager
    def reserved(self):
        wait_for(lambda: self.executor.reserve(self.slot), "the slot", SECONDS)
        try:
            yield
        finally:
            self.executor.release(self.slot)

    @contextmanager
    def open(self, *commands, on=None, suite="plain", env=None, is_step=False, **options):
        """Start a job, in an allocation of its own. Yields its sandbox and its devices."""
        settings = self.settings[suite]
        snapshot = on or self.with_source
        with ExitStack() as stack:
            allocation = self.grant(self.request(suite))
            stack.callback(self.machine.release, allocation.name)
            stack.enter_context(self.reserved())
            if not is_step:
                allocation = replace(allocation, snapshot=snapshot)
            if self.machine.pulls_snapshots and not is_step:
                self.executor.push(snapshot, self.start_task, SECONDS)
            attaching = self.machine.attach(allocation, settings, SECONDS, print)
            attached = stack.enter_context(attaching)
            job = Job(
                snapshot,
                settings,
                script(commands, "bash", pipefail=False) if commands else None,
                env={**attached.env, **(env or {})},
                attachment=attached.attachment,
                allocation=allocation.name,
                **options,
            )
            yield stack.enter_context(self.executor.open(self.slot, job)), attached

    def finish(self, sandbox, cancel=NEVER):
        """Returns how the job ended, and its output."""
        with self.new_log() as log:
            limits = Limits(SECONDS, clock=self.machine.clock)
            ending = run_to_completion(sandbox, log, limits, cancel, str)
        return ending.how, log.path.read_text()

    def output(self, *commands, **options):
        """Run a job that must pass."""
        with self.open(*commands, **options) as (sandbox, _):
            end, output = self.finish(sandbox)
        assert end.code == 0, output
        return output

    def copy(self, parent, key, files):
        """Make a snapshot with a job that only lays files on."""
        job = Job(parent, self.plain, None, files)
        with self.reserved(), self.executor.open(self.slot, job) as sandbox:
            return sandbox.commit(key, 0.0)

    def find(self, key, parent):
        return self.executor.snapshots.find(self.slot, key, parent)


@contextmanager
def driving(project):
    with open_backends(project.context, print) as backends:
        driver = Driver(project, backends)
        try:
            yield driver
        finally:
            driver.executor.clean("this_run")


@pytest.fixture(scope="module", params=PLACES)
def where(request, tmp_path_factory):
    """The back end's name, the settings that lead there, and its servers."""
    quick.starts_run()
    backend, start_servers = PLACES[request.param]
    folder = tmp_path_factory.mktemp("contract")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        servers = Servers(folder, stack, patch, request)
        servers.export({"MATRIXKIT_LOCK_DIR": folder / "locks", "HF_HOME": folder / "hf"})
        yield backend, {"infra_retries": 0, **start_servers(servers)}, servers


@pytest.fixture(scope="module")
def project(where):
    backend, settings, servers = where
    folder = servers.folder
    checkout = Checkout(folder / "project", folder).write(SOURCE)
    (checkout.root / "sub/tool").chmod(0o755)
    defaults = {"run": "true", **settings}
    loaded = planned(
        checkout, accelerators=GPUS, defaults=defaults, suites=SUITES, **servers.sections
    )
    assert loaded.cells["plain"].variants[0].backend == backend
    return loaded


@pytest.fixture(scope="module")
def run(project):
    """One machine for all tests of a place."""
    with driving(project) as driver:
        yield driver


def new_key():
    return secrets.token_hex(32)


def test_every_back_end_is_in_the_suite():
    assert {backend for backend, _ in PLACES.values()} == set(BACKENDS)


# Backend


@cache
def io_by_thread():
    """From now on, list the I/O of each thread that has an entry here."""
    recorded = {}

    def record(event, arguments):
        if event.startswith(IO_EVENTS) and threading.get_ident() in recorded:
            recorded[threading.get_ident()].append((event, arguments))

    sys.addaudithook(record)
    return recorded


def test_making_a_machine_does_no_io_and_gives_the_same_one_each_time(run):
    events = io_by_thread()[threading.get_ident()] = []
    with open_backends(run.project.context, print) as backends:
        try:
            machine = backends.machine(run.plain)
            assert backends.machine(run.settings["one-gpu"]) is machine
        finally:
            io_by_thread().clear()
        assert events == []
        assert machine.name == run.machine.name
        assert machine.max_jobs >= 1


def test_check_finds_the_machine_ready_and_names_missing_hardware(run):
    with open_backends(run.project.context, print) as backends:
        backend = backends[run.plain.backend]
        # The disk's state is not the test's.
        found = [each for each in backend.check(run.settings["one-gpu"]) if each.area != "disk"]
        assert {each.state for each in found} - {State.WARNING} == {State.OK}, found
        states = {each.state for each in backend.check(run.settings["too-big"])}
        assert (State.NO_HARDWARE in states) == run.machine.knows_its_devices


def child_processes():
    """The command lines of this process's live children, by pid."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
            if int(parent) == os.getpid() and state != "Z":
                found[folder.name] = (folder / "cmdline").read_text()
    return found


def test_another_run_holds_its_leases_and_pins_until_it_closes(run):
    # Whatever the shared machine starts at its first job is not the other run's.
    run.output("true")
    before = child_processes()
    request = run.request("exclusive")
    with driving(run.project) as other:
        other.machine.pin("theirs")
        held = other.grant(other.request("exclusive"))
        with other.machine.attach(held, other.plain, SECONDS, print):
            # Each run gets an on-demand machine of its own.
            if not run.backend.on_demand:
                assert run.passes_over(request)
                assert "theirs" in run.machine.pinned()
        other.machine.release(held.name)
        other.poll()
    run.machine.release(run.grant(request).name)
    assert "theirs" not in run.machine.pinned()
    wait_for(lambda: child_processes().keys() <= before.keys(), "its processes to end", SECONDS)


# Machine


def test_resolve_counts_devices_and_refuses_too_many(run):
    assert not run.machine.resolve(run.plain).names
    assert run.machine.resolve(run.settings["one-gpu"]).count == 1
    assert run.machine.resolve(run.settings["one-gpu"], 2).count == 2
    if not run.machine.knows_its_devices:
        return
    assert run.machine.resolve(run.settings["one-gpu"], "all").count == 2
    with pytest.raises(NoHardwareError, match="needs 99 gpu devices"):
        run.machine.resolve(run.settings["too-big"])


def test_facts_are_text_and_the_clock_never_goes_back(run):
    earlier = run.machine.clock()
    facts = run.machine.facts(run.plain)
    assert all(isinstance(value, str) for value in facts.values())
    assert ("python" in facts) != run.plain.in_container
    assert run.machine.clock() >= earlier


def test_poll_grants_one_at_a_time_in_order_and_no_device_twice(run):
    first, second = run.request("one-gpu"), run.request("one-gpu")
    allocations = [run.grant(first, second), run.grant(second)]
    for allocation in allocations:
        run.machine.release(allocation.name)
    assert [allocation.name for allocation in allocations] == [first.name, second.name]
    assert [len(each.devices) for each in allocations] == [first.resources.leased_count] * 2
    assert not set(allocations[0].devices) & set(allocations[1].devices)


def test_poll_never_grants_an_unready_request(run):
    request = run.request("exclusive", ready=False)
    assert run.passes_over(request)
    run.machine.release(request.name)


def test_a_resource_is_granted_again_only_after_its_release(run):
    held = run.grant(run.request("exclusive"))
    withdrawn, waiting = run.request("exclusive"), run.request("exclusive")
    assert run.passes_over(withdrawn)
    run.machine.release(withdrawn.name)
    assert run.passes_over(waiting)
    run.machine.release(held.name)
    run.machine.release(run.grant(waiting).name)


@pytest.mark.parametrize(("suite", "count"), [("one-gpu", 1), ("plain", 0)])
def test_a_job_sees_exactly_the_attached_devices(run, suite, count):
    show = 'echo "[$CUDA_VISIBLE_DEVICES] $MATRIXKIT_DEVICES"'
    with run.open(show, suite=suite) as (sandbox, attached):
        _, output = run.finish(sandbox)
        assert isinstance(attached.describe(), str)
    assert len(attached.devices) == count
    assert output == f"[{visible(run, attached)}] 1\n"


def visible(run, attached):
    """In a cluster that hands out devices unasked, a container has no others to hide."""
    ids = [device.id for device in attached.devices] if run.machine.knows_its_devices else []
    return ",".join(ids)


def test_a_lock_has_one_holder_at_a_time(run):
    impatient = threading.Event()
    with run.machine.lock("name", NEVER) as is_ours:
        assert is_ours
        assert run.machine.is_locked("name")
        assert not run.machine.is_locked("another")
        threading.Timer(0.3, impatient.set).start()
        with run.machine.lock("name", impatient) as is_ours_too:
            assert not is_ours_too
    wait_for(lambda: not run.machine.is_locked("name"), "the lock to be free", SECONDS)
    with run.machine.lock("name", NEVER) as is_ours:
        assert is_ours


# Executor


def test_the_base_is_the_same_each_time(run):
    assert run.executor.base(run.plain, run.source, run.start_task, fresh=False) == run.base
    assert run.base.parent is None
    assert run.executor.has_image(run.base.id) == run.plain.in_container


def test_an_exclusive_slot_takes_one_job(run):
    with run.reserved():
        is_reserved_twice = run.executor.reserve(run.slot)
        if is_reserved_twice:
            run.executor.release(run.slot)
    assert is_reserved_twice != run.slot.exclusive


def test_cleaning_spares_a_running_job_and_snapshots(run):
    key = new_key()
    snapshot = run.copy(run.base, key, run.source)
    with run.open("echo mine > made", "sleep 1", "cat made data", on=snapshot) as (sandbox, _):
        run.executor.clean("dead_runs")
        # The engine also has the images of other tests, so there it only looks.
        run.executor.clean("unused", dry_run=run.plain.in_container)
        assert list(run.backend.clean(run.project, dry_run=False)) == []
        end, output = run.finish(sandbox)
    assert (end.code, output) == (0, "mine\nfrom the source\n")
    assert run.find(key, run.base) == snapshot


# Sandbox


def test_a_job_gives_its_output_and_exit_status(run):
    with run.open("echo out", "echo err >&2", "printf 'no newline'", "exit 255") as (sandbox, _):
        end, output = run.finish(sandbox)
    assert (end.code, end.problem, output) == (255, None, "out\nerr\nno newline")


def test_a_job_gets_its_variables_workdir_and_files(run):
    value = "two\nlines, 'quotes' and $HOME é"
    commands = ('echo "$VALUE"', 'echo "${PWD#"$MATRIXKIT_WORKSPACE"}"', "./tool", "cat ../data")
    output = run.output(
        *commands, env={"VALUE": value}, workdir="sub", on=run.base, files=run.source
    )
    assert output == f"{value}\n/sub\na tool\nfrom the source\n"


def test_a_failed_job_gives_its_artifacts_but_no_link(run, tmp_path):
    commands = ('cd "$MATRIXKIT_ARTIFACTS"', "mkdir sub", "echo 1 > sub/plot", "ln -s / link")
    writer = ArtifactWriter(tmp_path, Secrets())
    with run.open(*commands, "exit 1") as (sandbox, _):
        run.finish(sandbox)
        sandbox.collect(writer)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["plot", "sub"]
    assert (tmp_path / "sub/plot").read_text() == "1\n"
    assert writer.warnings == ["the artifact link is left out: it is not a plain file"]


def test_an_output_reaches_another_job_as_it_was_and_stays_so(run, tmp_path):
    write = """cd "$MATRIXKIT_OUTPUT"; mkdir empty sub
        seq 400000 > "sub/a b"; ln -s "sub/a b" latest
        printf '#!/bin/sh\\necho ran\\n' > tool; chmod 700 tool; ln tool twin"""
    read = """cd "$MATRIXKIT_INPUTS"; test -d empty; tail -n 1 latest; ./tool; ./twin
        { echo changed > latest; rm -f tool; } 2>/dev/null || true"""
    inputs = tmp_path / "inputs"
    with run.open(write) as (sandbox, _):
        run.finish(sandbox)
        assert unpack(sandbox.output(), inputs) == []
    run.executor.stage(inputs, run.start_task)

    seen = [run.output(read, needed_outputs=inputs) for _ in range(2)]

    assert seen == ["400000\nran\nran\n"] * 2


def test_the_report_lists_a_package_that_the_job_installed(run):
    # A container's packages are listed only if it has a Python, which the image lacks.
    install = """
        if [ "$VIRTUAL_ENV" ]; then cd "$VIRTUAL_ENV"/lib/python*/site-packages
        else mkdir -p ~/.local/lib/python3.12/site-packages; cd $_; fi
        mkdir made-1.0.dist-info
    """
    on = run.with_source
    if run.plain.in_container:
        with run.open("cp /bin/true /bin/python3", is_step=True) as (sandbox, _):
            run.finish(sandbox)
            on = sandbox.commit(new_key(), 1.0)
    with run.open(install, on=on) as (sandbox, _):
        end, output = run.finish(sandbox)
        report = sandbox.report()
    assert end.code == 0, output
    (line,) = [line for line in report if line.endswith("made-1.0.dist-info")]
    assert line.startswith("package ")


def test_stopping_a_job_leaves_no_process(run):
    marker = ProcessMarker()
    cancel = threading.Event()
    commands = ("setsid sleep 601 &", "trap '' TERM", "sleep 602")
    with run.open("\n".join(commands), env=marker.env) as (sandbox, _):
        started = {"sleep 601", "sleep 602"}
        wait_for(lambda: started <= set(marker.processes()), "the job to start", SECONDS)
        cancel.set()
        assert run.finish(sandbox, cancel)[0] is Stop.CANCELLED
    assert marker.processes() == []


def test_a_job_leaves_nothing_for_the_next(run):
    marker = ProcessMarker()
    name = f"left-{secrets.token_hex(4)}"
    paths = f'{{.,~,"${{TMPDIR:-/tmp}}","$MATRIXKIT_ARTIFACTS"}}/{name}'
    litter = (f"touch {paths}", "echo changed > data", "rm sub/tool", "sleep 603 &")
    run.output(*litter, env=marker.env)
    assert marker.processes() == []
    look = (f"ls {paths} 2>/dev/null || true", "cat data", "sub/tool", 'echo "[$TEST_MARK]"')
    assert run.output(*look) == "from the source\na tool\n[]\n"


def test_a_job_finds_a_model_in_its_hub_cache(run, tmp_path):
    file = CachedFile("sub/weights", "0" * 40, len("heavy"))
    model = CachedModel("org/m", "models--org--m", "c" * 40, (file,))
    model.path_in(tmp_path, file).parent.mkdir(parents=True)
    model.path_in(tmp_path, file).write_text("heavy")
    if run.machine.hub_cache:
        run.machine.hub_cache.add(model, tmp_path, run.start_task, SECONDS)
    read = f'cat "{model.path_in(Path("$HF_HUB_CACHE"), file)}"'
    assert run.output(read, suite="model", host_inputs=HostInputs(hub_cache=tmp_path)) == "heavy"


def read_shell(shell, until=None):
    """Read up to that text, or else to the shell's end."""
    shown = bytearray()

    def read():
        while not (until and until.encode() in shown) and (data := shell.read()):
            shown.extend(data)

    assert wait([in_thread(read)], SECONDS).done, shown
    assert not until or until.encode() in shown, shown
    return shown.decode()


def test_a_piped_shell_takes_the_place_of_a_script(run):
    marker = ProcessMarker()
    request = ShellRequest(script(["echo the script"], "bash", pipefail=False), None, {})
    with run.open(suite="one-gpu", env=marker.env) as (sandbox, attached):
        with sandbox.shell(request) as shell:
            shell.write(shlex.join(shell.script_command).encode() + b"\n")
            shell.write(b'cat data; echo "$CUDA_VISIBLE_DEVICES" >&2; sleep 608 >&- 2>&- &\n')
            shell.write(b"(exit 9)")
            shell.end_input()
            assert read_shell(shell) == f"the script\nfrom the source\n{visible(run, attached)}\n"
            assert shell.status() == 9
        assert marker.processes() == []


def test_a_terminal_gives_its_exit_status_also_without_bash(run):
    request = ShellRequest(script(["true"], "sh", pipefail=False), os.terminal_size((80, 24)), {})
    command = 'rm "$(command -v bash)"' if run.plain.in_container else "true"
    with run.open(command) as (sandbox, _):
        assert run.finish(sandbox)[0].code == 0
        with sandbox.shell(request) as shell:
            read_shell(shell, "$ ")
            shell.write(b"exit 5\n")
            assert "process group" not in read_shell(shell)
            assert shell.status() == 5


def test_a_terminal_opens_on_what_a_failure_left_and_ends_with_its_block(run):
    marker = ProcessMarker()
    size = os.terminal_size((97, 31))
    request = ShellRequest(script(["true"], "bash", pipefail=False), size, {"TERM": "dumb"})
    with run.open("echo wreck | tee left ~/left; exit 4", env=marker.env) as (sandbox, _):
        assert run.finish(sandbox)[0].code == 4
        with sandbox.shell(request) as shell:
            read_shell(shell, "$ ")
            shell.write(b"echo $(cat left ~/left) $COLUMNS\n")
            read_shell(shell, "wreck wreck 97")
            shell.resize(os.terminal_size((123, 40)))
            shell.write(b"until [ $COLUMNS = 123 ]; do sleep .1; done; sleep 609\n")
            wait_for(lambda: "sleep 609" in marker.processes(), "the new size", SECONDS)
            shell.write(b"\x03")
            wait_for(lambda: "sleep 609" not in marker.processes(), "Ctrl-C", SECONDS)
            shell.write(b"setsid sleep 610 & sleep 611\n")
            wait_for(lambda: "sleep 611" in marker.processes(), "the next command", SECONDS)
        assert marker.processes() == []


# SnapshotStore


def test_what_a_step_left_is_found_and_reaches_later_jobs(run):
    key = new_key()
    assert run.find(key, run.base) is None
    step = ("cp data built", "echo home > ~/made")
    with run.open(*step, on=run.base, files=run.source, env={"ONLY_THEN": "set"}, is_step=True) as (
        sandbox,
        _,
    ):
        assert run.finish(sandbox)[0].code == 0
        snapshot = sandbox.commit(key, 1.5)
    assert (snapshot.parent, snapshot.seconds) == (run.base.id, 1.5)
    assert run.find(key, run.base) == snapshot
    output = run.output("cat built ~/made", 'echo "[$ONLY_THEN]"', on=snapshot)
    assert output == "from the source\nhome\n[]\n"


def test_a_child_is_not_found_on_another_parent(run):
    parent_key, child_key = new_key(), new_key()
    parent = run.copy(run.base, parent_key, run.source.only(["data"]))
    child = run.copy(parent, child_key, run.source.only(["sub/tool"]))
    assert run.find(child_key, parent) == child
    assert run.find(child_key, run.base) is None
    rebuilt = run.copy(run.base, parent_key, run.source)
    assert run.find(parent_key, run.base) == rebuilt != parent
    assert run.find(child_key, rebuilt) is None


def test_a_snapshot_is_listed_pinned_and_removed(run):
    store = run.executor.snapshots
    key = new_key()
    snapshot = run.copy(run.base, key, run.source)
    store.touch(snapshot)
    run.machine.pin(snapshot.id)
    if run.backend.on_demand:
        # Its snapshots go with the machine, so none is offered for pruning.
        assert store.entries() == []
        return
    assert snapshot.id in run.machine.pinned()
    assert {each.id: each.parent for each in store.entries()}[snapshot.id] == run.base.id
    assert snapshot.id not in {each.id for each in store.abandoned()}
    assert store.remove(snapshot.id)
    assert run.find(key, run.base) is None
    assert snapshot.id not in {each.id for each in store.entries()}


# A whole run


def test_steps_services_teardown_and_tests_work_there(where, checkout):
    _, settings, servers = where
    marker = ProcessMarker()
    report = (
        '<testsuite><testcase name="sum"><failure message="off by one"/></testcase></testsuite>'
    )
    suites = {
        "steps": {
            "services": {
                "api": {"run": "touch up; echo serving; sleep 604", "ready": "test -e up"}
            },
            "steps": [
                {"name": "slow", "run": "sleep 605", "timeout": "1s", "keep_going": True},
                {"name": "next", "run": "test -e up"},
            ],
            "teardown": 'touch "$MATRIXKIT_ARTIFACTS/down"',
        },
        "dies": {
            "services": {"api": {"run": "sleep 2; echo no model\nexit 4"}},
            "run": "sleep 606",
        },
        "junit": {"run": f"mkdir out; echo '{report}' > out/a.xml", "junit": "**/*.xml"},
    }
    if "image" not in settings:
        suites["pytest"] = {"run": f"{sys.executable} -m pytest test_a.py || true"}
        suites["hangs"] = {"run": "python hang.py", "silence_timeout": "5s"}
    files = {
        "old.xml": report,
        "test_a.py": "def test_a(): assert 1 == 2",
        "hang.py": "import time; print('waiting', flush=True); time.sleep(607)",
    }
    defaults = {"accelerator": "none", "env": marker.env, **settings}
    checkout.write(files).configure(
        defaults=defaults, suites=suites, max_parallel=4, **servers.sections
    )
    checkout.run().exits(1)

    cells = checkout.cells()
    record = Path(checkout.report()["path"])
    assert [step["status"] for step in cells["steps"]["steps"]] == ["timeout", "passed"]
    assert "serving" in (record / cells["steps"]["services"][0]["log"]).read_text()
    assert list(record.rglob("down"))
    assert (cells["dies"]["status"], cells["dies"]["cause"]) == ("failed", "service")
    assert "no model" in cells["dies"]["reason"]
    assert cells["dies"]["command"]["line"] == 2
    for name in {"junit", "pytest"} & set(suites):
        assert (cells[name]["status"], cells[name]["tests"]["failed"]) == ("failed", 1)
    if "hangs" in suites:
        assert cells["hangs"]["frame"] == "hang.py:1 in <module>"
    assert marker.processes() == []
