"""One workflow: a plan job, shards on their runners, and a report job that gives the verdict.

With a registry, a prepare job builds the snapshots before the shards start.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Sequence

from matrixkit.ci.jobs import cells_to_push
from matrixkit.ci.location import Location
from matrixkit.ci.scripts import Scripts
from matrixkit.ci.yaml_text import YamlMap
from matrixkit.config.ci import OVERHEAD_MINUTES, Workflow
from matrixkit.config.include import FilePattern
from matrixkit.model.errors import UsageError
from matrixkit.model.package_notes import has_package_step
from matrixkit.plan.project import Project
from matrixkit.prepare.host_environment import HUB_TOKEN

CHECKOUT = "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1"
CACHE = "actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9"
UPLOAD = "actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a"
DOWNLOAD = "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c"
RELEASES = {CHECKOUT: "v7.0.1", CACHE: "v6.1.0", UPLOAD: "v7.0.1", DOWNLOAD: "v8.0.1"}

_WORK = "${{ runner.temp }}/matrixkit"
_NOT_DRAFT = "!github.event.pull_request.draft"
_JOBS = "needs.plan.outputs.jobs"
# To GitHub an empty matrix is an error.
_HAS_JOBS = (f"{_JOBS} != ''", f"{_JOBS} != 'none'")
_NOT_PULL_REQUEST = "github.event_name != 'pull_request'"
_WAS_READ = "steps.report.outputs.read == 'true'"
# A hosted job is ended after six hours, whatever its own limit.
_MAX_HOSTED_MINUTES = 360 - OVERHEAD_MINUTES


class WorkflowWriter:
    def __init__(self, project: Project, workflow: Workflow, install: Sequence[str]) -> None:
        """`install` is commands."""
        self._install = install
        self._project = project
        self._workflow = workflow
        location = Location.of(project)
        self._folder = location.folder
        self._scripts = Scripts(workflow, location.config)
        self._scope = location.suffix
        self.slug = f"matrixkit-{workflow.name}{self._scope}"
        # By hand, any cell can be named.
        self._cells = project.altered(project.cells, (), workflow.runtime)
        self._pushed = cells_to_push(project, self._cells)
        # What a pull request builds must never reach another run, so it has no prepare job.
        self._prepares = bool(self._pushed) and workflow.by_hand

    def document(self) -> YamlMap:
        workflow = self._workflow
        folder = {} if self._folder == "." else {"working-directory": self._folder}
        prepare = {"prepare": self._prepare()} if self._prepares else {}
        jobs = {"plan": self._plan(), **prepare, "shards": self._shards(), "report": self._report()}
        return {
            "name": f"matrixkit {workflow.name}{self._scope}",
            "on": self._triggers(),
            "permissions": {},
            "concurrency": {
                "group": self.slug + "-${{ github.event_name }}-"
                "${{ github.event_name == 'workflow_dispatch' && github.run_id || github.ref }}",
                "cancel-in-progress": self._cancels_in_progress(),
            },
            "defaults": {"run": {"shell": "bash", **folder}},
            "jobs": jobs,
        }

    def _cancels_in_progress(self) -> bool | str:
        workflow = self._workflow
        if not (workflow.cancel and (workflow.pull_request or workflow.push)):
            return False
        return "${{ github.event_name != 'schedule' }}" if workflow.schedule else True

    @property
    def _caches(self) -> list[str]:
        """The caches that a pull request's label clears."""
        names = {name for cell in self._project.cells.values() for name in cell.settings.caches}
        return sorted(names) if self._workflow.pull_request else []

    @property
    def _history(self) -> str | None:
        """The history artifact's name."""
        source = self._workflow.history_source(self._project.config.ci)
        return f"matrixkit-history-{source.name}{self._scope}" if source else None

    @property
    def _blames(self) -> bool:
        return bool(self._workflow.blame and self._workflow.by_hand and self._history)

    def _triggers(self) -> YamlMap:
        workflow = self._workflow
        triggers: YamlMap = {}
        if workflow.schedule:
            triggers["schedule"] = [{"cron": each} for each in workflow.schedule]
        if workflow.push:
            triggers["push"] = {"branches": list(workflow.push)}
        if workflow.pull_request:
            # Any label runs it: a skipped job would pass a required check that had failed.
            types = ["opened", "synchronize", "reopened", "ready_for_review"]
            triggers["pull_request"] = {"types": types + (["labeled"] if self._caches else [])}
        if workflow.by_hand:
            about = "Cells to run, such as suite/*, with spaces between. Empty: the usual ones"
            patterns = {"description": about, "type": "string", "required": False}
            triggers["workflow_dispatch"] = {"inputs": {"patterns": patterns}}
        return triggers

    def _plan(self) -> YamlMap:
        steps = self._setup_steps()
        permissions = {"contents": "read"}
        if self._history:
            permissions["actions"] = "read"
            script = self._scripts.fetch_history(self._history)
            token = {"GH_TOKEN": "${{ github.token }}"}
            steps.append(_script("Fetch the last run's results", script, token))
        steps.append({**_script("Plan", self._scripts.plan(), self._selection_env()), "id": "plan"})
        steps.append(_upload("Keep the plan", "matrixkit-plan", "plan"))
        return {
            "name": "plan",
            **({"if": _expression(_NOT_DRAFT)} if self._workflow.pull_request else {}),
            "runs-on": list(self._workflow.report_runner),
            "timeout-minutes": 2 * OVERHEAD_MINUTES,
            "permissions": permissions,
            "outputs": {"jobs": "${{ steps.plan.outputs.jobs }}"},
            "steps": steps,
        }

    def _prepare(self) -> YamlMap:
        workflow, scripts = self._workflow, self._scripts
        named: set[str] = set()
        for settings in (cell.settings for cell in self._pushed):
            named.update(name for step in settings.setup for name in step.secrets)
            named.update(settings.secrets if has_package_step(settings) else ())
        variables = self._selection_env() | _secrets(sorted(named))
        cleaning = _script("Clean up", scripts.clean()) | {"continue-on-error": True}
        conditions = [_NOT_PULL_REQUEST] if workflow.pull_request else []
        return {
            "name": "prepare",
            "needs": "plan",
            "if": _expression(*conditions, *_HAS_JOBS),
            "runs-on": list(workflow.report_runner),
            "timeout-minutes": workflow.prepare_job_minutes,
            # The shards can build their own snapshots.
            "continue-on-error": True,
            "permissions": self._permissions(pushes=True),
            "steps": [
                *self._setup_steps(),
                *self._prepare_steps(),
                _script("Build and push the snapshots", scripts.push_snapshots(), variables),
                _always(cleaning),
            ],
        }

    def _prepare_steps(self) -> list[YamlMap]:
        if not self._workflow.prepare:
            return []
        return [_script("Prepare", self._scripts.prepare(), _secrets(self._workflow.secrets))]

    def _permissions(self, *, pushes: bool) -> YamlMap:
        """For a job that uses the registry. GitHub's own takes the job's token."""
        permissions = {"contents": "read"}
        if self._pushed and str(self._project.config.registry).lower().startswith("ghcr.io/"):
            permissions["packages"] = "write" if pushes else "read"
        return permissions

    def _shards(self) -> YamlMap:
        workflow, scripts = self._workflow, self._scripts
        minutes = workflow.minutes(blames=self._blames)
        steps = self._setup_steps(all_commits=self._blames)
        steps.append(_download("Fetch the plan", "plan", name="matrixkit-plan"))
        if workflow.hub_cache:
            steps.append(self._hub_cache())
        steps += self._prepare_steps()
        run = scripts.run(self._caches, blames=self._blames, is_prepared=self._prepares)
        running = _script("Run the cells", run, self._shard_env())
        # The step's limit comes before the job's, so that what has finished is still uploaded.
        running["timeout-minutes"] = self._step_limit(minutes)
        running["continue-on-error"] = "${{ !matrix.decisive }}"
        keeping = _upload("Keep the record", "matrixkit-shard-${{ matrix.number }}", "record")
        optional = {"continue-on-error": True}
        renaming = _script("Rename files that an artifact cannot hold", scripts.rename()) | optional
        cleaning = _script("Clean up", scripts.clean()) | optional
        # Without this, a prepare job that failed or was skipped would stop them.
        conditions = ["!cancelled()", "needs.plan.result == 'success'"] if self._prepares else []
        has_pods = any(cell.settings.kubernetes for cell in self._pushed)
        return {
            "name": "shard ${{ matrix.shard }} on ${{ join(matrix.runs_on, ', ') }}",
            "needs": ["plan", "prepare"] if self._prepares else "plan",
            "if": _expression(*conditions, *_HAS_JOBS),
            "strategy": {
                "fail-fast": False,
                "matrix": {"include": _expression(f"fromJSON(fromJSON({_JOBS}))")},
            },
            "runs-on": "${{ matrix.runs_on }}",
            "timeout-minutes": minutes + OVERHEAD_MINUTES,
            "permissions": self._permissions(pushes=has_pods and not workflow.pull_request),
            "steps": [*steps, running, *map(_always, (renaming, keeping, cleaning))],
        }

    def _step_limit(self, minutes: int) -> int | str:
        """The time for blame must not cost a hosted job its upload."""
        hosted = max(_MAX_HOSTED_MINUTES, self._workflow.minutes(blames=False))
        if minutes <= hosted:
            return minutes
        return _expression("runner.environment == 'github-hosted'", f"{hosted} || {minutes}")

    def _shard_env(self) -> YamlMap:
        variables = self._selection_env()
        variables["MATRIXKIT_RUNNER"] = "${{ matrix.runner }}"
        variables["MATRIXKIT_SHARD"] = "${{ matrix.shard }}"
        if self._caches:
            label = self._workflow.clear_cache_label.replace("'", "''")
            has_label = f"contains(github.event.pull_request.labels.*.name, '{label}')"
            variables["MATRIXKIT_CLEAR"] = _expression(has_label)
        named = {name for cell in self._cells for name in cell.settings.all_secrets}
        return variables | _secrets(sorted({HUB_TOKEN, *named}))

    def _hub_cache(self) -> YamlMap:
        """Return the step that caches the Hub's files. A self-hosted runner keeps its own."""
        files = [self._project.config_name, "matrixkit.lock"]
        for each in self._project.config.includes:
            files += [each.text] if isinstance(each, FilePattern) else each.command.inputs or ()
        paths = (posixpath.normpath(f"{self._folder}/{n}").replace("'", "''") for n in files)
        digest = _expression(f"""hashFiles('{"', '".join(paths)}')""")
        prefix = f"{self.slug}-hub-" + "${{ matrix.number }}-"
        return {
            "name": "Keep the Hugging Face cache",
            # Anyone's pull request can read a public repository's caches, gated models and all.
            "if": _expression("runner.environment == 'github-hosted'", "env.SHAREABLE == 'true'"),
            "env": {"SHAREABLE": _expression(f"secrets.{HUB_TOKEN} == ''")},
            "uses": CACHE,
            "with": {
                "path": "~/.cache/huggingface/hub",
                "key": prefix + digest,
                "restore-keys": prefix,
            },
        }

    def _report(self) -> YamlMap:
        workflow, scripts = self._workflow, self._scripts
        shards = _download("Fetch the shards", "run/shards", pattern="matrixkit-shard-*")
        withheld = _expression("needs.plan.result == 'success'", f"{_JOBS} == ''")
        results = {
            "MATRIXKIT_SHARDS": "${{ needs.shards.result }}",
            "MATRIXKIT_PLAN_WITHHELD": withheld,
        }
        steps = [
            *self._setup_steps(),
            _download("Fetch the plan", "plan", name="matrixkit-plan"),
            # What did not arrive is reported as missing.
            {**shards, "continue-on-error": True},
            {**_script("Report", scripts.report(), results), "id": "report"},
            *self._notify_steps(),
            _always(_upload("Keep the reports", "matrixkit-report", "report"), _WAS_READ),
        ]
        if workflow.keeps_history and self._history:
            is_whole = "(github.event_name == 'schedule' || github.event_name == 'push')"
            writing = _script("Write the results for the next run", scripts.keep_history())
            keeping = _upload("Keep them", self._history, "history")
            steps += [_always(step, _WAS_READ, is_whole) for step in (writing, keeping)]
        return {
            "name": f"{workflow.name}{self._scope} report",
            "needs": ["plan", "shards"],
            "if": _expression("always()", *([_NOT_DRAFT] if workflow.pull_request else [])),
            "runs-on": list(workflow.report_runner),
            "timeout-minutes": 2 * OVERHEAD_MINUTES,
            "permissions": {"contents": "read"},
            "steps": steps,
        }

    def _notify_steps(self) -> list[YamlMap]:
        workflow, webhooks = self._workflow, self._project.config.notify
        if not (webhooks and workflow.notify and workflow.by_hand):
            return []
        wanted = [_NOT_PULL_REQUEST] if workflow.pull_request else []
        if workflow.push and workflow.cancel:
            wanted.append("!(github.event_name == 'push' && contains(needs.*.result, 'cancelled'))")
        variables = _secrets(name for webhook in webhooks for name in webhook.variables)
        usual = _script("Notify", self._scripts.notify(), variables)
        fallback = _script(
            "Notify without a result", self._scripts.notify_fallback(webhooks), variables
        )
        # The checkout may be what failed.
        fallback["working-directory"] = "${{ runner.temp }}"
        unread = _WAS_READ.replace("==", "!=")
        return [_always(usual, _WAS_READ, *wanted), _always(fallback, unread, *wanted)]

    def _setup_steps(self, *, all_commits: bool = False) -> list[YamlMap]:
        workflow = self._workflow
        options: YamlMap = {"persist-credentials": False}
        if workflow.submodules:
            options["submodules"] = "recursive"
        if workflow.pull_request or all_commits:
            options["fetch-depth"] = 0
        if workflow.checkout_token:
            options["token"] = _expression(f"secrets.{workflow.checkout_token} || github.token")
        install = self._scripts.install(self._install)
        return [
            {"name": "Check out", "uses": CHECKOUT, "with": options},
            _script("Install matrixkit", install, _secrets(workflow.secrets)),
        ]

    def _selection_env(self) -> YamlMap:
        variables = {}
        if self._workflow.by_hand:
            variables["MATRIXKIT_PATTERNS"] = "${{ inputs.patterns }}"
        if self._workflow.pull_request:
            variables["MATRIXKIT_BASE"] = "${{ github.event.pull_request.base.sha }}"
        return variables


