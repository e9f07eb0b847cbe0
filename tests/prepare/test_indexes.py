"""This machine's index settings reach set-up and cells, as defaults, and leave no password."""

import os
import secrets
from pathlib import Path

import pytest
from support.installers import running_index, with_uv
from support.leftovers import files_holding
from support.places import over_ssh

from matrixkit.model.indexes import passwords_in
from matrixkit.prepare.index_settings import read_index_settings

WHO = "python -c 'import probe; print(probe.WHO)'"
PIP, UV = "pip install probe", "uv pip install probe"


@pytest.fixture
def home(checkout, tmp_path, monkeypatch):
    """The user's, with none of this machine's own settings."""
    folder = tmp_path / "home"
    for name in ("pip", "uv"):
        (folder / ".config" / name).mkdir(parents=True)
    for name in [
        name for name in checkout.env if name.startswith(("PIP_", "UV_", "XDG_", "NETRC"))
    ]:
        del checkout.env[name]
    checkout.env |= {"HOME": str(folder), "no_proxy": "127.0.0.1"}
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture
def index(tmp_path):
    with running_index(tmp_path / "index", f"p@ss/{secrets.token_hex(8)}") as running:
        yield running


@pytest.fixture
def python_place(checkout, place, request):
    if "image" in place:
        place = {"image": request.getfixturevalue("python_image"), "network": "host"}
    return with_uv(checkout, place)


def last_words(checkout):
    return {name: cell["output"].split()[-1] for name, cell in checkout.cells().items()}


def test_pip_and_uv_reach_an_index_that_wants_a_password(checkout, python_place, home, index):
    (home / ".config/pip/pip.conf").write_text(f"[global]\nindex-url = {index.url('for-pip')}\n")
    uv_index = (
        f'[[index]]\nname = "my-firm"\nurl = "{index.url("for-uv", False)}"\ndefault = true\n'
    )
    (home / ".config/uv/uv.toml").write_text(uv_index)
    checkout.env |= {"UV_INDEX_MY_FIRM_USERNAME": "me", "UV_INDEX_MY_FIRM_PASSWORD": index.password}
    mark = index.password.partition("/")[2]
    # The pattern is not the password itself, which would be masked.
    search = f"! grep -rqs '{mark[:-1]}[{mark[-1]}]' ~ /opt/venv /etc ."
    suites = {
        "pip": {"setup": PIP, "run": [search, 'echo "$PIP_INDEX_URL"', WHO]},
        "uv": {"setup": UV, "run": [search, "env", WHO]},
        "in-the-cell": {"run": [UV, WHO]},
    }
    done = checkout.configure(defaults=python_place, suites=suites).run().exits(0)

    assert last_words(checkout) == {"pip": "for-pip", "uv": "for-uv", "in-the-cell": "for-uv"}
    assert "http://me:***@127.0.0.1" in checkout.cells()["pip"]["output"]
    assert mark not in done.text
    assert files_holding(mark, checkout.root) == []


def test_a_project_s_own_settings_win(checkout, python_place, home, index):
    (home / ".netrc").write_text(f"machine 127.0.0.1 login me password {index.password}\n")
    (home / ".config/uv/uv.toml").write_text(f'index-url = "{index.url("machine", False)}"\n')
    checkout.env["PIP_INDEX_URL"] = index.url("machine", login=False)
    checkout.env["UV_DEFAULT_INDEX"] = index.url("machine", login=False)
    own = index.url("own")
    checkout.write({"sub/uv.toml": f'[[index]]\nurl = "{own}"\ndefault = true\n'})
    suites = {
        "none": {"run": [PIP, WHO]},
        "env": {"env": {"UV_DEFAULT_INDEX": own}, "run": [UV, WHO]},
        "option": {"run": [f"{UV} --index-url {own}", WHO]},
        "uv-file": {"workdir": "sub", "run": [UV, WHO]},
        # To the cell, this is the same as an image's file.
        "pip-file": {"setup": f"pip config --user set global.index-url {own}", "run": [PIP, WHO]},
    }
    checkout.configure(defaults=python_place, suites=suites).run().exits(0)

    assert last_words(checkout) == {**dict.fromkeys(suites, "own"), "none": "machine"}


def test_a_project_s_uv_index_comes_before_the_machine_s(checkout, home, index):
    (home / ".config/uv/uv.toml").write_text(f'[[index]]\nurl = "{index.url("machine")}"\n')
    checkout.write({"pyproject.toml": f'[[tool.uv.index]]\nurl = "{index.url("own")}"\n'})
    suite = {**with_uv(checkout, {"host": True}), "run": [UV, WHO]}
    checkout.configure(suites={"s": suite}).run().exits(0)
    assert last_words(checkout) == {"s": "own"}


