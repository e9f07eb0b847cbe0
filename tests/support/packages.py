"""Python projects that pip installs with no index, as they bring their own build back end."""

_BACKEND = """
import os, zipfile

NAME, VERSION = {name!r}, {version!r}


def _wheel(folder, files):
    info, wheel = f"{{NAME}}-{{VERSION}}.dist-info", f"{{NAME}}-{{VERSION}}-py3-none-any.whl"
    about = f"Metadata-Version: 2.1\\nName: {{NAME}}\\nVersion: {{VERSION}}\\n"
    files[f"{{info}}/METADATA"] = about
    files[f"{{info}}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{{info}}/entry_points.txt"] = f"[console_scripts]\\n{{NAME}} = {{NAME}}:main\\n"
    files[f"{{info}}/RECORD"] = ""
    with zipfile.ZipFile(os.path.join(folder, wheel), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return wheel


def build_wheel(folder, *_, **__):
    return _wheel(folder, {{f"{{NAME}}.py": open(f"src/{{NAME}}.py").read()}})


def build_editable(folder, *_, **__):
    return _wheel(folder, {{f"{{NAME}}.pth": os.path.abspath("src")}})
"""


def project_files(name, version="1.0", value="first"):
    """Its module has `VALUE`, and its command, also called `name`, prints that and its path."""
    return {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\n'
        'backend-path = ["."]\n',
        "backend.py": _BACKEND.format(name=name, version=version),
        f"src/{name}.py": f"VALUE = {value!r}\n\ndef main():\n    print(VALUE, __file__)\n",
    }
