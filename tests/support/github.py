"""A stand-in for GitHub Actions. Script steps really run, each job in folders of its own."""

import io
import json
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import yaml

from support import quick
from support.checkout import TIMEOUT
from support.webhooks import Server

_TOKEN = re.compile(r"'(?:[^']|'')*'|[A-Za-z_][\w.*-]*\(?|&&|\|\||!=|==|[!(),]")
_OPERATORS = {"&&": "and", "||": "or", "!": "not"}


def _look_up(value, path):
    if not path:
        return "" if value is None else value
    if path[0] == "*":
        each = value.values() if isinstance(value, dict) else value or ()
        return [_look_up(item, path[1:]) for item in each]
    return _look_up(value.get(path[0]) if isinstance(value, dict) else None, path[1:])


def evaluate(expression, context):
    def python(token):
        if token[0] == "'":
            return repr(token[1:-1].replace("''", "'"))
        is_path = token[0].isalpha() and not token.endswith("(")
        return f"get({token!r})" if is_path else _OPERATORS.get(token, token)

    functions = {
        "get": lambda path: _look_up(context, path.split(".")),
        "always": lambda: True,
        "cancelled": lambda: False,
        "contains": lambda items, item: item in items,
        "fromJSON": json.loads,
    }
    return eval(" ".join(map(python, _TOKEN.findall(expression))), functions)


def expand(value, context):
    if not isinstance(value, str):
        return value
    if whole := re.fullmatch(r"\$\{\{([^}]*)\}\}", value):
        return evaluate(whole[1], context)
    return re.sub(r"\$\{\{(.*?)\}\}", lambda m: _text(evaluate(m[1], context)), value)


def _text(value):
    return str(value).lower() if isinstance(value, bool) else str(value)


def _should_run(item, context, all_is_well):
    condition = item.get("if", True)
    checks_status = re.search(r"(?:always|cancelled)\(\)", str(condition))
    return (all_is_well or checks_status) and expand(condition, context)


@dataclass
class Job:
    folder: Path
    matrix: dict
    result: str = "success"
    log: str = ""
    steps: dict = field(default_factory=dict)
    path: list = field(default_factory=list)


@dataclass
class Run:
    id: int
    branch: str
    commit: str
    jobs: dict = field(default_factory=dict)
    artifacts: dict = field(default_factory=dict)

    @property
    def results(self):
        return {name: [job.result for job in jobs] for name, jobs in self.jobs.items()}

    @property
    def log(self):
        return "\n".join(job.log for jobs in self.jobs.values() for job in jobs)

    @property
    def cells(self):
        report = json.loads((self.artifacts["matrixkit-report"] / "report.json").read_text())
        return {cell["id"]: cell for cell in report["cells"]}

    @property
    def statuses(self):
        return {name: cell["status"] for name, cell in self.cells.items()}


class Artifacts(Server):
    """GitHub's list of a repository's artifacts, and their archives."""

    def __init__(self):
        super().__init__()
        self.listed = []

    def add(self, name, folder, run_id, branch, *, from_fork=False, expired=False):
        run = {"id": run_id, "head_branch": branch, "repository_id": 1}
        run["head_repository_id"] = 2 if from_fork else 1
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as writer:
            for path in folder.rglob("*"):
                writer.write(path, path.relative_to(folder))
        entry = {"id": len(self.listed), "name": name, "expired": expired, "workflow_run": run}
        self.listed.append([entry, archive.getvalue()])

    def answer(self, path, headers, data):
        url = urlsplit(path)
        if url.path.startswith("/storage/"):
            return 200, self.listed[int(url.path.split("/")[2])][1], {}
        if headers["Authorization"] != "Bearer job-token":
            return 401, "{}", {}
        if archive := re.fullmatch(r"/repos/org/repo/actions/artifacts/(\d+)/zip", url.path):
            return 302, "", {"Location": f"{self.url}/storage/{archive[1]}"}
        if url.path != "/repos/org/repo/actions/artifacts":
            return 404, "{}", {}
        named = [
            entry for entry, _ in self.listed if [entry["name"]] == parse_qs(url.query)["name"]
        ]
        return 200, json.dumps({"artifacts": named}), {}

    @property
    def env(self):
        names = {"GITHUB_API_URL": self.url, "GITHUB_REPOSITORY": "org/repo"}
        return {**names, "no_proxy": "127.0.0.1"}


