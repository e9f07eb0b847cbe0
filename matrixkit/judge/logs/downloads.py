"""Finding the outage behind an error that only says that something could not be had."""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line
from matrixkit.judge.logs.outages import ANSWERED, hosts_in, outage_cause, trouble_in

_NO_VERSIONS = re.compile(r"satisfies the requirement ([\w.-]+).*\(from versions: (?:none)?\)")
# pip warns before each new try. After any but the last warning, the index may have answered.
_LAST_TRY = re.compile(r"Retry\(total=0\b|Could not fetch URL")
_NO_PACKAGE = re.compile(r"Unable to locate package|has no installation candidate")
_APT_FAILED, _APT_FETCHED = re.compile(r" *Err:\d"), re.compile(r" *(?:Hit|Get):\d")
_GAVE_UP = re.compile(
    r"(?i)giving up|gave up|after \d+ (?:attempts|retries|tries)|max(?:imum)? retries"
    r"|(?:failed|unable|could not|couldn't)(?: to)? (?:download|fetch|clone|pull|retrieve)"
    r"|download(?:ing)? (?:\S+ )?failed|retries exhausted|all \d* ?attempts failed"
    r"|error (?:while )?(?:downloading|fetching)"
)
_NOT_THERE = re.compile(
    r"(?i)(?:can't|cannot|could not|couldn't|unable to|failed to) (?:load|find|get|reach)"
    r"|not available|unavailable"
)
_FILE_OR_MODULE = re.compile(
    r"(?:named '|Resource |model ')(\w+)|([\w-]{3,})(?:\.\w+)*['\"]?(?:$|: )"
)
_ABOUT_A_DOWNLOAD = re.compile(
    r"(?i)download|fetch|clon(?:e|ing)|^\++ |^--\d{4}-|^(?:Resolving|Connecting to|Err:\d)"
    r"|Looking in|% Total|request|\bGET\b|pulling|install|loading|requirement|copying"
)
_OF_THE_NETWORK = re.compile(
    r"(?:urllib|requests|http|aiohttp|socket|ssl|openai|Connection|OSError|URLError|HTTPError)"
    r"|TimeoutError: (?:\[Errno|timed out|The \w+ operation)"
)
_ANOTHER_ERROR = re.compile(r"[\w.]+(?:Error|Timeout): ")
_MOST_WORK = 8
_MOST_LINES_BACK = 60


def context_of(error: LogError, lines: Sequence[Line]) -> str:
    """Gather what shows who was being asked: the frames, and the lines above that say so."""
    frames = [f"{each.path} {each.function} {each.code}" for each in error.all_frames[-60:]]
    is_of_network = error.fate is Fate.MENTIONED or _OF_THE_NETWORK.match(error.title)
    if not is_of_network or any(hosts_in(each.message) for each in error.chain):
        return "\n".join(frames)
    said: list[str] = []
    for line in reversed(lines[max(0, error.first - 8) : error.first]):
        if _ANOTHER_ERROR.match(line.text):
            break
        if _ABOUT_A_DOWNLOAD.search(line.text):
            said.insert(0, line.text[:400])
    return "\n".join([*said, *frames])


def outage_behind(error: LogError, lines: Sequence[Line]) -> tuple[LogError, str] | None:
    """Return the line that tells of the outage, and its cause."""
    above = lines[max(0, error.first - _MOST_LINES_BACK) : error.first]
    for line in reversed(_suspects(error, above)):
        outage = LogError(line, Fate.MENTIONED, len(line.text) - len(line.text.lstrip()))
        context = f"{context_of(outage, lines)}\n{error.title}"
        if cause := outage_cause(line.text, context):
            return outage, cause
    return None


def _suspects(error: LogError, above: Sequence[Line]) -> Sequence[Line]:
    title = error.message if error.title.endswith(":") else error.title
    if package := _NO_VERSIONS.search(title):
        name = re.sub(r"[-_.]+", "-", package[1]).lower()
        last_tries = [line for line in above if _LAST_TRY.search(line.text)]
        return [line for line in last_tries if f"/{name}/" in line.text.lower()]
    if _NO_PACKAGE.search(title):
        failed = sum(bool(_APT_FAILED.match(line.text)) for line in above)
        fetched = sum(bool(_APT_FETCHED.match(line.text)) for line in above)
        return above if failed >= fetched else []
    if phrases.BUG.match(title) or ANSWERED.search(title):
        return []
    recent = _since_last_work(above)
    if _GAVE_UP.search(title) and not re.search(r"\b40[134]\b|[Nn]ot [Ff]ound", title):
        return recent
    if _NOT_THERE.search(title) and not phrases.MISSING.search(title):
        # Only if nothing came between. After a retry, the other side may have answered.
        said = [line for line in recent if line.text[:1] != " "][-1:]
        return [line for line in said if not _may_be_tried_again(line.text)]
    if phrases.MISSING.search(title):
        names = ["".join(name) for name in _FILE_OR_MODULE.findall(title.partition(":")[2])]
        earlier = "\n".join(line.text for line in above if _ABOUT_A_DOWNLOAD.search(line.text))
        if any(name in earlier for name in names if name not in ("directory", "found", "open")):
            return [line for line in recent if not _may_be_tried_again(line.text)]
    return []


def _may_be_tried_again(text: str) -> bool:
    return bool(phrases.RETRY.search(text)) and not _LAST_TRY.search(text)


def _since_last_work(lines: Sequence[Line]) -> Sequence[Line]:
    work = 0
    for at in reversed(range(len(lines))):
        text = lines[at].text
        work += phrases.work_shown_by(text)
        is_recovery = phrases.RECOVERY.search(text) and not _GAVE_UP.search(text)
        is_work = phrases.PROGRESS.search(text) or is_recovery
        if (is_work or work > _MOST_WORK) and not trouble_in(text):
            return lines[at + 1 :]
    return lines
