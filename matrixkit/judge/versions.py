"""Whether an attempt ran with the versions that `packages` and `python` name."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

from msgspec.structs import replace

from matrixkit.judge.environments import Environment, Installed
from matrixkit.model import python_version, requirements
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import Settings
from matrixkit.model.text import one_line, some

_MOST_NAMED = 3
_KEEP_THEM = (
    "packages are installed after set-up, so move the cell's own installs into setup; "
    "for tox, Nox or uv run --with, name the version there too"
)
_UNSEEN = "no Python of the cell said which environment it used"
_LET_IT_BE_SEEN = "start Python without -S or env -i, and leave PYTHONPATH and HOME in place"
_STARTS_PYTHON = re.compile(r"\b(?:python[\d.]*(?! +(?:-V|--version))|pytest)(?: |$)", re.MULTILINE)


def checks_versions(settings: Settings) -> bool:
    return any(settings.packages) or python_version.is_version(settings.python or "")


def judge_versions(
    outcome: Outcome,
    settings: Settings,
    noted: Sequence[Environment],
    probed: Sequence[Environment] | None,
) -> Outcome:
    """`noted` are from the hooks, and `probed` from the end of the attempt."""
    if outcome.status not in (Status.PASSED, Status.SKIPPED, Status.FAILED):
        return outcome
    if other := _other_python(settings.python or "", noted):
        fix = "remove python, or have the image and the cell's commands use that version"
        return _failed(outcome, "python", other, fix)
    is_from_image = settings.in_container and python_version.is_version(settings.python or "")
    if is_from_image and not noted and _starts_python(settings) and outcome.status.is_pass:
        reason = f"cannot tell whether it ran with Python {settings.python}: {_UNSEEN}"
        return _failed(outcome, "python", reason, _LET_IT_BE_SEEN)
    if not any(settings.packages):
        return outcome
    wanted = requirements.at_commits(settings.packages, settings.url_constraints)
    problems = list(dict.fromkeys(_problems(wanted, [*noted, *(probed or ())])))
    if problems:
        return _failed(outcome, "packages", some(problems, _MOST_NAMED), _KEEP_THEM)
    doubt = _doubt(settings, noted, probed)
    if doubt and outcome.status is not Status.FAILED:
        reason = f"cannot tell whether it ran with {some(wanted, _MOST_NAMED)}: {doubt}"
        return _failed(outcome, "packages", reason, _LET_IT_BE_SEEN)
    return outcome


def _failed(outcome: Outcome, cause: str, problem: str, fix: str) -> Outcome:
    problem = one_line(problem, 600)
    reason = problem
    if outcome.status is Status.FAILED and outcome.reason:
        reason += f"; it also failed: {outcome.reason}"
    return replace(
        outcome, status=Status.FAILED, cause=cause, reason=reason, detail=problem, fix=fix
    )


def _other_python(wanted: str, noted: Sequence[Environment]) -> str | None:
    if not python_version.is_version(wanted):
        return None
    used = [each for each in noted if each.was_used]
    others = [each for each in used if not python_version.satisfies(each.python, wanted)]
    for each in others:
        # Some program of the system, such as lsb_release, may have a Python of its own.
        if each.role == "script" or len(others) == len(used):
            return f"wanted Python {wanted}, found {each.python} in {_place(each)}"
    return None


def _problems(wanted: Sequence[str], environments: Sequence[Environment]) -> Iterator[str]:
    counted = [each for each in environments if each.role not in ("tool", "unreadable")]
    # A program that the cell only calls, such as a linter, need not have the package. It is
    # enough that something did run with it.
    ran = [each for each in counted if each.role != "installed"]
    for environment in counted:
        for name, text in _applicable(wanted, environment).items():
            copies = environment.copies_of(name)
            for copy in copies:
                if not _fulfils(copy, text):
                    found = f"{name} {copy.version}{_origin_shown(copy, text)}"
                    yield f"wanted {text}, found {found} in {_place(environment)}"
            is_needed = environment.role in ("script", "installed")
            if not copies and (is_needed or not any(each.copies_of(name) for each in ran)):
                yield f"wanted {text}, found no {name} in {_place(environment)}"


def _doubt(
    settings: Settings, noted: Sequence[Environment], probed: Sequence[Environment] | None
) -> str | None:
    if probed is None:
        return "its Python did not list its packages at the end"
    if any(each.was_used for each in noted):
        return None
    if unreadable := [each for each in probed if each.role == "unreadable"]:
        return f"{_place(unreadable[0])} does not start"
    if not probed:
        return "it has no environment that got them"
    is_seen = noted or any(each.role == "unwatched" for each in probed)
    return _UNSEEN if _starts_python(settings) and not is_seen else None


def _starts_python(settings: Settings) -> bool:
    text = "\n".join(command for script in settings.main_scripts for command in script)
    return settings.shell == "python" or bool(_STARTS_PYTHON.search(text))


def _applicable(wanted: Sequence[str], environment: Environment) -> dict[str, str]:
    """By name, the last requirement whose marker holds there."""
    found = {}
    for text in wanted:
        marker = requirements.parse(text).marker
        if marker is None or marker.evaluate(environment.markers):
            found[requirements.name_of(text)] = text
    return found


def _fulfils(copy: Installed, text: str) -> bool:
    requirement = requirements.parse(text)
    if requirement.url:
        return _comparable(requirement.url) in map(_comparable, _urls_of(copy))
    try:
        return requirement.specifier.contains(copy.version, prereleases=True)
    except ValueError:
        return False


def _urls_of(copy: Installed) -> list[str]:
    """List the ways to write the URL that it was installed from."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        origin = json.loads(copy.origin)
        if "vcs_info" not in origin:
            return [origin["url"]]
        vcs = origin["vcs_info"]
        url = f"{vcs['vcs']}+{origin['url']}"
        asked = vcs.get("requested_revision")
        return [f"{url}@{asked}" if asked else url, f"{url}@{vcs['commit_id']}"]
    return []


def _comparable(url: str) -> str:
    """Leave out what installers write in their own ways."""
    return re.sub(r"(?<=://)[^/]*@|\.git(?=@|$)|/$", "", unquote(url.partition("#")[0]))


def _origin_shown(copy: Installed, text: str) -> str:
    if not requirements.parse(text).url:
        return ""
    urls = _urls_of(copy)
    return f" from {_comparable(urls[-1]) if urls else 'an index'}"


def _place(environment: Environment) -> str:
    if environment.in_slot == "venv":
        return "the cell's virtual environment"
    return environment.in_slot or environment.prefix
