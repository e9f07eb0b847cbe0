"""What ordinary tools do to a secret by accident. The tools are the real ones."""

import base64
import html
import io
import json
import logging
import pprint
import random
import re
import shlex
import subprocess
import textwrap
from urllib.parse import quote, quote_plus, urlencode

import pytest
from requests.utils import requote_uri
from rich.console import Console
from rich.logging import RichHandler
from rich.panel import Panel
from rich.table import Table

from matrixkit.agent.masking import Masker, Secrets

PLAIN = "hf_" + "".join(random.Random(1).choices("ABCDEFGHJKLMNPQRSTUVWXYZabcdefgh23456789", k=90))
AWKWARD = "Zq7/xK+9 w'Tr\"u8&<é>~$?\\nPb4=Jm??>>5Yd(3)Vc*"


def bash(script):
    def run(secret):
        env = {"T": secret, "PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
        done = subprocess.run(["bash", "-c", f"exec 2>&1; {script}"], env=env, capture_output=True)
        return done.stdout.decode()

    return run


def rich(draw, **options):
    def run(secret):
        console = Console(file=io.StringIO(), width=60, **options)
        draw(console, secret)
        return console.file.getvalue()

    return run


def logged(console, secret):
    record = logging.LogRecord("a", logging.INFO, "train.py", 7, f"token={secret}", (), None)
    RichHandler(console=console, show_time=False).emit(record)


def tabled(console, secret):
    table = Table("name")
    table.add_column("value", overflow="fold")
    table.add_column("note")
    table.add_row("token", secret, "one\ntwo\nthree")
    console.print(table)


ENCODINGS = {
    "base64": bash('printf %s "$T" | base64'),
    "base64 of echo": bash('echo "$T" | base64 -w 64'),
    "base64 of a header": bash('printf %s "me:$T" | base64 -w 20 | sed "s/$/\\r/"'),
    "base64, repr": lambda secret: repr(base64.encodebytes(secret.encode())),
    "base64, URL-safe": lambda secret: base64.urlsafe_b64encode(secret.encode()).decode(),
    "base64 in a URL": lambda secret: urlencode({"k": base64.b64encode(secret.encode())}),
    "hex": lambda secret: secret.encode().hex(),
    "quote": quote,
    "quote_plus": quote_plus,
    "quote twice": lambda secret: quote(quote(secret, safe="")),
    "lower case": lambda secret: re.sub("%..", lambda m: m[0].lower(), quote(secret, safe="")),
    "requests": requote_uri,
    "JSON": json.dumps,
    "JSON twice": lambda secret: json.dumps(json.dumps(secret, ensure_ascii=False)),
    "repr": repr,
    "repr of bytes": lambda secret: repr(secret.encode()),
    "pprint": lambda secret: pprint.pformat(secret, width=30),
    "HTML": html.escape,
    "shlex": shlex.quote,
    "set -x": bash('set -x; : "$T"'),
    "printf %q": bash('printf %q "$T"'),
    "export": bash("export -p | grep ' T='"),
    "grep": bash('echo "$T" | grep --color=always "[7-9]"'),
    "fold": bash('echo "key $T" | fold -s -w 25'),
    "textwrap": lambda secret: textwrap.fill(secret, 9, subsequent_indent="    "),
    "UTF-16": lambda secret: "\0".join(secret),
    "panel": rich(lambda console, secret: console.print(Panel(secret)), force_terminal=True),
}
WRAPPED_BESIDE_TEXT = {
    "log": rich(logged),
    "log in colour": rich(logged, force_terminal=True),
    "table": rich(tabled),
    "prefix": bash('printf %s "$T" | base64 | sed "s/^/[rank0]: /"'),
}
CASES = [
    pytest.param(write, secret, id=f"{name}-{secret[:2]}")
    for group, secrets in ((ENCODINGS, (PLAIN, AWKWARD)), (WRAPPED_BESIDE_TEXT, (PLAIN,)))
    for name, write in group.items()
    for secret in secrets
]


def streamed(secrets, chunks):
    masker = Masker(secrets)
    return b"".join(map(masker.feed, chunks)) + masker.flush()


@pytest.mark.parametrize(("write", "secret"), CASES)
def test_nothing_is_left_of_it_wherever_the_chunks_end(write, secret):
    secrets, data = Secrets([secret]), f"before\n{write(secret)}\nafter\n".encode()
    # What the tool prints of its own, whatever the secret.
    own = set(re.findall(rb"\w{6}", write("x").encode() + b" before"))
    splits = [[data[:at], data[at:]] for at in range(len(data))]
    for chunks in [*splits, [bytes([byte]) for byte in data]]:
        shown = streamed(secrets, chunks)
        assert shown.startswith(b"before\n")
        assert shown.endswith(b"\nafter\n")
        assert b"***" in shown
        assert set(re.findall(rb"\w{6}", shown)) <= own, shown
        assert shown.count(b"\n") == data.count(b"\n")


def test_a_colour_code_inside_a_short_secret():
    data = b"pin \x1b[1m42\x1b[0m\x1b[K17 ok, but not 42 17"
    for at in range(len(data)):
        shown = streamed(Secrets(["4217"]), [data[:at], data[at:]])
        assert shown == b"pin \x1b[1m*** ok, but not 42 17"


def test_text_that_only_starts_like_a_secret_is_kept():
    data = f"{PLAIN[:-1]}\nsomething else {PLAIN[-1]}x\n{PLAIN[:20]}".encode()
    for at in range(len(data)):
        assert streamed(Secrets([PLAIN]), [data[:at], data[at:]]) == data


def test_a_finished_line_is_shown_though_it_ends_like_a_secret_starts():
    assert Masker(Secrets([PLAIN])).feed(b"epoch\n") == b"epoch\n"


def test_two_secrets_that_overlap_are_both_masked():
    assert Secrets(["abcd-1234", "1234-wxyz"]).mask_text("<abcd-1234-wxyz>") == "<***>"


def test_a_part_is_masked_though_it_holds_only_half_a_secret():
    assert Secrets([PLAIN]).mask_part(f"key={PLAIN}", 0, 10) == "key=***"
