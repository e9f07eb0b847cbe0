"""Leases that every matrixkit process on a machine respects, with no daemon.

Each process publishes what it holds and waits for in one file, and proves that it is alive by
holding a lock on another. Decisions are made under a lock on the folder itself.
"""

from __future__ import annotations

import errno
import json
import os
import random
import re
import secrets
import socket
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from matrixkit.agent.granting import Lease, Request, grants
from matrixkit.agent.identity import (
    own_identity,
    sees_containers_of,
    sees_every_process,
    sees_jobs_of,
)
from matrixkit.agent.locks import SharedFolder, lock_folder_path, try_lock, unlock

FORMAT = 1
# The work of a killed run has ended by itself within this time. Until then its leases stand.
ORPHAN_SECONDS = 7.0
# A process that has not looked at its tickets for this long is suspended, and loses its place.
_STALE_SECONDS = 10.0
# A decision takes about a millisecond, so whoever takes this long has been suspended.
_LOCKED_OUT_SECONDS = 3.0
# How often the machine's processes are searched for the containers of a dead run.
_SEARCH_SECONDS = 1.0
_ENTRY = re.compile(r"[0-9a-f]{32}\.alive")
# Below the range from which the kernel picks ports for outgoing connections.
_PORTS = range(20000, 32000)


@dataclass
class Entry:
    who: str = "another run"
    updated: float = 0.0
    leases: list[Lease] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)
    # Includes tickets that are set aside while their owner cannot start anything.
    last_ticket: int = 0
    # Snapshots that must not be removed.
    using: list[str] = field(default_factory=list)
    # Whether its leases may be held by containers, which cannot inherit its lock.
    containers: bool = False

    # The first release writes none of the fields from here on.

    # The process whose mark those containers have, and whether they run on another machine.
    owner: str = ""
    remote_engine: bool = False
    # The names of leases that are kept only for a container that is out of reach.
    withheld: list[str] = field(default_factory=list)

    # The fields from here on decide nothing. They are for `status` and `cancel`.

    run: str = ""
    checkout: str = ""
    record: str = ""
    # The resources of the pools that its project declares.
    devices: list[str] = field(default_factory=list)
    # The first jobs in its queue, with or without a ticket, and how many follow.
    queued: list[str] = field(default_factory=list)
    more_queued: int = 0
    # Only `current_entries` sets these: that the run is dead, and why its entry cannot be read.
    has_ended: bool = False
    problem: str = ""


@dataclass(frozen=True)
class Update:
    """All that a process tells the ledger in one exchange."""

    # The first of these that may start now is granted.
    requests: tuple[Request, ...] = ()
    # The names of requests that get a ticket, and keep it while they are named here.
    queueing: tuple[str, ...] = ()
    with_port: tuple[str, ...] = ()
    # Resources that can be queued for, but not yet granted.
    unready: tuple[str, ...] = ()
    # Since the last exchange: leases kept for a container that may outlive its job, each with the
    # new name to release it by; and then the leases and tickets given up.
    withheld: tuple[tuple[str, str], ...] = ()
    released: tuple[str, ...] = ()
    # Since the process began: the snapshots that it uses, and whether it has asked for containers.
    pinned: tuple[str, ...] = ()
    containers: bool = False
    # The dead runs of which an engine has no container, and those for which none answered.
    cleaned: tuple[str, ...] = ()
    unanswered: tuple[str, ...] = ()
    # See `Entry`.
    queued: tuple[str, ...] = ()
    more_queued: int = 0


@dataclass(frozen=True)
class View:
    """The ledger's answer to an `Update`."""

    granted: Lease | None = None
    # Every leased resource.
    leased: tuple[str, ...] = ()
    # By resource: who in another process holds it, and for whose lost container it is kept.
    others: dict[str, str] = field(default_factory=dict)
    withheld: dict[str, str] = field(default_factory=dict)
    # Dead runs whose leases stand until their containers are known to be gone.
    uncleaned: tuple[str, ...] = ()
    # What all requests are waiting for, if it is not a lease.
    wait_reason: str | None = None
    # Whether that is an entry which cannot be read, and so may never pass.
    has_unreadable: bool = False


class _UnreadableError(Exception):
    """An entry exists, but does not show what its owner holds."""


