"""A new user's first minutes, with matrixkit installed outside its checkout."""

import shlex
import shutil
import site
import subprocess
import sys
import venv

import pytest
from support import quick
from support.checkout import TIMEOUT, CommandResult
from support.images import REPOSITORY
from support.packages import project_files


def call(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT, **options)
    return CommandResult(done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_install_then_init_then_nox_runs_the_examples(origin, checkout, new_checkout, tmp_path):
    quick.starts_run()
    clone = new_checkout("clone")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "matrixkit", clone.root / "matrixkit", ignore=ignored)
    for path in REPOSITORY.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, clone.root)
    clone.commit()
    # Built with this environment's hatchling, so that no index is needed.
    offline = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    # The dependencies are borrowed as plain folders, which leaves out an editable matrixkit.
    [packages] = environment.glob("lib/*/site-packages")
    folders = [each for each in (*site.getsitepackages(), *sys.path) if each.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(folders))
    checkout.env.pop("PYTHONPATH", None)
    checkout.env["PATH"] = f"{environment}/bin:{checkout.env['PATH']}"
    pip = (python, "-m", "pip", "--disable-pip-version-check")
    package = f"git+{clone.root.as_uri()}"
    if origin == "wheel":
        call(*pip, "wheel", *offline, "-w", tmp_path, clone.root, env=checkout.env).exits(0)
        [package] = tmp_path.glob("nox_matrixkit-*.whl")
    call(*pip, "install", *offline, "--ignore-installed", package, env=checkout.env).exits(0)
    shutil.rmtree(clone.root)

    train = "import os, shop\nprint('trained', os.path.basename(os.getcwd()), shop.VALUE)\n"
    checkout.write(project_files("shop"))
    for name in ("language/gpt", "images/vit"):
        checkout.write({f"examples/{name}/test_ci.sh": "python train.py\n"})
        checkout.write({f"examples/{name}/train.py": train})
    checkout.commit()
    here = {"cwd": checkout.root, "env": checkout.env}
    assert str(packages) in call(python, "-c", "import matrixkit as m; print(m)", **here).out
    said = call("matrixkit", "init", **here).exits(0).out
    suggested = shlex.split(said.splitlines()[-1], comments=True)
    assert suggested[-2:] == ["-s", "examples(examples/*)"]
    assert "no findings in 2 cells" in said
    call(*suggested, **here).exits(0)
    assert {cell_id: cell["output"] for cell_id, cell in checkout.cells().items()} == {
        "examples/images/vit": "trained vit first\n",
        "examples/language/gpt": "trained gpt first\n",
    }
