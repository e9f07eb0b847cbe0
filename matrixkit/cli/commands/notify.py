"""`matrixkit notify`."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from matrixkit.cli.process import print_error, print_warning
from matrixkit.cli.runs import Runs
from matrixkit.config.file import load_config
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.notify import delivery
from matrixkit.notify.message import compose, is_due
from matrixkit.plan.project import config_path

_NO_REASON = {"failure": "the run is green", "change": "nothing has changed"}


def notify(args: Namespace) -> int:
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
                # Or it would first show on the day that there is something to tell.
                for variable in webhook.variables:
                    if not os.environ.get(variable, "").strip():
                        print_warning(f"{variable} is unset, so nothing could be sent")
            elif args.dry_run:
                print(f"would send to {name}: {delivery.encode(webhook, message, None).decode()}")
            else:
                delivery.deliver(webhook, message)
                print(f"sent to {name}")
        except MatrixkitError as error:
            statuses.append(print_error(error))
    return min(statuses, default=ExitCode.GREEN)


def _subject(root: Path) -> str:
    project = os.environ.get("GITHUB_REPOSITORY") or os.environ.get("CI_PROJECT_PATH") or root.name
    return " · ".join(filter(None, (project, os.environ.get("GITHUB_WORKFLOW"))))