def _expression(*conditions: str) -> str:
    return "${{ " + " && ".join(conditions) + " }}"


def _always(step: YamlMap, *conditions: str) -> YamlMap:
    return {"name": step["name"], "if": _expression("always()", *conditions), **step}


def _script(name: str, script: str, variables: YamlMap | None = None) -> YamlMap:
    return {"name": name, **({"env": dict(variables)} if variables else {}), "run": script}


def _secrets(names: Iterable[str]) -> YamlMap:
    variables = {name: _expression(f"secrets.{name}") for name in names}
    for name in variables:
        if name.upper().startswith("GITHUB_") and name != "GITHUB_TOKEN":
            raise UsageError(f"GitHub allows no secret named {name}", "drop GITHUB_ from its name")
    return variables


def _upload(title: str, name: str, folder: str) -> YamlMap:
    options = {"name": name, "path": f"{_WORK}/{folder}", "include-hidden-files": True}
    # A job that is run again replaces what it left.
    options |= {"overwrite": True, "if-no-files-found": "error"}
    return {"name": title, "uses": UPLOAD, "with": options}


def _download(title: str, folder: str, **which: str) -> YamlMap:
    return {"name": title, "uses": DOWNLOAD, "with": {**which, "path": f"{_WORK}/{folder}"}}
