"""The table of commands, with their options and what `--help` says about them."""

from __future__ import annotations

import argparse
import textwrap

from matrixkit.cli import arguments
from matrixkit.cli.arguments import Parser
from matrixkit.cli.notes import NOTES
from matrixkit.config.ci import HOSTED
from matrixkit.report.formats import FORMATS

_COMMAND_LINE = "    matrixkit "
_EXIT_STATUSES = (
    "exit status: 0 green, 1 a cell failed, 2 bad usage or config, 3 no verdict, 130 interrupted"
)

EXAMPLES = {
    "": {
        "init": "Write a first config",
        'run "examples/*"': "Run some cells",
        "run --help": "See a command's options",
    },
    "list": {
        'list "grpo/*" --json': "Some cells, with their settings",
        "list --changed origin/main --why": "What a branch would run, and why",
    },
    "run": {
        'run "examples/*"': "Every cell of a suite, packed onto the free devices",
        "run grpo/vllm/2-way --set timeout=2h": "One cell, with its output live",
        "run unit -- -k test_resume -x": "With more arguments for its script, this once",
        "run --failed": "Each cell that did not pass the last time it ran",
        'run --tag "not slow" --shard 1/4 --output shards/1': "One CI job of four",
    },
    "estimate": {
        'estimate "grpo/*"': "How long they would take here, and their device-minutes",
        "estimate --shards 4 --timings ./sunday --json": "On four machines, with a CI run's times",
    },
    "prepare": {
        "prepare": "Build every cell's snapshot and fetch its models",
        'prepare "train/*" --push': "Build here, for all machines that use the registry",
    },
    "report": {
        "report": "The latest run, also while it goes on",
        "report --open": "The same in your browser",
        "report shards --format junit > junit.xml": "A folder of shards, as one run",
    },
    "runs": {"runs": "What ran lately, and what is running", "runs -n 1 --json": "For a program"},
    "logs": {
        "logs grpo/vllm/2-way -f": "Follow a cell from another terminal",
        "logs serve --from 3fa9c1 --service api": "A service's log, by the end of a run's id",
    },
    "status": {"status": "Who holds each device, and who waits"},
    "cancel": {"cancel": "This project's live run", "cancel 3fa9c1": "By the end of its id"},
    "init": {"init": "At the root of your repository"},
    "check": {"check": "Every cell", 'check "examples/*" --json': "Some cells, for a program"},
    "show": {
        "show grpo/vllm/2-way": "Why a cell has the settings that it has",
        "show grpo/vllm/2-way --runtime cpu --json": "The same cell elsewhere, for a program",
    },
    "doctor": {
        "doctor": "Whether this machine can run the project",
        "doctor --runner gpu --require-hardware": "Whether it is ready to be that CI runner",
    },
    "repro": {
        "repro grpo/vllm/2-way --from ./sunday": "A cell as CI ran it, from a downloaded record",
        "repro grpo/vllm/2-way --set env.NCCL_DEBUG=INFO": "The same with one change",
    },
    "why": {
        "why grpo/vllm/2-way --from ./sunday --against ./saturday": "Between two records",
        "why grpo/vllm/2-way --against-cell grpo/vllm/1-way": "Between two cells",
    },
    "blame": {"blame grpo/vllm/2-way": "Try each difference from its last pass"},
    "accept": {
        'accept "train/*"': "Make the latest values the golden ones",
        "accept --from ./sunday --dry-run": "See what a downloaded record would change",
    },
    "lock": {"lock": "Pin what has no pin", "lock --update python:3.12-slim": "Move one pin"},
    "notify": {
        "notify --dry-run": "See the messages about the latest run",
        "notify shards --title Nightly": "Send one message about all shards",
    },
    "ci": {"ci github": "Write the workflows"},
    "ci github": {"ci github": "Write them", "ci github --check": "See that they are up to date"},
    "ci plan": {
        "ci plan --shards 4 --output plan": "Up to four jobs for each runner, as JSON",
        "ci plan --format gitlab --workflow weekly > pipeline.yml": "A child pipeline for GitLab",
        'ci plan "unit/*" --shards 4 --format buildkite': "Steps to upload to Buildkite",
    },
    "ci history": {"ci history plan shards --output history": "For the next run's --against"},
    "ci fetch": {"ci fetch matrixkit-history-weekly --output history": "Inside a GitHub job"},
    "clean": {"clean --dry-run": "See what would go", "clean --all": "Reclaim all that can be"},
    "schema": {"schema > matrixkit.schema.json": "Save it for your editor"},
    "completion": {
        "completion bash > ~/.local/share/bash-completion/completions/matrixkit": "For bash",
        "completion fish > ~/.config/fish/completions/matrixkit.fish": "For fish",
    },
}