class Ledger:
    """One process's part in the leases. Call `exchange` from one thread."""

    def __init__(self, folder: SharedFolder, who: str) -> None:
        self._folder = folder
        self._token = secrets.token_hex(16)
        self._own = Entry(who)
        self._published: Entry | None = None
        self._tickets: dict[str, int] = {}
        self._found_dead: dict[str, float] = {}
        # For each dead run: when its containers were last looked for, and whether any was seen.
        self._searches: dict[str, tuple[float, bool]] = {}
        self._uncleaned: set[str] = set()
        self._unanswered: set[str] = set()
        # The entries that could not be read at the last exchange, each with the reason.
        self._unreadable: dict[str, str] = {}
        # Since when every exchange has found another process deciding.
        self._locked_out_since: float | None = None
        # Work that inherits this descriptor keeps the leases alive for as long as it lives.
        draft = f"{self._token}.starting"
        self.lock_descriptor = folder.create(draft)
        try_lock(self.lock_descriptor)
        folder.rename(draft, f"{self._token}.alive")

    def exchange(self, update: Update) -> View:
        """Apply the update, and grant at most one of its requests.

        While another process is deciding, or its entry cannot be read, only a request for no
        resource can be granted.
        """
        self._apply(update)
        with self._deciding() as may_decide:
            now = time.time()
            others = list(self._read_others(now))
            if may_decide:
                self._issue_tickets(update.queueing, others)
            mine = [replace(each, ticket=self._tickets.get(each.name)) for each in update.requests]
            eligible = mine
            if self._unreadable or not may_decide:
                eligible = [each for each in mine if not (each.count or each.required)]
            held = [lease for entry in (self._own, *others) for lease in entry.leases]
            leased = {name for lease in held for name in lease.resources}
            held += [Lease(name, (name,)) for name in update.unready if name not in leased]
            theirs = [request for entry in others for request in entry.waiting]
            granted = _decide(eligible, theirs, held, now, update.with_port)
            if granted:
                self._tickets.pop(granted.name, None)
                self._own.leases.append(granted)
            self._own.waiting = [each for each in mine if each.name in self._tickets]
            self._publish(now)
        return self._view(granted, others)

    def introduce(self, run: str, checkout: str, record: str, devices: list[str]) -> None:
        """Say which run this is, from the next exchange on."""
        self._own = replace(self._own, run=run, checkout=checkout, record=record, devices=devices)

    def release_all(self) -> None:
        """Give up every lease, once all of this process's work is known to have ended."""
        self._own.leases = []

    def snapshots_in_use(self) -> set[str]:
        """List the snapshots that any process uses. Raises OSError if that cannot be known."""
        in_use = set(self._own.using)
        for token in self._tokens():
            if not self._folder.is_locked(f"{token}.alive"):
                continue
            try:
                in_use.update(self._read(token).using)
            except _UnreadableError as error:
                problem = f"another run's list of snapshots in use cannot be read ({error})"
                raise OSError(errno.EINVAL, problem, self._path(token)) from None
        return in_use

    def close(self) -> None:
        """Leave the ledger. Leases that were not released stay, and count as a dead run's."""
        with suppress(OSError):
            if self._own.leases:
                self._publish(time.time())
            else:
                self._forget(self._token)
        os.close(self.lock_descriptor)

    @contextmanager
    def _deciding(self) -> Iterator[bool]:
        if not try_lock(self._folder.descriptor):
            self._locked_out_since = self._locked_out_since or time.monotonic()
            yield False
            return
        self._locked_out_since = None
        try:
            yield True
        finally:
            unlock(self._folder.descriptor)

    def _apply(self, update: Update) -> None:
        own = self._own
        for name, new_name in update.withheld:
            kept = [
                Lease(new_name, lease.resources, None, lease.port)
                for lease in own.leases
                if lease.name == name
            ]
            own.leases = [lease for lease in own.leases if lease.name != name] + kept
            own.withheld = [*own.withheld, new_name]
        for name in update.released:
            self._tickets.pop(name, None)
            own.leases = [lease for lease in own.leases if lease.name != name]
            own.withheld = [each for each in own.withheld if each != name]
        own.using = list(update.pinned)
        own.queued, own.more_queued = list(update.queued), update.more_queued
        if update.containers and not own.containers:
            own.containers = True
            own.owner = own_identity()
            address = os.environ.get("DOCKER_HOST", "")
            own.remote_engine = address.startswith(("tcp:", "http:", "https:", "ssh:"))
        self._uncleaned.difference_update(update.cleaned)
        self._unanswered.update(update.unanswered)

    def _issue_tickets(self, names: Collection[str], others: list[Entry]) -> None:
        last_ticket = max(entry.last_ticket for entry in (self._own, *others))
        # A ticket whose holder has stepped back goes to the request that took its place.
        given_up = [self._tickets.pop(name) for name in list(self._tickets) if name not in names]
        for name in names:
            if name not in self._tickets and given_up:
                self._tickets[name] = given_up.pop()
            elif name not in self._tickets:
                last_ticket += 1
                self._tickets[name] = last_ticket
                self._own.last_ticket = last_ticket

    def _view(self, granted: Lease | None, others: list[Entry]) -> View:
        leased: list[str] = []
        held_by_others: dict[str, str] = {}
        withheld: dict[str, str] = {}
        for entry in (self._own, *others):
            for lease in entry.leases:
                holders = dict.fromkeys(lease.resources, f"{lease.name} ({entry.who})")
                leased += lease.resources
                if entry is not self._own:
                    held_by_others.update(holders)
                if lease.name in entry.withheld:
                    withheld.update(holders)
        uncleaned = tuple(sorted(self._uncleaned))
        return View(
            granted,
            tuple(leased),
            held_by_others,
            withheld,
            uncleaned,
            self._wait_reason(),
            bool(self._unreadable),
        )

    def _wait_reason(self) -> str | None:
        for token, why in self._unreadable.items():
            return f"the run that owns {self._path(token)}, which cannot be read ({why})"
        if (
            self._locked_out_since
            and time.monotonic() - self._locked_out_since > _LOCKED_OUT_SECONDS
        ):
            return f"a suspended matrixkit process to let go of {lock_folder_path()}"
        return None

    def _tokens(self) -> set[str]:
        """List the tokens of the other processes, dead or alive."""
        return _tokens_in(self._folder) - {self._token}

    def _read_others(self, now: float) -> Iterator[Entry]:
        tokens = self._tokens()
        self._found_dead = {t: since for t, since in self._found_dead.items() if t in tokens}
        self._uncleaned &= tokens
        were_unreadable, self._unreadable = self._unreadable, {}
        for token in sorted(tokens):
            alive = self._folder.is_locked(f"{token}.alive")
            try:
                entry = self._read(token)
            except _UnreadableError as error:
                if alive or self._may_still_hold(token, error, token in were_unreadable):
                    self._unreadable[token] = str(error)
                else:
                    self._forget(token)
                continue
            if alive:
                stale = abs(now - entry.updated) > _STALE_SECONDS
                yield replace(entry, waiting=[]) if stale else entry
                continue
            leases = [replace(each, expected_end=None) for each in entry.leases if each.resources]
            if leases and entry.containers and token not in self._found_dead:
                self._uncleaned.add(token)
            since = self._found_dead.setdefault(token, time.monotonic())
            if leases and time.monotonic() - since < ORPHAN_SECONDS:
                yield Entry(who=f"{entry.who}, killed; its work is ending", leases=leases)
            elif leases and entry.containers and self._may_have_containers(token, entry):
                who = f"{entry.who}, ended; its container may still be running"
                yield Entry(who, leases=leases, withheld=[lease.name for lease in leases])
            else:
                self._forget(token)

    def _may_still_hold(self, token: str, error: _UnreadableError, is_known: bool) -> bool:
        """Whether the work of a dead run, whose entry cannot be read, may still be going on."""
        if isinstance(error.__cause__, OSError):
            # The entry may be sound, and name containers that outlive the run.
            return True
        if isinstance(error.__cause__, json.JSONDecodeError) and not is_known:
            # Cut short by a power failure, which no work survived.
            return False
        since = self._found_dead.setdefault(token, time.monotonic())
        return time.monotonic() - since < ORPHAN_SECONDS

    def _may_have_containers(self, token: str, dead: Entry) -> bool:
        searched_at, seen = self._searches.get(token, (None, False))
        if searched_at is None or time.monotonic() - searched_at >= _SEARCH_SECONDS:
            search = sees_containers_of if token in self._uncleaned else sees_jobs_of
            seen = search(dead.owner)
            self._searches[token] = (time.monotonic(), seen)
        if token not in self._uncleaned:
            # The engine that answered may not be the one that it used. Without a mark, though,
            # what was seen may be any run's.
            return seen and bool(dead.owner)
        if token not in self._unanswered:
            return True
        # With no engine to ask, only this machine's own processes can show that none is left.
        return seen or dead.remote_engine or not sees_every_process()

    def _read(self, token: str) -> Entry:
        return _read_entry(self._folder, token)

    def _path(self, token: str) -> str:
        return str(self._folder.path / f"{token}.json")

    def _publish(self, now: float) -> None:
        unchanged = self._published == self._own
        if unchanged and (not self._own.waiting or abs(now - self._own.updated) < 1):
            return
        self._own.updated = now
        content = json.dumps({"format": FORMAT, **asdict(self._own)})
        self._folder.replace(f"{self._token}.json", content.encode())
        self._published = replace(self._own, leases=list(self._own.leases))

    def _forget(self, token: str) -> None:
        self._found_dead.pop(token, None)
        self._searches.pop(token, None)
        self._uncleaned.discard(token)
        for suffix in ("json.new", "json", "alive"):
            self._folder.remove(f"{token}.{suffix}")


