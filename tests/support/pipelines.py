"""Stand-ins for GitLab and Buildkite, in which a child pipeline's scripts really run.

All jobs share one checkout that is never cleaned, as on a self-hosted runner at its worst.
"""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from uuid import UUID

import pytest
import yaml

from matrixkit.cli import main
from matrixkit.cli.commands import ci
from support import quick
from support.checkout import TIMEOUT
from support.webhooks import Server

# The agent's commands that the steps use. Each build keeps what it is sent in a folder.
_AGENT = r"""#!/bin/bash -e
build=$STORE/$BUILDKITE_BUILD_ID
case "$1 $2" in
  "artifact upload") cp "$3" "$build/artifacts" ;;
  "artifact download") cd "$STORE/${6:-$BUILDKITE_BUILD_ID}/artifacts"; cp --parents $3 "$4" ;;
  "meta-data set") echo -n "$4" > "$build/meta-data-$3" ;;
  "step get") cat "$build/$3-$5" ;;
  "annotate --context") { echo "$5"; echo "${6:-$(cat)}"; } > "$build/annotation" ;;
  *) exit 64 ;;
esac
"""


def printed_by_plan(folder, *words, env=None):
    """Run `ci plan` in this process, in no CI but that of `env`. Returns both of its streams."""
    out, err = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.chdir(folder)
        for name in [each for each in os.environ if each.startswith(("CI_", "BUILDKITE"))]:
            patch.delenv(name)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        args = main.parse(["ci", "plan", *words])
        args.quiet = False
        assert ci.plan(args) == 0
    return out.getvalue(), err.getvalue()


