"""The source of the work tree, or of a commit of any repository. The checkout is only read."""

from __future__ import annotations

import io
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.text import digest
from matrixkit.source.differences import LINK, SUBMODULE, Content, Differences, frozen_differences
from matrixkit.source.frozen import Files, freeze
from matrixkit.source.git import (
    GitError,
    find_commit,
    git,
    git_bytes,
    git_line,
    git_list,
    in_git,
    private_index,
)
from matrixkit.source.listing import Listing

_FULL_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_REMOTE = re.compile(r"\w[\w+.-]*://|[^/]+:")
_REFS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
_FETCH = ("fetch", "--quiet", "--update-shallow", "--no-write-fetch-head", "--no-auto-gc")


@dataclass(frozen=True)
class Revision:
    # A checkout or a mirror that holds the commit.
    repository: Path
    commit: str
    # The project's folder within the repository, with a trailing `/`.
    prefix: str = ""
    url: str | None = None


def without_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url)


class Repositories:
    """Finds commits in the checkout, or else fetches them into mirrors under `cache`."""

    def __init__(self, root: Path, cache: Path) -> None:
        self._root = root
        self._cache = cache
        self._fetched: set[tuple[str, ...]] = set()

    def find(self, repo: str | None, ref: str | None) -> Revision:
        if repo is not None:
            url = repo if _REMOTE.match(repo) else str(self._root / os.path.expanduser(repo))
            if not _REMOTE.match(repo) and not os.path.exists(url):
                raise UsageError(f"repo: there is no {repo}", "give a git URL, or a clone's path")
            if found := self._from_mirror(url, ref or "HEAD"):
                return found
            raise UsageError(f"{without_login(repo)} has no commit {ref!r}", "correct ref")
        assert ref is not None
        if not in_git(self._root):
            raise UsageError(f"{ref!r} cannot be found outside a git checkout", "use a clone")
        prefix = git(self._root, "rev-parse", "--show-prefix").rstrip("\n")
        top = Path(git(self._root, "rev-parse", "--show-toplevel").rstrip("\n"))
        origin = _origin(top)
        if commit := find_commit(top, ref) or find_commit(top, f"origin/{ref}"):
            return Revision(top, commit, prefix, origin)
        problem = f"this clone has no commit {ref!r}"
        if origin:
            # In `HEAD~2`, HEAD is this clone's, even if only the origin has its ancestors.
            name, steps = _split_ref(ref)
            asked = (find_commit(top, name) or name.removeprefix("origin/")) + steps
            try:
                if found := self._from_mirror(origin, asked):
                    return Revision(found.repository, found.commit, prefix, origin)
                problem = f"neither this clone nor its origin has a commit {ref!r}"
            except MachineError as error:
                problem += f", and git {error.problem}"
        raise UsageError(
            problem, "check it, or fetch it; in GitHub Actions, check out with fetch-depth: 0"
        )

    def deepened(self, revision: Revision) -> Revision:
        """Add the ancestors and tags that a shallow clone lacks, if its origin can give them."""
        is_shallow = ("rev-parse", "--is-shallow-repository")
        if revision.url and git(revision.repository, *is_shallow).strip() == "true":
            with suppress(MachineError):
                if found := self._from_mirror(revision.url, revision.commit):
                    return replace(revision, repository=found.repository)
        return revision

    def export(
        self, revision: Revision, folder: Path, converted: Collection[str] | None = None
    ) -> list[str]:
        """Write its files as a checkout would. Returns the submodules that could not be had.

        With `converted`, all other files are as git stores them, whatever its settings here.
        """
        folder.mkdir(parents=True, exist_ok=True)
        tree = _tree(revision)
        with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
            # An index of its own, so that filters such as LFS apply and the user's is not touched.
            env = {**private_index(Path(scratch, "index")), "GIT_WORK_TREE": str(folder)}
            env["GIT_DIR"] = git(revision.repository, "rev-parse", "--absolute-git-dir").strip()
            git(folder, "read-tree", "--no-sparse-checkout", tree, env=env)
            git(folder, "checkout-index", "--all", "--force", env=env)
            entries = git_list(folder, "ls-files", "--stage", "-z", env=env)
        absent, blobs = [], {}
        for entry in entries:
            about, _, path = entry.partition("\t")
            mode, object_id, _ = about.split()
            if mode == SUBMODULE:
                inner = self._submodule(revision, revision.prefix + path, object_id)
                if inner is None:
                    absent.append(path)
                    continue
                below = self.export(inner, folder / path, _relative_to(path, converted))
                absent += [f"{path}/{each}" for each in below]
            elif converted is not None and path not in converted and mode != LINK:
                blobs[folder / path] = object_id
        _undo_conversions(revision.repository, blobs)
        return absent

    def _submodule(self, outer: Revision, path: str, commit: str) -> Revision | None:
        local = outer.repository / path
        if (local / ".git").exists() and find_commit(local, commit):
            return Revision(local, commit, url=_origin(local))
        with suppress(GitError, MachineError, StopIteration):
            gitmodules = f"{outer.commit}:.gitmodules"
            listed = git(outer.repository, "config", "-z", "--blob", gitmodules, "-l")
            entries = dict(entry.partition("\n")[::2] for entry in listed.split("\0"))
            name = next(k for k, v in entries.items() if k.endswith(".path") and v == path)
            url = entries.get(name.removesuffix("path") + "url", "")
            if url.startswith(("./", "../")):
                url = _join_url(outer.url or str(outer.repository), url)
            # As in git itself, a remote repository may not name this machine's folders.
            if not _is_local(url) or _is_local(outer.url or ""):
                return self._from_mirror(url, commit)
        return None

    def _from_mirror(self, url: str, ref: str) -> Revision | None:
        mirror = self._mirror(url)
        name, steps = _split_ref(ref)
        is_id = bool(_FULL_ID.fullmatch(name))
        kept = "refs/default" if name == "HEAD" else name
        # Only a full id cannot have moved since the last fetch.
        if not (is_id and find_commit(mirror, name)):
            self._fetch(mirror, url, *_REFS)
        if name == "HEAD":
            self._fetch(mirror, url, f"+HEAD:{kept}")
        elif (is_id and not find_commit(mirror, name)) or re.fullmatch(r"refs/[\w./-]+", name):
            # Such as a pull request's, which is on no branch.
            target = f"refs/asked/{name}" if is_id else name
            try:
                self._fetch(mirror, url, f"+{name}:{target}")
            except MachineError:
                return None
        commit = find_commit(mirror, kept + steps)
        return Revision(mirror, commit, url=url) if commit else None

    def _fetch(self, mirror: Path, url: str, *refs: str) -> None:
        from filelock import FileLock

        if (url, *refs) in self._fetched:
            return
        command = (*_FETCH, "--prune", "--", url, *refs)
        try:
            # Two runs that move one ref at once would fail.
            with FileLock(mirror / "turn"):
                git(mirror, *command, env={"GIT_TERMINAL_PROMPT": "0"})
        except GitError as error:
            raise MachineError(
                f"cannot fetch {without_login(url)}: {without_login(error.problem)}",
                "check the URL, the network and git's credentials",
                cause="source",
            ) from None
        self._fetched.add((url, *refs))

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


