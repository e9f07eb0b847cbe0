"""Which exception of a chain began the failure."""

from __future__ import annotations

import re
from collections.abc import Iterable

from matrixkit.judge.frames import is_users
from matrixkit.judge.logs.log_error import Fate, Frame, LogError

_CLEAN_UP = re.compile(
    r"__exit__|__aexit__|clean|close|tear_?down|shut_?down|destroy|finali[sz]e|finish|stop"
    r"|terminate|kill|release|barrier|rmtree|remove|unlink|flush|save|dump|upload|report|notify"
    r"|\bpost\b|\blog|on_(?:exception|error|fail)|empty_cache|interrupt",
    re.IGNORECASE,
)
_RAISES = re.compile(r"raise\b|\w*\.?(?:re)?raise\w*\(")
# Programs find out with these whether something is there, and then get it in another way.
_PROBE = re.compile(r"[\w.]*(?:KeyError|NotFound\w*|ImportError|AttributeError|CacheMiss\w*)\b")
_GETS = re.compile(r"load|urlopen")
_DOWNLOADS = re.compile(r"download|fetch|retrieve|from_pretrained|\bimport ")
# These steer a program, and say nothing of what went wrong.
_SAYS_NOTHING = re.compile(
    r"[\w.]*(?:Stop(?:Async)?Iteration|Empty|CancelledError|WouldBlock)$|\S+Traceback:"
)
_RANK = re.compile(
    r"\bProcess (?:process )?(\d{1,6})(?::$| terminated| exited)|\[Rank (\d{1,6})\b", re.MULTILINE
)


def first_of_each_chain(exceptions: Iterable[LogError]) -> list[LogError]:
    """Reduce each chain to the exception that began it. The others become its `led_to`."""
    chains: list[list[LogError]] = []
    for error in exceptions:
        if ranks := _RANK.findall(error.heading):
            error.rank = int("".join(ranks[-1])) if error.rank is None else error.rank
        if not (error.link and chains and chains[-1][-1].line.source == error.line.source):
            chains.append([error])
        elif error.link == "inner":
            chains[-1][-1] = _unwrapped(chains[-1][-1], error)
        else:
            chains[-1].append(error)
    return [_origin(chain) for chain in chains]


def _unwrapped(outer: LogError, inner: LogError) -> LogError:
    """Put an exception of another process or task in the place of the one that quotes it."""
    inner.link, inner.first, inner.heading = outer.link, outer.first, outer.heading
    inner.outer_frames = outer.all_frames
    inner.rank = outer.rank if inner.rank is None else inner.rank
    if outer.fate is not Fate.MENTIONED:
        inner.fate = outer.fate
    return inner


def _origin(chain: list[LogError]) -> LogError:
    kept = [chain[0]]
    in_handler = None
    for error in chain[1:]:
        if error.link == "cause" or _translates(kept[-1], error):
            kept.append(error)
        elif _is_another_way(kept[-1], error):
            kept = [error]
        else:
            if not _cleans_up(_in_handler(kept[-1], error)):
                in_handler = chain[-1]
            break
    while len(kept) > 1 and _SAYS_NOTHING.match(kept[0].title):
        del kept[0]
    origin, *origin.led_to = kept
    for later in origin.led_to:
        origin.outer_frames = [*later.all_frames, *origin.outer_frames]
    origin.first, origin.last = chain[0].first, chain[-1].last
    origin.heading, origin.in_handler = chain[0].heading, in_handler
    origin.rank = next((each.rank for each in (origin, *chain) if each.rank is not None), None)
    origin.fate = _fate(chain)
    return origin


def _fate(chain: list[LogError]) -> Fate:
    """What is said above a chain is said of its first link, but the last link's frames count."""
    if chain[0].fate is Fate.IGNORED:
        return Fate.IGNORED
    return max((error.fate for error in chain), key=lambda fate: fate.value)


def _in_handler(handled: LogError, error: LogError) -> list[Frame]:
    """The frames of the later exception, from the function that caught the earlier one on."""
    if handled.frames:
        catcher = (handled.frames[0].path, handled.frames[0].function)
        for at in reversed(range(len(error.frames))):
            if (error.frames[at].path, error.frames[at].function) == catcher:
                return error.frames[at:]
    return error.frames


def _translates(handled: LogError, error: LogError) -> bool:
    """Whether the handler only raised the same trouble in other words."""
    frames = _in_handler(handled, error)
    if handled.title.partition(": ")[2][:60] in error.title and len(handled.title) > 40:
        return True
    if not frames or (len(frames) == 1 and _RAISES.match(frames[0].code)):
        return True
    is_library = not any(is_users(frame.path) for frame in frames)
    return is_library and not _cleans_up(frames) and bool(_RAISES.match(frames[-1].code))


def _is_another_way(handled: LogError, error: LogError) -> bool:
    """Whether the handler expected the first exception, and failed in what it tried next."""
    frames = _in_handler(handled, error)
    if _cleans_up(frames):
        return False
    if _SAYS_NOTHING.match(handled.title):
        return True
    is_expected = _PROBE.match(handled.title) or len(handled.frames) == 1
    if is_expected and not any(is_users(frame.path) for frame in handled.frames):
        return True
    calls = _calls(frames)
    return bool(_DOWNLOADS.search(calls) or (_PROBE.match(handled.title) and _GETS.search(calls)))


def _cleans_up(frames: list[Frame]) -> bool:
    return bool(_CLEAN_UP.search(_calls(frames[:3])))


def _calls(frames: list[Frame]) -> str:
    """What the handler called: the names in its statement, and the functions below it."""
    statement = re.sub(r"""(["']).*""", "", frames[0].code) if frames else ""
    return " ".join([statement, *(frame.function for frame in frames[1:])])
