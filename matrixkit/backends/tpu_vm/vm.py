"""One queued resource, from the request to its deletion."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from matrixkit.agent.identity import own_identity
from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.agent.threads import parallel_map
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.tpu_vm import janitor
from matrixkit.backends.tpu_vm.access import Access, refusal
from matrixkit.backends.tpu_vm.cloud import ApiError, Zone, node_state, state_of
from matrixkit.backends.tpu_vm.undertaker import Undertaker, delete_for_good, pauses
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import MachineError, MatrixkitError, PreemptedError, StoppedError
from matrixkit.model.settings import TpuVm
from matrixkit.model.text import counted, duration, one_line

# A VM that nobody renews may be deleted this much later.
LIFE_SECONDS = 7200.0
_PROVISIONING_SECONDS = 1800.0
_BOOT_SECONDS = 300.0
# Within what a run waits for its machines: at its end, from Ctrl-C on, and at the least.
_CLOSING_SECONDS, _HURRIED_SECONDS, _LEAST_SECONDS = 9.0, 3.6, 0.6
_TAKEN_AWAY = ("SUSPENDING", "SUSPENDED", "DELETING")
_NODE_IS_OVER = ("PREEMPTED", "TERMINATED", "DELETING", "STOPPING", "STOPPED", "REPAIRING")
_MORE_CAPACITY = "raise wait under tpu_vm, or choose another zone or type"


class Vm:
    def __init__(
        self, wanted: TpuVm, workers: int, context: BackendContext, let_go: Callable[[], None]
    ) -> None:
        """`let_go` ends all use of the workers."""
        self._wanted, self._context, self._let_go = wanted, context, let_go
        self.name = janitor.new_name(wanted.type)
        self.wait = wanted.wait
        self.access = Access(self.name, workers)
        # Set if it was taken from us.
        self.loss: PreemptedError | None = None
        self._undertaker: Undertaker | None = None
        self._may_exist = self._is_answered = False
        self._requested = self._last_wanted = 0.0
        self._unwanted = threading.Event()
        self._deleting = threading.Event()
        self._deleter_ended = threading.Event()
        self._why_not_deleted = "the API has not answered"

    def start(self, task: Task, retries: int) -> None:
        """Returns when every worker lets us in. Whatever happens, its deletion is seen to."""
        try:
            for name in janitor.sweep(self.zone, lambda error: task.log.note(error.problem)):
                self._context.note(f"removed what killed runs left: {name}")
            operation = self._request(retries)
            self._await_capacity(operation, task)
            self._await_logins(task)
        except BaseException:
            self._unwanted.set()
            threading.Thread(target=self._delete, daemon=True).start()
            raise
        threading.Thread(target=self._keep, daemon=True).start()

    def give_back(self) -> None:
        """Does not wait."""
        self._unwanted.set()

    def await_deletion(self) -> None:
        """Say so, loudly, unless the API has taken the deletion on in time."""
        self.give_back()
        deadline = time.monotonic() + _CLOSING_SECONDS
        if self._context.cancel.is_set():
            deadline = max(time.monotonic() + _LEAST_SECONDS, self._last_wanted + _HURRIED_SECONDS)
        while self._may_exist and time.monotonic() < deadline:
            if self._deleting.wait(0.02) or self._deleter_ended.is_set():
                break
        if self._deleting.is_set():
            self._deleter_ended.wait(min(0.2, max(0, deadline - time.monotonic())))
        elif self._may_exist:
            self._warn_of_leak()

    def check(self) -> None:
        """Raise PreemptedError if the VM was taken away. An API that is silent proves nothing."""
        if self._is_answered and not self._unwanted.is_set():
            with suppress(ApiError):
                self._look()
                resource = self.zone.resource(self.name)
                if resource and state_of(resource) in _TAKEN_AWAY:
                    self._lose(state_of(resource))
        if self.loss is not None:
            raise self.loss

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Whatever fails in the block is put down to the VM's loss, if it is lost."""
        try:
            yield
        except (MatrixkitError, StoppedError):
            if not self._context.cancel.is_set():
                self.check()
            raise

    @cached_property
    def zone(self) -> Zone:
        return Zone(self._wanted.project, self._wanted.zone)

    def _request(self, retries: int) -> str | None:
        self._pause(0)
        metadata = {**self.access.make_key(), janitor.OWNER: own_identity()}
        labels = janitor.labels(self.wait + LIFE_SECONDS, self._context.run_id)
        self._undertaker = Undertaker(self.zone, self.name, self.access.folder)
        self._requested = time.monotonic()
        wanted = replace(self._wanted, wait=self.wait)

        def ask() -> str | None:
            in_doubt, self._may_exist = self._may_exist, True
            try:
                return self.zone.create(self.name, wanted, labels, metadata)
            except ApiError as error:
                self._may_exist = in_doubt or not error.is_refusal
                raise

        try:
            operation = self._context.with_retries(ask, retries)
        except ApiError as error:
            # It has had its tries.
            error.transient = False
            raise
        self._is_answered = True
        self._undertaker.request_was_answered()
        return operation

    def _await_capacity(self, operation: str | None, task: Task) -> None:
        wanted, said, state = self._wanted, "", ""
        for pause in pauses():
            try:
                state = self._state_of_request(operation)
                news, trouble = state.lower().replace("_", " "), None
            except ApiError as error:
                news, trouble = error.problem, error
            if news != said:
                task.log.note(f"{duration(self._age)}: {self.name}: {(said := news)}")
            if state == "ACTIVE":
                return
            limit = self.wait + (_PROVISIONING_SECONDS if state == "PROVISIONING" else 0)
            if trouble and (self._age >= limit or not trouble.transient):
                raise MachineError(trouble.problem, trouble.fix, cause="cloud")
            if self._age >= limit:
                raise self._no_capacity(f"after {duration(limit)} it was still {news}")
            task.progress(f"{news}; giving up after {duration(limit)}")
            if state == "WAITING_FOR_RESOURCES":
                where = f"{wanted.type} in {wanted.zone}"
                self._context.note(f"waiting up to {duration(self.wait)} for a {where}")
            self._pause(min(pause, limit - self._age))

    def _state_of_request(self, operation: str | None) -> str:
        resource = self.zone.resource(self.name)
        if resource is None:
            failure = self.zone.failure_of(operation) if operation else None
            if not failure and self._age < _BOOT_SECONDS:
                return "CREATING"
            problem = f"the request for {self.name} has gone: {failure or 'someone deleted it'}"
            raise MachineError(problem, cause="cloud")
        if (state := state_of(resource)) == "FAILED":
            raise self._no_capacity(one_line(resource.state.failed_data.error.message) or "failed")
        if state in _TAKEN_AWAY:
            raise self._lose(state)
        return state

    def _no_capacity(self, why: str) -> MachineError:
        problem = f"got no {self._wanted.type} in {self._wanted.zone}: {why}"
        return MachineError(problem, _MORE_CAPACITY, cause="capacity")

    def _await_logins(self, task: Task) -> None:
        deadline = time.monotonic() + _BOOT_SECONDS
        task.progress("waiting for SSH")
        said = None
        for pause in pauses(5.0):
            try:
                obstacle = self._obstacle_to_login(self._look())
            except ApiError as error:
                obstacle = error.problem
            if obstacle is None:
                workers = counted(len(self.access.targets), "worker")
                task.log.note(f"{duration(self._age)}: logged in to {workers}")
                return
            if obstacle != said:
                task.log.note(f"{duration(self._age)}: {(said := obstacle)}")
            if time.monotonic() > deadline:
                raise MachineError(
                    f"no login within {duration(_BOOT_SECONDS)}: {obstacle}",
                    "let this machine reach port 22 there, and allow guest attributes and "
                    "metadata SSH keys in the project",
                    cause="transport",
                )
            self._pause(pause)

    def _obstacle_to_login(self, node: Any) -> str | None:
        targets, endpoints = self.access.targets, node.network_endpoints
        if (state := node_state(node)) != "READY":
            return f"{self.name} is {state.lower()}"
        if len(endpoints) != len(targets):
            problem = f"{self.name} has {counted(len(endpoints), 'worker')}, not {len(targets)}"
            raise MachineError(problem, cause="cloud")
        keys = self.zone.host_keys(self.name)
        if len(keys) != len(targets) or not all(keys):
            return f"{self.name} has not published its host keys"
        inside = self._wanted.internal_ips
        self.access.describe(
            [(not inside and e.access_config.external_ip) or e.ip_address for e in endpoints], keys
        )
        return next(filter(None, parallel_map(targets, partial(refusal, pause=self._pause))), None)

    def _keep(self) -> None:
        """Watch for pre-emption, and push its ttl ahead, until it is not wanted."""
        try:
            with suppress(StoppedError, PreemptedError):
                for pause in pauses():
                    self._pause(pause)
                    with suppress(ApiError):
                        self._renew(self._look())
            # After Ctrl-C, cells have their usual time for last words.
            self._unwanted.wait(GRACE_SECONDS + 0.5)
        finally:
            self._unwanted.set()
            parting = threading.Thread(target=self._let_go, daemon=True)
            parting.start()
            parting.join(0.3)
            self._delete()

    def _look(self) -> Any:
        node = self.zone.node(self.name)
        if node is None or node_state(node) in _NODE_IS_OVER:
            raise self._lose(node_state(node) if node else "deleted")
        return node

    def _lose(self, state: str) -> PreemptedError:
        self.loss = self.loss or PreemptedError(
            f"the TPU VM {self.name} was pre-empted or taken away (it is {state.lower()})",
            "raise infra_retries" + (", or do without spot" if self._wanted.spot else ""),
        )
        self._unwanted.set()
        self._context.wake()
        return self.loss

    def _renew(self, node: Any) -> None:
        ttl = node.labels.get("ttl", "")
        if ttl.isdecimal() and int(ttl) - self._age < LIFE_SECONDS / 2:
            longer = janitor.labels(self._age + LIFE_SECONDS, self._context.run_id)
            try:
                self.zone.label(self.name, {**node.labels, **longer})
            except ApiError as error:
                self._context.note(f"warning: {error.problem}, so 'clean' may delete it in use")

    def _delete(self) -> None:
        def told(error: ApiError | None) -> None:
            if error is None:
                self._deleting.set()
            else:
                self._why_not_deleted = error.problem

        is_gone = not self._may_exist or delete_for_good(self.zone, self.name, told)
        # A request that got no answer may yet arrive, which the undertaker waits for.
        if self._undertaker and is_gone and (self._is_answered or not self._may_exist):
            self._undertaker.dismiss()
        if not is_gone:
            self._warn_of_leak()
        self._deleter_ended.set()

    def _warn_of_leak(self) -> None:
        by_hand = janitor.delete_by_hand(self._wanted.project, self._wanted.zone, self.name)
        self._context.note(
            f"warning: the TPU VM {self.name} is NOT DELETED yet, and may be costing money: "
            f"{self._why_not_deleted}\n  run 'matrixkit clean', or: {by_hand}"
        )

    @property
    def _age(self) -> float:
        return time.monotonic() - self._requested

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._context.cancel.is_set() and not self._unwanted.is_set():
            self._last_wanted = time.monotonic()
            if (left := deadline - self._last_wanted) <= 0:
                return
            self._unwanted.wait(min(left, 0.1))
        raise StoppedError
