"""`matrixkit notify`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from matrixkit.cli import arguments
from matrixkit.cli.messages import print_error
from matrixkit.cli.runs import Runs
from matrixkit.config.file import load_config
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.plan.project import config_path

SUMMARY = "send one message about a run to each webhook under notify"
_NO_REASON = {"failure": "the run is green", "change": "nothing has changed"}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "exit status: 0 delivered, red run or not; 2 bad usage; 3 not delivered"
    arguments.add_runs(parser)
    arguments.add_runner(parser)
    parser.add_argument("--title", metavar="TEXT", help="what to call the run in the message")
    parser.add_argument("--dry-run", action="store_true", help="print the messages, and send none")


def notify(args: argparse.Namespace) -> int:
    from matrixkit.notify import delivery
    from matrixkit.notify.message import compose, is_due

    path = config_path(args.config)
    if not (webhooks := load_config(path).notify):
        raise UsageError(
            f"{path.name} names no webhook", "add one, such as notify: [{slack: SLACK_WEBHOOK_URL}]"
        )
    runs = Runs(Path.cwd(), path)
    record = runs.read(args.runs, runner=args.runner)
    record, earlier = runs.compare(record, args.against or None)
    message = compose(record, args.title or _subject(path.parent))
    statuses: list[int] = []
    for webhook in webhooks:
        name = f"{delivery.SERVICES[webhook.service].NAME} ({webhook.url})"
        # One webhook's fault must not keep the message from the others.
        try:
            if not is_due(webhook.when, record, earlier):
                print(f"nothing for {name}: {_NO_REASON[webhook.when]}")
                _warn_if_unset(webhook.variables)
            elif args.dry_run:
                print(f"would send to {name}: {delivery.encode(webhook, message, None).decode()}")
            else:
                delivery.deliver(webhook, message)
                print(f"sent to {name}")
        except MatrixkitError as error:
            statuses.append(print_error(error))
    return min(statuses, default=ExitCode.GREEN)


def _warn_if_unset(names: Sequence[str]) -> None:
    """Or it would first show on the day that there is something to tell."""
    for name in names:
        if not os.environ.get(name, "").strip():
            print(f"matrixkit: warning: {name} is unset, so nothing could be sent", file=sys.stderr)


def _subject(root: Path) -> str:
    project = os.environ.get("GITHUB_REPOSITORY") or os.environ.get("CI_PROJECT_PATH") or root.name
    return " · ".join(filter(None, (project, os.environ.get("GITHUB_WORKFLOW"))))