class GitHub:
    def __init__(self, checkout, folder, artifacts, secrets):
        quick.starts_run()
        self._checkout = checkout
        self._folder = folder
        self._artifacts = artifacts
        self.secrets = secrets
        self._last_id = 100

    def run(self, name, event, payload=None, inputs=None, lose=lambda matrix: False):
        """A shard for which `lose` is true fails without a trace, as when its runner dies."""
        file = self._checkout.root / f".github/workflows/matrixkit-{name}.yml"
        workflow = yaml.safe_load(file.read_text())
        assert event in workflow[True], "no such trigger"
        self._last_id += 1
        git = self._checkout.git
        run = Run(self._last_id, git("branch", "--show-current"), git("rev-parse", "HEAD"))
        github = {"event_name": event, "event": payload, "token": "job-token"}
        github["workflow"] = workflow["name"]
        done = {}
        for job_id, spec in workflow["jobs"].items():
            context = {"github": github, "inputs": inputs, "secrets": self.secrets}
            context["needs"] = needs = {k: v for k, v in done.items() if k in spec.get("needs", ())}
            jobs = run.jobs[job_id] = []
            outputs = {}
            if _should_run(spec, context, all(n["result"] == "success" for n in needs.values())):
                rows = spec.get("strategy", {}).get("matrix", {"include": [{}]})["include"]
                rows = expand(rows, context)
                assert 0 < len(rows) <= 256
                for number, matrix in enumerate(rows):
                    jobs.append(job := Job(self._folder / f"{run.id}-{job_id}-{number}", matrix))
                    if matrix and lose(matrix):
                        job.result = "failure"
                    else:
                        outputs = self._job(run, job, spec, workflow["defaults"]["run"], context)
            results = {job.result for job in jobs}
            done[job_id] = {"result": min(results, default="skipped"), "outputs": outputs}
        return run

    def _job(self, run, job, spec, defaults, context):
        for name in ("workspace", "temp"):
            (job.folder / name).mkdir(parents=True)
        runner = {"temp": str(job.folder / "temp"), "environment": "self-hosted"}
        context = {**context, "matrix": job.matrix, "steps": job.steps, "runner": runner}
        for step in spec["steps"]:
            if not _should_run(step, context, job.result == "success"):
                continue
            if "run" in step:
                worked = self._script(run, job, {**defaults, **step}, context)
            else:
                options = {k: expand(v, context) for k, v in step["with"].items()}
                action = step["uses"].partition("@")[0].removeprefix("actions/").replace("-", "_")
                worked = getattr(self, f"_{action}_step")(run, job, options)
            if not worked and not expand(step.get("continue-on-error"), context):
                job.result = "failure"
        outputs = {name: expand(value, context) for name, value in spec.get("outputs", {}).items()}
        return {name: value for name, value in outputs.items() if not self._is_masked(value)}

    def _is_masked(self, output):
        """The runner masks each trimmed line of a secret, and withholds an output that has one."""
        lines = (line.strip() for secret in self.secrets.values() for line in secret.splitlines())
        return any(line in output for line in lines if line)

    def _script(self, run, job, step, context):
        assert "${{" not in step["run"]
        files = {n: job.folder / n for n in ("GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")}
        for name in ("GITHUB_OUTPUT", "GITHUB_PATH"):
            files[name].write_text("")
        (job.folder / "step.sh").write_text(step["run"])
        is_pull = context["github"]["event_name"] == "pull_request"
        env = {
            **self._checkout.env,
            **self._artifacts.env,
            "CI": "true",
            "GITHUB_ACTIONS": "true",
            "GITHUB_RUN_ID": run.id,
            **files,
            "GITHUB_SERVER_URL": "https://github.invalid",
            "GITHUB_EVENT_NAME": context["github"]["event_name"],
            "GITHUB_WORKFLOW": context["github"]["workflow"],
            "GITHUB_BASE_REF": "main" if is_pull else "",
            "GITHUB_REF_NAME": "1/merge" if is_pull else run.branch,
            "RUNNER_TEMP": job.folder / "temp",
            "PATH": os.pathsep.join([*job.path, self._checkout.env["PATH"]]),
            **{name: expand(value, context) for name, value in step.get("env", {}).items()},
        }
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", job.folder / "step.sh"],
            cwd=job.folder / "workspace" / expand(step.get("working-directory", "."), context),
            env={name: _text(value) for name, value in env.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT,
        )
        job.log += f"--- {step['name']}: {done.returncode}\n{done.stdout.decode(errors='replace')}"
        job.path[:0] = files["GITHUB_PATH"].read_text().splitlines()
        lines = files["GITHUB_OUTPUT"].read_text().splitlines()
        job.steps[step.get("id")] = {"outputs": dict(line.split("=", 1) for line in lines)}
        return done.returncode == 0

    def _checkout_step(self, run, job, options):
        depth = [] if options.get("fetch-depth") == 0 else ["--depth=1"]
        source = self._checkout.root.as_uri()
        self._checkout.git("clone", "-q", *depth, source, job.folder / "workspace")
        return True

    def _upload_artifact_step(self, run, job, options):
        name, source = options["name"], Path(options["path"])
        assert name not in run.artifacts
        assert not re.search(r'[\\/":<>|*?]', name)
        if not source.is_dir() or any(
            re.search(r'[":<>|*?\r\n]', p.name) for p in source.rglob("*")
        ):
            return False
        run.artifacts[name] = shutil.copytree(source, self._folder / f"{run.id}-artifacts" / name)
        self._artifacts.add(name, source, run.id, run.branch)
        return True

    def _download_artifact_step(self, run, job, options):
        names = [
            n for n in run.artifacts if fnmatchcase(n, options.get("name") or options["pattern"])
        ]
        for name in names:
            # A lone artifact gets no folder of its own.
            shutil.copytree(run.artifacts[name], Path(options["path"], name * (len(names) > 1)))
        return bool(names) or "pattern" in options
