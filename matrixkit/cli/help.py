"""What `--help` says beyond the options."""

from __future__ import annotations

import argparse
import textwrap

from matrixkit.cli.arguments import Parser

_COMMAND_LINE = "    matrixkit "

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
        "run --failed": "Each cell that did not pass the last time it ran",
        'run --tag "not slow" --shard 1/4 --output shards/1': "One CI job of four",
    },
    "report": {
        "report": "The latest run",
        "report shards --format junit > junit.xml": "A folder of shards, as one run",
    },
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
    "why": {"why grpo/vllm/2-way --from ./sunday --against ./saturday": "Between two records"},
    "blame": {"blame grpo/vllm/2-way": "Try each difference from its last pass"},
    "lock": {"lock": "Pin what has no pin", "lock --update python:3.12-slim": "Move one pin"},
    "notify": {
        "notify --dry-run": "See the messages about the latest run",
        "notify shards --title Nightly": "Send one message about all shards",
    },
    "ci": {"ci github": "Write the workflows"},
    "ci github": {"ci github": "Write them", "ci github --check": "See that they are up to date"},
    "ci plan": {"ci plan --shards 4 --output plan": "Up to four jobs for each runner"},
    "ci history": {"ci history plan shards --output history": "For the next run's --against"},
    "ci fetch": {"ci fetch matrixkit-history-weekly --output history": "Inside a GitHub job"},
    "clean": {"clean --dry-run": "See what would go", "clean --all": "Reclaim all that can be"},
    "schema": {"schema > matrixkit.schema.json": "Save it for your editor"},
    "completion": {
        "completion bash > ~/.local/share/bash-completion/completions/matrixkit": "For bash",
        "completion fish > ~/.config/fish/completions/matrixkit.fish": "For fish",
    },
}


def subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    return dict(parser.chooser.choices) if isinstance(parser, Parser) and parser.chooser else {}


def every_command(
    parser: argparse.ArgumentParser, name: str = ""
) -> dict[str, argparse.ArgumentParser]:
    """By the words that follow `matrixkit`."""
    found = {name: parser}
    for word, each in subcommands(parser).items():
        found |= every_command(each, f"{name} {word}".strip())
    return found


def add_examples(parser: argparse.ArgumentParser) -> None:
    for name, command in every_command(parser).items():
        lines = [
            line
            for words, remark in EXAMPLES.get(name, {}).items()
            for line in (f"  {remark}:", _COMMAND_LINE + words)
        ]
        command.epilog = "\n".join(["examples:", *lines, "", command.epilog or ""]).strip()
        command.formatter_class = _Formatter


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wraps each line by itself, but no command line, so that those can be pasted."""

        def fill(line: str) -> str:
            if line.startswith(_COMMAND_LINE):
                return line
            return textwrap.fill(line, width, subsequent_indent="  " * line.startswith(" "))

        return "\n".join(map(fill, text.split("\n")))