def current_entries(folder: SharedFolder) -> list[Entry]:
    """Read the entries of live processes, and of dead ones whose containers are still there.

    It takes no turn to decide and writes nothing, so no lease depends on who is looking.
    """
    found = []
    for token in _tokens_in(folder):
        is_alive = folder.is_locked(f"{token}.alive")
        try:
            entry = _read_entry(folder, token)
        except _UnreadableError as error:
            if is_alive:
                found.append(Entry(problem=f"{folder.path / token}.json cannot be read ({error})"))
            continue
        if is_alive:
            found.append(entry)
        elif entry.leases and entry.owner and sees_containers_of(entry.owner):
            who = f"{entry.who}, ended; its container is still running"
            found.append(
                replace(entry, who=who, waiting=[], queued=[], more_queued=0, has_ended=True)
            )
    return sorted(found, key=lambda entry: (entry.run, entry.who))


def _tokens_in(folder: SharedFolder) -> set[str]:
    return {name.removesuffix(".alive") for name in filter(_ENTRY.fullmatch, folder.names())}


def _read_entry(folder: SharedFolder, token: str) -> Entry:
    try:
        return _decode(json.loads(folder.read(f"{token}.json")))
    except FileNotFoundError:
        # A process publishes each lease before it uses that, so this one holds none.
        return Entry()
    except OSError as error:
        raise _UnreadableError(error.strerror) from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise _UnreadableError("it is damaged") from error


