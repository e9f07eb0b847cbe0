"""What delivery needs to know of a chat service."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from matrixkit.notify.message import Message

Body = dict[str, Any]
CHECK_URL = "check that the variable holds the whole URL of a webhook that still exists"


class Retry(Enum):
    NEVER = auto()
    LATER = auto()
    WITHOUT_MENTIONS = auto()


@dataclass(frozen=True)
class Refusal:
    problem: str
    fix: str | None = None
    retry: Retry = Retry.NEVER
    # The seconds that the service asked for.
    wait: float | None = None


class Service(Protocol):
    NAME: str
    MAX_BYTES: int

    def body(self, message: Message, signing_key: str | None, *, mentions: bool) -> Body: ...

    def refusal(self, status: int, reply: str) -> Refusal | None:
        """None only if the reply says that the message was taken."""
