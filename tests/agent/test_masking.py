import base64
import json
from urllib.parse import quote

import pytest

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Masker, Secrets

TOKEN = 'hf_a/b"c+0123456789'


def test_a_secret_is_masked_wherever_the_chunks_end():
    text = b"x aab aabaab aa aabc abcabc.aa"
    secrets = Secrets(["aab", "aabc", "abcabc"])
    for first in range(len(text)):
        for second in range(first, len(text)):
            masker = Masker(secrets)
            shown = b"".join(map(masker.feed, (text[:first], text[first:second], text[second:])))
            assert shown + masker.flush() == b"x *** ****** aa *** ***.aa"


def test_only_what_may_begin_a_secret_is_held_back():
    assert Masker(Secrets([TOKEN])).feed(b"step 1 hf_") == b"step 1 "


@pytest.mark.parametrize("form", [TOKEN, quote(TOKEN, safe=""), json.dumps(TOKEN)[1:-1]])
def test_escaped_forms(form):
    assert Secrets([TOKEN + "\n"]).mask_text(f"<{form}>") == "<***>"


@pytest.mark.parametrize("user", ["", "a:", "me:", "you:"])
def test_base64(user):
    masked = Secrets([TOKEN]).mask_text(base64.b64encode((user + TOKEN).encode()).decode())
    before, after = masked.split("***")
    assert len(before) <= 8
    assert len(after) <= 4


def test_a_secret_that_pytest_shortened():
    secrets = Secrets(["sk_Zq81mmPqLLw0aaBBccDDeeFF99xYz77"])
    assert secrets.mask_text("assert 'sk_Zq81mmPqL...DDeeFF99xYz77' == 1") == "assert '***' == 1"
    assert secrets.mask_text("assert 'sk_Zq81mmPqL...DDeeFF...") == "assert '***..."


def test_each_line_of_a_key_file():
    secrets = Secrets(['{\n  "key": "abcdef"\n}'])
    assert secrets.mask_text('{\r\n[0] "key": "abcdef"\r\n}') == "{\r\n[0] ***\r\n}"


def test_a_note_inside_a_secret_does_not_unmask_it(tmp_path):
    with Log(tmp_path / "log", Secrets([TOKEN])) as log:
        log.write(b"key " + TOKEN[:9].encode())
        log.note(f"stacks of {TOKEN}")
        log.write(TOKEN[9:].encode())
    assert log.path.read_text() == "key \nstacks of ***\n***"