def _relative_to(folder: str, paths: Collection[str] | None) -> set[str] | None:
    if paths is None:
        return None
    return {path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")}


def _undo_conversions(repository: Path, blobs: Mapping[Path, str]) -> None:
    """Give each file its blob's very bytes."""
    wrong = {path: blob for path, blob in blobs.items() if not Content.on_disk(path).is_blob(blob)}
    if not wrong:
        return
    output = git_bytes(repository, "cat-file", "--batch", stdin="\n".join(wrong.values()))
    answers = io.BytesIO(output)
    for path in wrong:
        size = int(answers.readline().split()[-1])
        path.write_bytes(answers.read(size))
        answers.readline()


def write_history(revision: Revision, folder: Path) -> str:
    """Write a `.git` with the commit, its ancestors and their tags: no remote, no credential.

    Returns a name for its content, as the bytes of a pack differ from one time to the next.
    """
    source, tree = revision.repository, _tree(revision)
    list_refs = ("for-each-ref", "--format=%(objectname):%(refname)")
    listed = git(source, *list_refs, "--merged", revision.commit, "refs/tags")
    # The cell's git may be older than this one.
    env = {"GIT_DEFAULT_REF_FORMAT": "files", **private_index(folder / ".git/index")}
    env["GIT_DEFAULT_HASH"] = "sha1" if len(revision.commit) == 40 else "sha256"
    git(folder, "init", "--quiet", "--template=", env=env)
    tags = (line.partition(":")[2] for line in listed.split())
    wanted = [revision.commit, *(f"{tag}:{tag}" for tag in tags)]
    git(folder, *_FETCH, "--no-tags", "--keep", "--", str(source), *wanted, env=env)
    (folder / ".git/HEAD").write_text(f"{revision.commit}\n")
    git(folder, "read-tree", tree, env=env)
    if revision.prefix:
        # The project's folder stands for the whole tree, or git would call the workspace dirty.
        git(folder, "replace", f"{revision.commit}^{{tree}}", tree, env=env)
    return digest(revision.commit, listed, git(folder, "rev-list", "--count", "HEAD"))


def _tree(revision: Revision) -> str:
    name = f"{revision.commit}:{revision.prefix}"
    if tree := git_line(revision.repository, "rev-parse", "--verify", name):
        return tree
    raise UsageError(
        f"the commit {revision.commit:.12} lacks the project's folder {revision.prefix}",
        "commit the folder, or name a later commit",
    )


def _split_ref(ref: str) -> tuple[str, str]:
    """Split a ref such as `main~2` into a name and the steps back from it."""
    name = re.split(r"[~^]", ref)[0]
    return name, ref.removeprefix(name)


def _is_local(url: str) -> bool:
    return url.startswith("file:") or not _REMOTE.match(url)


def _origin(repository: Path) -> str | None:
    url = git_line(repository, "remote", "get-url", "origin")
    return url if url is None or _REMOTE.match(url) else str(repository / url)


def _join_url(base: str, relative: str) -> str:
    """Resolve a submodule's URL that is relative to its parent's."""
    start = re.match(r"\w[\w+.-]*://[^/]*|[^/]+:|", base)
    assert start
    return start[0] + posixpath.normpath(f"{base[start.end() :]}/{relative}")


@dataclass(frozen=True)
class Tree:
    files: Files
    commit: str | None
    # Works out how it differs from the commit, which takes a look at every file.
    differences: Callable[[], Differences] = Differences
    absent_submodules: tuple[str, ...] = ()


def work_tree(
    listing: Listing, commit: str | None, progress: Callable[[str], None] | None = None
) -> Tree:
    files = freeze(listing, progress=progress)
    return Tree(files, commit, partial(frozen_differences, listing.root, files, commit))


def tree_at(
    repositories: Repositories,
    revision: Revision | None,
    alter: Callable[[Path], Differences] = lambda _: Differences(),
    converted: Collection[str] | None = None,
) -> Tree:
    """Export and freeze a revision. `alter` may change the exported folder, and says how."""
    with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
        folder = Path(scratch)
        absent = repositories.export(revision, folder, converted) if revision else []
        differences = alter(folder)
        files = freeze(_everything_in(folder))
    return Tree(files, revision.commit if revision else None, lambda: differences, tuple(absent))


def with_history(files: Files, revision: Revision) -> Files:
    with tempfile.TemporaryDirectory(prefix="matrixkit-") as scratch:
        name = write_history(revision, Path(scratch))
        both = freeze(_everything_in(Path(scratch)), onto=files)
    return replace(both, identity=f"{files.digest}+{name}")


def _everything_in(root: Path) -> Listing:
    files, empty = [], []
    for folder, subfolders, names in os.walk(root):
        for path in (Path(folder, name) for name in (*subfolders, *names)):
            relative = path.relative_to(root).as_posix()
            if path.is_symlink() or path.is_file():
                files.append(relative)
            elif not os.listdir(path):
                empty.append(relative)
    return Listing(root, tuple(sorted(files)), tuple(sorted(empty)))
