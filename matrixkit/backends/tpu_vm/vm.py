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
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.tpu_vm import cleanup
from matrixkit.backends.tpu_vm.access import SshAccess, try_login
from matrixkit.backends.tpu_vm.cloud import ApiError, Zone, node_state, resource_state
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import MachineError, MatrixkitError, PreemptedError, StoppedError
from matrixkit.model.settings import TpuVm
from matrixkit.model.text import counted, duration, one_line

# A VM that nobody renews may be deleted this much later.
LIFE_SECONDS = 7200.0
_PROVISIONING_SECONDS = 1800.0
_BOOT_SECONDS = 300.0
# How long closing waits for the API. All three lie within what a run waits for its machines.
_CLOSING_SECONDS = 9.0
_CANCELLED_CLOSING_SECONDS = 3.6
_LEAST_CLOSING_SECONDS = 0.6
_TAKEN_AWAY = ("SUSPENDING", "SUSPENDED", "DELETING")
_NODE_IS_OVER = ("PREEMPTED", "TERMINATED", "DELETING", "STOPPING", "STOPPED", "REPAIRING")
_MORE_CAPACITY = "raise wait under tpu_vm, or choose another zone or type"


class Vm:
    def __init__(
        self, wanted: TpuVm, workers: int, context: BackendContext, disconnect: Callable[[], None]
    ) -> None:
        """`disconnect` ends all use of the workers."""
        self._wanted = wanted
        self._context = context
        self._disconnect = disconnect
        self.name = cleanup.new_name(wanted.type)
        self.wait = wanted.wait
        self.access = SshAccess(self.name, workers)
        # Set if it was taken from us.
        self.loss: PreemptedError | None = None
        self._watchdog: Watchdog | None = None
        self._may_exist = False
        self._request_was_answered = False
        self._requested_at = 0.0
        self._last_wanted_at = 0.0
        self._released = threading.Event()
        self._deletion_accepted = threading.Event()
        self._deletion_ended = threading.Event()
        self._why_not_deleted = "the API has not answered"
        # Where the other workers reach the first, once it has started.
        self.first_internal_address = ""

    def start(self, task: Task, retries: int) -> None:
        """Request the VM, and wait until every worker lets us in. A failure deletes it."""
        try:
            for name in cleanup.delete_abandoned(self.zone, lambda e: task.log.note(e.problem)):
                self._context.note(f"removed what killed runs left: {name}")
            operation = self._request(retries)
            self._await_capacity(operation, task)
            self._await_logins(task)
        except BaseException:
            self._released.set()
            threading.Thread(target=self._delete, daemon=True).start()
            raise
        threading.Thread(target=self._monitor, daemon=True).start()

    def release(self) -> None:
        """Have the VM deleted, without waiting."""
        self._released.set()

    def await_deletion(self) -> None:
        """Release the VM, and warn unless the API accepts its deletion in time."""
        self.release()
        deadline = time.monotonic() + _CLOSING_SECONDS
        if self._context.cancel.is_set():
            earliest = time.monotonic() + _LEAST_CLOSING_SECONDS
            deadline = max(earliest, self._last_wanted_at + _CANCELLED_CLOSING_SECONDS)
        while self._may_exist and time.monotonic() < deadline:
            if self._deletion_accepted.wait(0.02) or self._deletion_ended.is_set():
                break
        if self._deletion_accepted.is_set():
            self._deletion_ended.wait(min(0.2, max(0, deadline - time.monotonic())))
        elif self._may_exist:
            self._warn_of_leak()

    def raise_if_lost(self) -> None:
        """Raise PreemptedError if the VM was taken away. An API that is silent proves nothing."""
        if self._request_was_answered and not self._released.is_set():
            with suppress(ApiError):
                self._live_node()
                resource = self.zone.resource(self.name)
                if resource and resource_state(resource) in _TAKEN_AWAY:
                    self._record_loss(resource_state(resource))
        if self.loss is not None:
            raise self.loss

    @contextmanager
    def detecting_loss(self) -> Iterator[None]:
        """If the block fails and the VM is lost, raise that error instead."""
        try:
            yield
        except (MatrixkitError, StoppedError):
            if not self._context.cancel.is_set():
                self.raise_if_lost()
            raise

    @cached_property
    def zone(self) -> Zone:
        return Zone(self._wanted.project, self._wanted.zone)

    def _request(self, retries: int) -> str | None:
        self._pause(0)
        metadata = {**self.access.make_key(), cleanup.OWNER: own_identity()}
        labels = cleanup.labels(self.wait + LIFE_SECONDS, self._context.run_id)
        self._watchdog = cleanup.start_watchdog(self.zone, self.name, self.access.folder)
        self._requested_at = time.monotonic()
        wanted = replace(self._wanted, wait=self.wait)

        def ask() -> str | None:
            earlier_try_in_doubt = self._may_exist
            self._may_exist = True
            try:
                return self.zone.create(self.name, wanted, labels, metadata)
            except ApiError as error:
                self._may_exist = earlier_try_in_doubt or not error.is_refusal
                raise

        try:
            operation = self._context.with_retries(ask, retries)
        except ApiError as error:
            # It has had its tries.
            error.transient = False
            raise
        self._request_was_answered = True
        self._watchdog.cancel_repeat()
        return operation

    def _await_capacity(self, operation: str | None, task: Task) -> None:
        state = ""
        logged = ""
        for pause in cleanup.backoff():
            failure = None
            try:
                state = self._state_of_request(operation)
                status = state.lower().replace("_", " ")
            except ApiError as error:
                failure = error
                status = error.problem
            if status != logged:
                task.log.note(f"{duration(self._age)}: {self.name}: {status}")
                logged = status
            if state == "ACTIVE":
                return
            limit = self.wait
            if state == "PROVISIONING":
                limit += _PROVISIONING_SECONDS
            if failure and (self._age >= limit or not failure.transient):
                raise MachineError(failure.problem, failure.fix, cause="cloud")
            if self._age >= limit:
                raise self._no_capacity(f"after {duration(limit)} it was still {status}")
            task.progress(f"{status}; giving up after {duration(limit)}")
            if state == "WAITING_FOR_RESOURCES":
                where = f"{self._wanted.type} in {self._wanted.zone}"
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
        state = resource_state(resource)
        if state == "FAILED":
            raise self._no_capacity(one_line(resource.state.failed_data.error.message) or "failed")
        if state in _TAKEN_AWAY:
            raise self._record_loss(state)
        return state

    def _no_capacity(self, why: str) -> MachineError:
        problem = f"got no {self._wanted.type} in {self._wanted.zone}: {why}"
        return MachineError(problem, _MORE_CAPACITY, cause="capacity")

    def _await_logins(self, task: Task) -> None:
        deadline = time.monotonic() + _BOOT_SECONDS
        task.progress("waiting for SSH")
        logged = None
        for pause in cleanup.backoff(5.0):
            try:
                obstacle = self._obstacle_to_login(self._live_node())
            except ApiError as error:
                obstacle = error.problem
            if obstacle is None:
                workers = counted(len(self.access.targets), "worker")
                task.log.note(f"{duration(self._age)}: logged in to {workers}")
                return
            if obstacle != logged:
                task.log.note(f"{duration(self._age)}: {obstacle}")
                logged = obstacle
            if time.monotonic() > deadline:
                raise MachineError(
                    f"no login within {duration(_BOOT_SECONDS)}: {obstacle}",
                    "let this machine reach port 22 there, and allow guest attributes and "
                    "metadata SSH keys in the project",
                    cause="transport",
                )
            self._pause(pause)

    def _obstacle_to_login(self, node: Any) -> str | None:
        targets = self.access.targets
        endpoints = node.network_endpoints
        state = node_state(node)
        if state != "READY":
            return f"{self.name} is {state.lower()}"
        if len(endpoints) != len(targets):
            problem = f"{self.name} has {counted(len(endpoints), 'worker')}, not {len(targets)}"
            raise MachineError(problem, cause="cloud")
        keys = self.zone.host_keys(self.name)
        if len(keys) != len(targets) or not all(keys):
            return f"{self.name} has not published its host keys"
        self.first_internal_address = str(endpoints[0].ip_address)
        self.access.write_config([self._address(each) for each in endpoints], keys)
        for failure in parallel_map(targets, partial(try_login, pause=self._pause)):
            if failure:
                return failure
        return None

    def _address(self, endpoint: Any) -> str:
        if self._wanted.internal_ips:
            return str(endpoint.ip_address)
        return str(endpoint.access_config.external_ip or endpoint.ip_address)

    def _monitor(self) -> None:
        """Watch for pre-emption, and push its ttl ahead, until it is released. Then delete it."""
        try:
            with suppress(StoppedError, PreemptedError):
                for pause in cleanup.backoff():
                    self._pause(pause)
                    with suppress(ApiError):
                        self._renew(self._live_node())
            # After Ctrl-C, cells have their usual grace period.
            self._released.wait(GRACE_SECONDS + 0.5)
        finally:
            self._released.set()
            disconnecting = threading.Thread(target=self._disconnect, daemon=True)
            disconnecting.start()
            disconnecting.join(0.3)
            self._delete()

    def _live_node(self) -> Any:
        """Get the VM's node. Raises PreemptedError if it is gone or going."""
        node = self.zone.node(self.name)
        if node is None or node_state(node) in _NODE_IS_OVER:
            raise self._record_loss(node_state(node) if node else "deleted")
        return node

    def _record_loss(self, state: str) -> PreemptedError:
        problem = f"the TPU VM {self.name} was pre-empted or taken away (it is {state.lower()})"
        fix = "raise infra_retries"
        if self._wanted.spot:
            fix += ", or do without spot"
        self.loss = self.loss or PreemptedError(problem, fix)
        self._released.set()
        self._context.wake()
        return self.loss

    def _renew(self, node: Any) -> None:
        ttl = node.labels.get("ttl", "")
        if ttl.isdecimal() and int(ttl) - self._age < LIFE_SECONDS / 2:
            longer = cleanup.labels(self._age + LIFE_SECONDS, self._context.run_id)
            try:
                self.zone.label(self.name, {**node.labels, **longer})
            except ApiError as error:
                self._context.note(f"warning: {error.problem}, so 'clean' may delete it in use")

    def _delete(self) -> None:
        def report(error: ApiError | None) -> None:
            if error is None:
                self._deletion_accepted.set()
            else:
                self._why_not_deleted = error.problem

        is_gone = not self._may_exist or cleanup.delete_until_gone(self.zone, self.name, report)
        # A request that got no answer may yet arrive, which the watchdog waits for.
        if self._watchdog and is_gone and (self._request_was_answered or not self._may_exist):
            self._watchdog.dismiss()
            self._watchdog.close()
        if not is_gone:
            self._warn_of_leak()
        self._deletion_ended.set()

    def _warn_of_leak(self) -> None:
        command = cleanup.gcloud_delete_command(self._wanted.project, self._wanted.zone, self.name)
        self._context.note(
            f"warning: the TPU VM {self.name} is NOT DELETED yet, and may be costing money: "
            f"{self._why_not_deleted}\n  run 'matrixkit clean', or: {command}"
        )

    @property
    def _age(self) -> float:
        return time.monotonic() - self._requested_at

    def _pause(self, seconds: float) -> None:
        """Sleep. Raises StoppedError once the run is cancelled or the VM is released."""
        deadline = time.monotonic() + seconds
        while not self._context.cancel.is_set() and not self._released.is_set():
            self._last_wanted_at = time.monotonic()
            left = deadline - self._last_wanted_at
            if left <= 0:
                return
            self._released.wait(min(left, 0.1))
        raise StoppedError