def _decide(
    mine: list[Request],
    theirs: list[Request],
    held: list[Lease],
    now: float,
    with_port: Collection[str],
) -> Lease | None:
    own = set(map(id, mine))
    for request, resources in grants([*theirs, *mine], held, now):
        if id(request) in own:
            end = None if request.seconds is None else now + request.seconds
            taken = {lease.port for lease in held}
            port = _free_port(taken) if request.name in with_port else None
            return Lease(request.name, resources, end, port)
    return None


def _decode(data: Any) -> Entry:
    """Read an entry. Unknown fields are ignored, so that releases can share a machine."""
    if _checked(data, dict).get("format", FORMAT) != FORMAT:
        raise _UnreadableError("a newer matrixkit wrote it")
    leases = [
        Lease(
            name=_checked(each["name"], str),
            resources=_names(each["resources"]),
            expected_end=_number_or_none(each["expected_end"]),
            port=_number_or_none(each["port"]),
        )
        for each in _checked(data["leases"], list)
    ]
    waiting = [
        Request(
            name=_checked(each["name"], str),
            choices=_names(each["choices"]),
            count=_checked(each["count"], int),
            groups=tuple(map(_names, each["groups"])),
            required=_names(each["required"]),
            seconds=_number_or_none(each["seconds"]),
            ticket=_number_or_none(each["ticket"]),
        )
        for each in _checked(data["waiting"], list)
    ]
    return Entry(
        who=_checked(data["who"], str),
        updated=_checked(data["updated"], int, float),
        leases=leases,
        waiting=waiting,
        last_ticket=_checked(data["last_ticket"], int),
        using=list(_names(data["using"])),
        containers=_checked(data["containers"], bool),
        owner=_checked(data.get("owner", ""), str),
        remote_engine=_checked(data.get("remote_engine", False), bool),
        withheld=list(_names(data.get("withheld", []))),
        run=_checked(data.get("run", ""), str),
        checkout=_checked(data.get("checkout", ""), str),
        record=_checked(data.get("record", ""), str),
        devices=list(_names(data.get("devices", []))),
        queued=list(_names(data.get("queued", []))),
        more_queued=_checked(data.get("more_queued", 0), int),
    )


def _checked(value: Any, *types: type) -> Any:
    if not isinstance(value, types):
        raise TypeError(value)
    return value


def _names(value: Any) -> tuple[str, ...]:
    return tuple(_checked(name, str) for name in _checked(value, list))


def _number_or_none(value: Any) -> Any:
    return _checked(value, int, float, type(None))


def _free_port(taken: Collection[int | None]) -> int | None:
    for port in (random.choice(_PORTS) for _ in range(200)):
        # A bind without a listen only asks whether the port is free.
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            if port not in taken:
                return port
    return None