def interpolated(value):
    """What `buildkite-agent pipeline upload` makes of it. No variable is meant to be read."""
    if isinstance(value, dict):
        return {interpolated(key): interpolated(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(interpolated, value))

    def replacement(found):
        if found[0] in ("$$", "\\$"):
            return "$"
        return found[0] if found[0] == "\\\\" else found[1] or "<expanded>"

    pattern = r"\\\\|\\\$|\$\$|\$\{\w+:-([^}]*)\}|\$[{A-Za-z]"
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


def gitlab_jobs(document):
    return {name: job for name, job in document.items() if "script" in job}


def gitlab_tags(job):
    """GitLab expands each tag once."""
    values = {k: v["value"] for k, v in job["variables"].items() if isinstance(v, dict)}

    def value(found):
        return values.get(found[1], "<expanded>")

    return [re.sub(r"[$%]\{?(\w+)", value, tag) for tag in job.get("tags", ())]


@dataclass
class Pipeline:
    number: int
    document: dict
    # Its artifacts are under `artifacts`.
    folder: Path
    env: dict
    # By the job's name. None for a job that was lost.
    statuses: dict = field(default_factory=dict)
    log: str = ""

    @property
    def verdict(self):
        [status] = [each for name, each in self.statuses.items() if name.endswith("report")]
        return status

    def report_file(self, name):
        [path] = self.folder.glob(f"artifacts/.matrixkit/ci/*/report/{name}")
        return path

    @property
    def cells(self):
        cells = json.loads(self.report_file("report.json").read_text())["cells"]
        return {cell["id"]: (cell["status"], cell["trend"]) for cell in cells}


class System:
    def __init__(self, checkout, folder, variables):
        quick.starts_run()
        self._checkout = checkout
        self._folder = folder
        self._count = 0
        self.workspace = folder / "work space"
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/matrixkit").symlink_to(Path(sys.executable).with_name("matrixkit"))
        path = os.pathsep.join([str(folder / "bin"), checkout.env["PATH"]])
        self.env = {**checkout.env, **variables, "CI": "true", "PATH": path}

    def plan(self, *words):
        """Run the parent job of a scheduled pipeline."""
        self._count += 1
        folder = self._folder / str(UUID(int=self._count))
        (folder / "artifacts").mkdir(parents=True)
        parent, child = self._variables(self._count)
        text, _ = printed_by_plan(self._checkout.root, "--format", self.FORMAT, *words, env=parent)
        if not self.workspace.exists():
            self._checkout.git("clone", "-q", self._checkout.root, self.workspace)
        self._checkout.git("-C", self.workspace, "pull", "-q")
        return Pipeline(self._count, yaml.safe_load(text), folder, child)

    def _execute(self, pipeline, shell, script, **variables):
        done = subprocess.run(
            [shell, "-ec", script],
            cwd=self.workspace,
            env={**self.env, **pipeline.env, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT,
        )
        pipeline.log += done.stdout.decode(errors="replace")
        return done.returncode

    def _upload(self, paths, target):
        for path in paths:
            if (self.workspace / path).exists():
                subprocess.run(["cp", "-a", "--parents", path, target], cwd=self.workspace)


class GitLab(System):
    FORMAT = "gitlab"

    def _variables(self, number):
        parent = {"CI_JOB_ID": str(number), "CI_PIPELINE_SOURCE": "schedule"}
        parent |= {"CI_COMMIT_REF_NAME": "main", "CI_PIPELINE_ID": f"{number}0"}
        child = {"CI_PIPELINE_SOURCE": "parent_pipeline", "CI_PIPELINE_ID": f"{number}1"}
        child |= {"CI_PIPELINE_URL": f"https://ci.invalid/{number}", "CI_PROJECT_PATH": "repo"}
        return parent, parent | child

    def run(self, pipeline, lose=None, only=""):
        """Run the jobs with `only` in their names. One with `lose` in it leaves no trace."""
        jobs = gitlab_jobs(pipeline.document)
        for stage in pipeline.document["stages"]:
            failed = [n for n, status in pipeline.statuses.items() if status != 0 and n in jobs]
            is_blocked = not all(jobs[name].get("allow_failure") for name in failed)
            for name, job in jobs.items():
                may_start = not is_blocked or job.get("when") == "always"
                if job["stage"] == stage and only in name and may_start:
                    is_lost = lose and lose in name
                    pipeline.statuses[name] = None if is_lost else self._job(pipeline, job)
        return pipeline

    def fail(self, pipeline, part):
        [job] = [job for name, job in gitlab_jobs(pipeline.document).items() if part in name]
        self._job(pipeline, {**job, "script": ["false"]})

    def _job(self, pipeline, job):
        cache = job.get("cache", {})
        stored = self._folder / f"cache-{cache.get('key')}"
        stored.mkdir(exist_ok=True)
        for source in (stored, pipeline.folder / "artifacts"):
            shutil.copytree(source, self.workspace, symlinks=True, dirs_exist_ok=True)
        status = self._execute(pipeline, "bash", "\n".join(job["script"]))
        for script in job.get("after_script", ()):
            self._execute(pipeline, "bash", script, CI_JOB_STATUS="failed" if status else "success")
        if "push" in cache.get("policy", "") and (status == 0 or cache.get("when") == "always"):
            self._upload(cache["paths"], stored)
        artifacts = job.get("artifacts", {})
        if status == 0 or artifacts.get("when") == "always":
            self._upload(artifacts.get("paths", ()), pipeline.folder / "artifacts")
        return status


class Builds(Server):
    """Buildkite's list of a pipeline's builds, which are the folders in `store`."""

    def __init__(self, store):
        super().__init__()
        self._store = store
        self.pull_requests = set()

    def answer(self, path, headers, data):
        url = urlsplit(path)
        if headers["Authorization"] != "Bearer api-token":
            return 401, "{}", {}
        query = parse_qs(url.query)
        if (url.path, query["branch"]) != ("/v2/organizations/org/pipelines/repo/builds", ["main"]):
            return 200, "[]", {}
        [key] = re.findall(r"meta_data\[(.*?)\]", " ".join(query))
        builds = []
        for path in sorted(self._store.glob(f"*/meta-data-{key}"), reverse=True):
            number = UUID(path.parent.name).int
            pull_request = {"id": "7"} if number in self.pull_requests else None
            builds.append({"id": path.parent.name, "number": number, "pull_request": pull_request})
        return 200, json.dumps(builds), {}

    @property
    def env(self):
        slugs = {"BUILDKITE_ORGANIZATION_SLUG": "org", "BUILDKITE_PIPELINE_SLUG": "repo"}
        access = {"BUILDKITE_REST_API_ENDPOINT": self.url, "BUILDKITE_API_TOKEN": "api-token"}
        return {**slugs, **access, "no_proxy": "127.0.0.1"}


class Buildkite(System):
    FORMAT = "buildkite"

    def __init__(self, checkout, folder, variables, builds):
        super().__init__(checkout, folder, {**variables, "STORE": str(folder)})
        self._builds = builds
        (folder / "bin/buildkite-agent").write_text(_AGENT)
        (folder / "bin/buildkite-agent").chmod(0o755)

    def _variables(self, number):
        variables = {"JOB_ID": number, "BUILD_NUMBER": number, "BUILD_ID": UUID(int=number)}
        variables |= {"SOURCE": "schedule", "BRANCH": "main", "PULL_REQUEST": "false"}
        variables["BUILD_URL"] = f"https://ci.invalid/{number}"
        named = {f"BUILDKITE_{name}": str(value) for name, value in variables.items()}
        return named | self._builds.env, named | self._builds.env

    def fail(self, pipeline, part):
        [key] = [step["key"] for step in pipeline.document["steps"] if part in step["label"]]
        (pipeline.folder / f"outcome-{key}").write_text("errored")

    def run(self, pipeline, lose=None, only=""):
        failed = set()
        for step in interpolated(pipeline.document)["steps"]:
            name = step["label"]
            is_blocked = failed & {*step.get("depends_on", ())}
            if only not in name or (is_blocked and not step.get("allow_dependency_failure")):
                continue
            status, outcome = None, "errored"
            if not (lose and lose in name):
                status = self._execute(pipeline, "sh", step["command"])
                outcome = "hard_failed" if status else "passed"
                self._upload(step.get("artifact_paths", ()), pipeline.folder / "artifacts")
            if status != 0 and not step.get("soft_fail"):
                failed.add(step["key"])
            pipeline.statuses[name] = status
            (pipeline.folder / f"outcome-{step['key']}").write_text(outcome)
        return pipeline