def build_parser() -> Parser:
    parser = Parser(
        prog="matrixkit",
        description="Run an ML repository's examples and matrices, in containers or on the host.",
        epilog=_EXIT_STATUSES,
    )
    parser.add_flag("--version", "print the version")
    # These abbreviations of --version would otherwise be ambiguous beside --verbose.
    parser.add_argument(
        "--v", "--ve", "--ver", dest="version", action="store_true", help=argparse.SUPPRESS
    )
    _add_run_commands(parser)
    _add_watch_commands(parser)
    _add_config_commands(parser)
    _add_explain_commands(parser)
    _add_other_commands(parser)
    for name, command in parser.all_commands().items():
        arguments.add_verbose_option(command)
        arguments.add_quiet_option(command)
        _add_examples(command, EXAMPLES[name])
        _add_notes(command, NOTES.get(name, ()))
    return parser


def _add_run_commands(parser: Parser) -> None:
    command = parser.add_command("list", "listing.list_cells", "list the cells")
    arguments.add_selection_options(command)
    command.add_flag("--json", "print them with their settings")
    command.add_flag("--why", "say why each is or is not selected")

    command = parser.add_command("run", "run.run", "run cells, and print one summary")
    command.description = (
        "run cells, and print one summary. Words after -- are appended to each cell's args; "
        "such a run is not part of the history, and --failed ignores it"
    )
    command.epilog = _EXIT_STATUSES
    arguments.add_run_options(command)

    summary = "say how long the cells would take, from their history and the devices here"
    command = parser.add_command("estimate", "estimate.print_estimate", summary)
    arguments.add_selection_options(command)
    summary = "split them as 'ci plan' does, over machines like this one"
    command.add_argument("--shards", type=arguments.count, metavar="N", help=summary)
    arguments.add_jobs_option(command)
    command.add_flag("--json", "print it as JSON")

    summary = "build the cells' snapshots and fetch their models, and run no cell"
    command = parser.add_command("prepare", "prepare.prepare", summary)
    command.epilog = (
        "exit status: 0 done, 1 a set-up failed, 2 bad usage or config, 3 something could not be "
        "built, fetched or pushed, 130 interrupted"
    )
    arguments.add_selection_options(command)
    command.add_flag("--push", "build on this machine's engine, and push to the registry")
    arguments.add_fresh_options(command)
    command.add_flag("--no-models", "leave the models to the machines that run the cells")

    summary = "print a run's report, and exit with its verdict"
    command = parser.add_command("report", "run.report", summary)
    _add_runs(command)
    _add_runner(command)
    summary = "by default, text, or what the ending of the file's name says"
    command.add_argument(
        "--format", choices=FORMATS, default=arguments.Default("text"), help=summary
    )
    summary = "write it to this file: .html, .xml (JUnit), .json, .md or text"
    command.add_argument("-o", "--output", dest="report_file", metavar="FILE", help=summary)
    command.add_flag("--open", "show the HTML report in your browser")


def _add_watch_commands(parser: Parser) -> None:
    command = parser.add_command("runs", "runs.list_runs", "list the recent runs, newest first")
    summary = "at most N runs (20)"
    command.add_argument(
        "-n", "--limit", type=arguments.count, default=20, metavar="N", help=summary
    )
    command.add_flag("--json", "print them as JSON; state is running, finished or killed")

    summary = "print a cell's log, or its set-up's if it has not started"
    command = parser.add_command("logs", "logs.logs", summary)
    command.epilog = "exit status: 0 printed, red cell or not; 2 bad usage; 3 there is no such log"
    _add_recorded_cell(command)
    summary = "follow it until the cell ends, through set-up and retries"
    command.add_argument("-f", "--follow", action="store_true", help=summary)
    summary = "by default, the last attempt"
    command.add_argument("--attempt", type=arguments.count, metavar="N", help=summary)
    summary = "only this worker's output, counting from 0"
    command.add_argument("--worker", type=int, metavar="K", help=summary)
    add = command.add_mutually_exclusive_group().add_argument
    add("--step", metavar="NAME", help="only this step's output, or that of 'teardown'")
    add("--service", metavar="NAME", help="this service's log, which arrives when the cell ends")
    add("--setup", action="store_true", help="the pulls, builds and set-up steps that ran for it")

    summary = "show who holds this machine's devices and who waits, over all checkouts and users"
    command = parser.add_command("status", "status.status", summary)
    command.add_flag("--json", "print it as JSON, with up to 200 waiting cells for each run")

    summary = "stop a live run as Ctrl-C would, and wait until its work is gone"
    command = parser.add_command("cancel", "cancel.cancel", summary)
    command.epilog = "exit status: 0 stopped; 2 bad usage, or no such run is live; 3 not stopped"
    summary = "by default, this project's one live run; an id from 'status' works anywhere"
    command.add_argument("run", nargs="?", metavar="RUN", help=summary)
    command.add_flag("--all", "stop every live run of this project")


