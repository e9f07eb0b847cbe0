"""The source of a git revision, of this repository or another. The checkout is only read."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.text import digest
from matrixkit.source.git import GitError, git, in_git

_FULL_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REMOTE = re.compile(r"\w[\w+.-]*://|[^/]+:")
_SUBMODULE_MODE = "160000"
_REFS = ("+HEAD:refs/default", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")


@dataclass(frozen=True)
class Revision:
    # A checkout or a mirror that holds the commit.
    repository: Path
    commit: str
    # The project's folder within the repository, with a trailing `/`.
    prefix: str = ""
    url: str | None = None


def shown_url(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url)


class Repositories:
    """Finds commits in the checkout, or else fetches them into mirrors under `cache`."""

    def __init__(self, root: Path, cache: Path) -> None:
        self._root = root
        self._cache = cache
        self._fetched: set[str] = set()

    def find(self, repo: str | None, ref: str | None) -> Revision:
        if repo is not None:
            url = repo if _REMOTE.match(repo) else str(self._root / os.path.expanduser(repo))
            if not _REMOTE.match(repo) and not os.path.exists(url):
                raise UsageError(f"repo: there is no {repo}", "give a git URL, or a clone's path")
            if found := self._from_mirror(url, ref or "HEAD"):
                return found
            raise UsageError(f"{shown_url(repo)} has no commit {ref!r}", "correct ref")
        assert ref is not None
        if not in_git(self._root):
            raise UsageError(f"{ref!r} cannot be found outside a git checkout", "use a clone")
        prefix = git(self._root, "rev-parse", "--show-prefix").rstrip("\n")
        top = Path(git(self._root, "rev-parse", "--show-toplevel").rstrip("\n"))
        origin = _origin(top)
        if commit := _commit(top, ref) or _commit(top, f"origin/{ref}"):
            return Revision(top, commit, prefix, origin)
        with suppress(MachineError):
            if origin and (found := self._from_mirror(origin, ref)):
                return Revision(found.repository, found.commit, prefix, origin)
        raise UsageError(
            f"neither this clone nor its origin has a commit {ref!r}",
            "check it, or fetch it; in GitHub Actions, check out with fetch-depth: 0",
        )

    def export(self, revision: Revision, folder: Path) -> list[str]:
        """Write its files as a checkout would. Returns the submodules that could not be had."""
        folder.mkdir(parents=True, exist_ok=True)
        tree = f"{revision.commit}:{revision.prefix}"
        with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
            # An index of its own, so that filters such as LFS apply and the user's is not touched.
            env = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": str(folder)}
            env["GIT_DIR"] = git(revision.repository, "rev-parse", "--absolute-git-dir").strip()
            git(folder, "read-tree", "--no-sparse-checkout", tree, env=env)
            git(folder, "checkout-index", "--all", "--force", env=env)
            listed = git(folder, "ls-files", "--stage", "-z", env=env)
        absent = []
        for entry in listed.split("\0"):
            about, _, path = entry.partition("\t")
            if about.startswith(_SUBMODULE_MODE):
                inner = self._submodule(revision, revision.prefix + path, about.split()[1])
                below = self.export(inner, folder / path) if inner else ["."]
                absent += [posixpath.normpath(f"{path}/{each}") for each in below]
        return absent

    def _submodule(self, outer: Revision, path: str, commit: str) -> Revision | None:
        local = outer.repository / path
        if (local / ".git").exists() and _commit(local, commit):
            return Revision(local, commit, url=_origin(local))
        with suppress(GitError, MachineError, StopIteration):
            listed = git(
                outer.repository, "config", "-z", "--blob", f"{outer.commit}:.gitmodules", "-l"
            )
            entries = dict(entry.partition("\n")[::2] for entry in listed.split("\0"))
            name = next(k for k, v in entries.items() if k.endswith(".path") and v == path)
            url = entries.get(name.removesuffix("path") + "url", "")
            if url.startswith(("./", "../")):
                url = _beside(outer.url or str(outer.repository), url)
            return self._from_mirror(url, commit)
        return None

    def _from_mirror(self, url: str, ref: str) -> Revision | None:
        mirror = self._mirror(url)
        name = "refs/default" if ref == "HEAD" else ref
        # Only a full id cannot have moved since the last fetch.
        if url not in self._fetched and not (_FULL_ID.fullmatch(ref) and _commit(mirror, ref)):
            try:
                _fetch(mirror, url, *_REFS)
            except GitError as error:
                raise MachineError(
                    f"cannot fetch {shown_url(url)}: {shown_url(error.problem)}",
                    "check the URL, the network and git's credentials",
                    cause="source",
                ) from None
            self._fetched.add(url)
        if not _commit(mirror, name) and re.fullmatch(rf"{_FULL_ID.pattern}|refs/[\w./-]+", ref):
            # Such as a pull request's, which is on no branch.
            with suppress(GitError):
                _fetch(mirror, url, f"+{ref}:{ref if '/' in ref else f'refs/asked/{ref}'}")
        commit = _commit(mirror, name)
        return Revision(mirror, commit, url=url) if commit else None

    def _mirror(self, url: str) -> Path:
        mirror = self._cache / digest(url)
        if not mirror.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=self._cache))
            git(draft, "init", "--quiet", "--bare", "--template=")
            try:
                draft.rename(mirror)
            except OSError:
                shutil.rmtree(draft)
        return mirror


def write_history(revision: Revision, folder: Path) -> str:
    """A `.git` in `folder` with the commit, its ancestors and their tags: no remote, no credential.

    Returns a name for its content, as the bytes of a pack differ from one time to the next.
    """
    tags = git(revision.repository, "tag", "--merged", revision.commit).split()
    git(folder, "init", "--quiet", "--template=")
    wanted = [revision.commit, *(f"refs/tags/{tag}:refs/tags/{tag}" for tag in tags)]
    options = ("--quiet", "--no-tags", "--update-shallow", "--no-write-fetch-head", "--keep")
    git(folder, "fetch", *options, "--no-auto-gc", "--", str(revision.repository), *wanted)
    (folder / ".git/HEAD").write_text(f"{revision.commit}\n")
    git(folder, "read-tree", f"{revision.commit}:{revision.prefix}")
    return digest(revision.commit, tags)


def _fetch(mirror: Path, url: str, *refs: str) -> None:
    options = ("--quiet", "--prune", "--update-shallow", "--no-write-fetch-head", "--no-auto-gc")
    git(mirror, "fetch", *options, "--", url, *refs, env={"GIT_TERMINAL_PROMPT": "0"})


def _commit(repository: Path, ref: str) -> str | None:
    try:
        return git(
            repository, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}"
        ).strip()
    except GitError:
        return None


def _origin(repository: Path) -> str | None:
    try:
        url = git(repository, "remote", "get-url", "origin").strip()
    except GitError:
        return None
    return url if _REMOTE.match(url) else str(repository / url)


def _beside(base: str, relative: str) -> str:
    """A submodule's URL that is given from its parent's."""
    start = re.match(r"\w[\w+.-]*://[^/]*|[^/]+:|", base)
    assert start
    return start[0] + posixpath.normpath(f"{base[start.end() :]}/{relative}")