def test_a_new_password_builds_no_new_snapshot(checkout, home):
    step = 'echo "${PIP_INDEX_URL%%:*}" >> "$HF_HUB_CACHE/steps"'
    suite = {"host": True, "pass_env": "PIP_*", "setup": step, "run": "true"}
    checkout.configure(suites={"s": suite})
    for password in ("first-word", "second-word"):
        checkout.run(env={"PIP_INDEX_URL": f"https://me:{password}@firm.invalid/simple"}).exits(0)
    assert Path(checkout.env["HF_HOME"], "hub/steps").read_text() == "https\n"


def test_what_a_container_cannot_reach_is_left_out_and_named(checkout, image, home):
    checkout.env |= {
        "PIP_INDEX_URL": "http://me:secret-word@localhost:9/simple",
        "PIP_EXTRA_INDEX_URL": "http://127.0.0.1:9/simple https://firm.invalid/simple",
        "PIP_FIND_LINKS": str(home),
        "PIP_NO_INDEX": "1",
    }
    suite = {"image": image, "setup": "true", "run": "env | grep -E '^PIP_.*(INDEX|LINKS)'"}
    done = checkout.configure(suites={"s": suite}).run().exits(0)

    assert checkout.cells()["s"]["output"] == "PIP_EXTRA_INDEX_URL=https://firm.invalid/simple\n"
    said = " ".join(done.text.split())
    assert (
        "cannot reach http://localhost:9/simple, so they go without it; set network: host" in said
    )
    assert "add it to mounts, and set PIP_FIND_LINKS under env" in said


@over_ssh
def test_another_machine_gets_what_it_can_reach(checkout, place):
    env = {"UV_EXTRA_INDEX_URL": "http://127.0.0.1:9/simple https://me:secret-word@firm.invalid/a"}
    checkout.configure(suites={"s": {**place, "run": "echo $UV_EXTRA_INDEX_URL"}})
    checkout.run(env=env).exits(0)
    assert checkout.cells()["s"]["output"] == "https://me:***@firm.invalid/a\n"


def test_pip_s_files_are_read_in_pip_s_order(home, tmp_path):
    files = {
        "system/pip/pip.conf": "[global]\ntrusted-host = a\n[install]\nfind-links = https://system",
        "home/.pip/pip.conf": "[global]\nindex-url = https://legacy\nfind-links = https://legacy",
        "home/.config/pip/pip.conf": "\ufeff[global]\r\nIndex_URL: https://user/%20\r\n"
        "extra-index-url =\r\n  https://one\r\n  # off\r\n  https://two\r\n",
        "venv/pip.conf": "[global]\ntrusted-host = b\n[download]\nindex-url = https://download",
        "named.conf": "[global]\ntrusted-host = c",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    environ = {"XDG_CONFIG_DIRS": str(tmp_path / "system"), "VIRTUAL_ENV": str(tmp_path / "venv")}

    def read(**more):
        return read_index_settings({**environ, "UV_NO_CONFIG": "1", **more}).variables

    assert read() == {
        "PIP_INDEX_URL": "https://user/%20",
        "PIP_EXTRA_INDEX_URL": "https://one https://two",
        "PIP_FIND_LINKS": "https://system",
        "PIP_TRUSTED_HOST": "b",
    }
    assert read(PIP_INDEX_URL="https://variable")["PIP_INDEX_URL"] == "https://variable"
    named = read(PIP_CONFIG_FILE=str(tmp_path / "named.conf"))
    assert named["PIP_TRUSTED_HOST"] == "c"
    assert named.get("PIP_INDEX_URL") != "https://user/%20"
    assert read(PIP_CONFIG_FILE=os.devnull) == {}


def test_a_broken_file_is_named_and_not_quoted(checkout, home):
    (home / ".config/pip/pip.conf").write_text("index-url = https://me:secret-word@firm.invalid")
    (home / ".config/uv/uv.toml").write_text("\nindex-url = https://me:secret-word@firm.invalid")
    checkout.configure(suites={"s": {"host": True, "run": "pip --version"}})
    said = " ".join(checkout.run().exits(0).text.split())
    assert "pip.conf is not a valid pip configuration file (line 1)" in said
    assert "uv.toml is not valid TOML (line 2)" in said
    assert "secret-word" not in said


def test_a_quoted_value_is_left_out(home):
    (home / "pip.conf").write_text('[global]\nindex-url = "https://firm.invalid"\n')
    found = read_index_settings({"PIP_CONFIG_FILE": str(home / "pip.conf")})
    assert "firm.invalid" not in str(found)
    assert found.problems == [f"{home}/pip.conf has index-url in quotes, which pip takes literally"]


def test_what_counts_as_a_password():
    token = "t" * 30
    urls = f"https://{token}@a https://alice@b https://me:p%40ss@c/x@y https://me:a@b@d"
    found = passwords_in({"UV_INDEX": urls, "UV_INDEX_A_PASSWORD": "x", "UV_INDEX_A_USERNAME": "u"})
    assert set(found) == {token, "p%40ss", "p@ss", "a@b", "x"}