def _add_config_commands(parser: Parser) -> None:
    summary = "write a first config and a noxfile from what the repository holds; "
    summary += "overwrites nothing"
    parser.add_command("init", "init.init", summary)

    summary = "find cells that cannot fail, and other mistakes, without running anything"
    command = parser.add_command("check", "check.check", summary)
    command.epilog = "exit status: 0 no findings, 1 findings, 2 bad usage or config"
    command.add_argument("patterns", nargs="*", metavar="PATTERN", help="only these cells")
    command.add_flag("--json", "print the findings as JSON")

    summary = "see whether this machine can run the cells, and what to fix; changes nothing"
    command = parser.add_command("doctor", "doctor.doctor", summary)
    command.epilog = (
        "exit status: 0 ready, perhaps with warnings; 2 bad usage or config; 3 not ready"
    )
    arguments.add_selection_options(command)
    command.add_flag("--require-hardware", "judge as a run with CI set would")
    command.add_flag("--json", "print the findings as JSON")

    summary = "show a cell's settings, where each was written, and the equivalent 'docker run'"
    command = parser.add_command("show", "show.show", summary)
    command.add_argument("cell", metavar="CELL", help="a cell's id")
    command.add_argument("--runtime", metavar="NAME", help="as it would be on this runtime")
    arguments.add_set_option(command, "as it would be with one more setting")
    command.add_flag("--json", "print every setting, and the command, as JSON")


def _add_explain_commands(parser: Parser) -> None:
    repro = parser.add_command("repro", "rerun.repro", "run a cell as it was recorded")
    why = parser.add_command("why", "why.why", "show what differs from its last pass")
    blame = parser.add_command("blame", "rerun.blame", "find the difference that broke it")
    for command in (repro, why, blame):
        _add_recorded_cell(command)

    arguments.add_set_option(repro, "alter one setting")
    repro.add_flag("--fresh", "build each snapshot anew")
    arguments.add_output_and_shell_options(repro)

    for command in (why, blame):
        command.add_argument("--against", metavar="RUN", help="where to find its last pass")
        summary = "compare with this cell, which passes, and not with the past"
        command.add_argument("--against-cell", metavar="CELL", help=summary)
        command.add_flag("--json", "print the answer as JSON")
    summary = "run each side of a culprit N times (3; 1 with only the failed tests; 6 if flaky)"
    blame.add_argument("--repeat", type=int, metavar="N", help=summary)


def _add_other_commands(parser: Parser) -> None:
    summary = "write a run's metrics to the cells' golden files, and show the difference"
    command = parser.add_command("accept", "accept.accept", summary)
    command.add_argument("patterns", nargs="*", metavar="PATTERN", help="only these cells")
    summary = "by default, the latest run that has each cell"
    command.add_argument("--from", dest="from_run", metavar="RUN", help=summary)
    command.add_flag("--dry-run", "show the difference, and write nothing")

    summary = "pin image tags and model revisions in matrixkit.lock"
    command = parser.add_command("lock", "maintenance.lock", summary)
    summary = "move these pins to what is current; with no name, all"
    command.add_argument("--update", nargs="*", metavar="NAME", help=summary)

    summary = "send one message about a run to each webhook under notify"
    command = parser.add_command("notify", "notify.notify", summary)
    command.epilog = "exit status: 0 delivered, red run or not; 2 bad usage; 3 not delivered"
    _add_runs(command)
    _add_runner(command)
    command.add_argument("--title", metavar="TEXT", help="what to call the run in the message")
    command.add_flag("--dry-run", "print the messages, and send none")

    summary = "remove what dead runs left, and runs and snapshots over the limits of 'keep'"
    command = parser.add_command("clean", "maintenance.clean", summary)
    command.add_flag("--dry-run", "only name what would be removed")
    command.add_flag("--all", "keep only what live runs are using")

    summary = "write workflows for GitHub ('ci github'), or pipelines for other CI ('ci plan')"
    _add_ci_commands(parser.add_command("ci", "ci.github", summary, takes_config=False))

    summary = "print the JSON Schema with which an editor checks and completes matrixkit.yaml"
    parser.add_command("schema", "listing.print_schema", summary, takes_config=False)

    summary = "print the script that completes commands, options, cells and runs in a shell"
    command = parser.add_command("completion", "completion.script", summary, takes_config=False)
    command.add_argument("shell", choices=("bash", "zsh", "fish"), help="your shell")


