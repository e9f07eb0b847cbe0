"""Asking for a culprit, and a folder of releases for pip to choose from."""

import json
import zipfile


def blame(checkout, cell="s", *words):
    done = checkout.matrixkit("blame", cell, "--json", *words)
    assert done.out, done.err
    found = json.loads(done.out)
    done.exits(0 if found["culprit"] else 3)
    return {**found, "progress": done.err}


def culprit_of(found):
    assert found["culprit"], f"{found['reason']}\n{found['progress']}"
    return tuple(found["culprit"][key] for key in ("kind", "name", "before", "after"))


class Releases:
    """Outside the project, as an index is. A cell with `settings(place)` installs from it."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def publish(self, name, version, code="", requires=()):
        info = f"{name}-{version}.dist-info"
        needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
        files = {
            f"{name}.py": f"VERSION = {version!r}\n{code}\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }
        with zipfile.ZipFile(self.folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)

    def quick_install(self, name):
        """A set-up step that obeys constraints as pip does, in a tenth of the time."""
        return f"""python - <<'END'
import glob, os, re, site, zipfile
pins = open(os.environ.get("PIP_CONSTRAINT", os.devnull)).read()
version = (re.findall("{name}==(.*)", pins) or ["*"])[0]
wheel = max(glob.glob(f"{self.folder}/{name}-{{version}}-*"))
zipfile.ZipFile(wheel).extractall(site.getsitepackages()[0])
END"""

    def settings(self, image=None, uv=None):
        """`uv` is what `with_uv` returned."""
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.folder), "PIP_NO_COMPILE": "1"}
        if uv is not None:
            env |= {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(self.folder)}
        if image is None:
            return {"env": env}
        mounts = [f"{self.folder}:{self.folder}:ro", *([uv["mounts"]] if uv else [])]
        return {"env": env, "image": image, "mounts": mounts}