def _add_ci_commands(parser: Parser) -> None:
    github = parser.add_command("github", "ci.github", "write a workflow for each entry under ci")
    github.add_flag("--check", "only exit 1 if one is out of date")

    summary = "print the jobs that run the cells: as JSON, or as a GitLab or Buildkite pipeline"
    plan = parser.add_command("plan", "ci.plan", summary)
    arguments.add_selection_options(plan)
    formats = ("json", "gitlab", "buildkite")
    plan.add_argument("--format", choices=formats, default="json", help="by default, json")
    summary = "for a pipeline: the entry under ci to follow; by default, the only one"
    plan.add_argument("--workflow", metavar="NAME", help=summary)
    summary = "the most jobs for each runner; by default, the entry's shards, or 1"
    one = arguments.DefaultNumber(1)
    plan.add_argument("--shards", type=int, default=one, metavar="N", help=summary)
    for option, summary in (
        ("--default-runner", "the runner for cells that name none"),
        ("--idle-runner", "the runner for shards that start nothing, and for a pipeline's report"),
    ):
        default = arguments.Default(HOSTED[0])
        plan.add_argument(option, default=default, metavar="LABELS", help=summary)
    summary = "write a record of the cells that the jobs must run; needed only with json"
    plan.add_argument("--output", metavar="DIR", help=summary)
    summary = "for a pipeline's report job: exit 2 unless the cells are those that were planned"
    plan.add_argument("--expect", metavar="DIGEST", help=summary)

    summary = "for a workflow: write a run's results for the next run"
    history = parser.add_command("history", "ci.history", summary)
    _add_runs(history)

    summary = "for a GitHub workflow: download the last run's results, if any"
    fetch = parser.add_command("fetch", "ci.fetch", summary)
    fetch.add_argument("artifact", help="the name under which they were uploaded")

    for command in (history, fetch):
        command.add_argument("--output", required=True, metavar="DIR", help="the folder to write")
    parser.subparsers.required = True


def _add_recorded_cell(parser: Parser) -> None:
    parser.add_argument("cell", metavar="CELL", help="a cell's id")
    summary = "by default, the latest run that has the cell"
    parser.add_argument("--from", dest="from_run", metavar="RUN", help=summary)


def _add_runs(parser: Parser) -> None:
    summary = "a run's id or its start or end, a folder of records, or 'latest' (the default)"
    parser.add_argument("runs", nargs="*", metavar="RUN", help=summary)
    parser.add_argument("--against", metavar="RUN", help="the earlier run to compare results with")


def _add_runner(parser: Parser) -> None:
    summary = "only this runner's cells: the others were not to run"
    parser.add_argument("--runner", metavar="LABEL", help=summary)


def _add_examples(command: Parser, examples: dict[str, str]) -> None:
    lines = ["examples:"]
    for words, remark in examples.items():
        lines += [f"  {remark}:", _COMMAND_LINE + words]
    command.epilog = "\n".join([*lines, "", command.epilog or ""]).strip()
    command.formatter_class = _Formatter


def _add_notes(command: Parser, notes: tuple[str, ...]) -> None:
    if notes:
        items = "\n".join(f"- {note}" for note in notes)
        command.epilog = f"{command.epilog}\n\nnotes:\n{items}"


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wrap each line by itself, but no command line, so that those can be pasted."""
        lines = []
        for line in text.split("\n"):
            if not line.startswith(_COMMAND_LINE):
                hanging = "  " if line.startswith((" ", "- ")) else ""
                line = textwrap.fill(line, width, subsequent_indent=hanging, break_on_hyphens=False)
            lines.append(line)
        return "\n".join(lines)
