"""Cells that say when they run and on what, and that end when the test lets them."""

from support.checkout import wait_for

# A folder stands for each device, so that the second cell to get one fails.
_SCRIPT = """
name=$PREFIX$MATRIXKIT_CELL
for id in ${RPU//,/ }; do mkdir "$GATES/device-$id"; done
echo "$name" >> "$GATES/order"
touch "$GATES/on-$name"
until [ -e "$GATES/go-$name" ] || [ -e "$GATES/go" ]; do sleep 0.05; done
rm "$GATES/on-$name"
for id in ${RPU//,/ }; do rm -r "$GATES/device-$id"; done
"""


def pool(size=4):
    return {"rpu": {"ids": list(range(size)), "env": "RPU"}}


def on_rpus(count, **settings):
    return {"accelerator": "rpu", "devices": count, **settings}


class GatedCells:
    def __init__(self, folder):
        self.folder = folder / "gates"
        self.folder.mkdir()
        (self.folder / "order").touch()
        # Cells of any user write here.
        self.folder.chmod(0o777)
        (self.folder / "order").chmod(0o666)

    def configure(self, checkout, place, suites, prefix="", size=4, **sections):
        defaults = {**place, "run": _SCRIPT, "env": {"GATES": str(self.folder), "PREFIX": prefix}}
        if "image" in place:
            defaults["mounts"] = [f"{self.folder}:{self.folder}"]
        return checkout.configure(
            accelerators=pool(size), defaults=defaults, suites=suites, **sections
        )

    @property
    def running(self):
        return {path.name.removeprefix("on-") for path in self.folder.glob("on-*")}

    @property
    def order(self):
        return (self.folder / "order").read_text().split()

    def wait_until_running(self, *names):
        """Wait until these cells, and no others, are running."""
        wait_for(lambda: self.running == set(names), f"{names} to run")

    def end(self, *names):
        for name in names:
            (self.folder / f"go-{name}").touch()

    def end_all(self):
        (self.folder / "go").touch()


class BackgroundRun:
    """A run under way, whose progress can be read."""

    def __init__(self, checkout, *words, env=None):
        self._path = checkout.root.parent / f"progress-{id(self)}"
        with self._path.open("wb") as file:
            self.process = checkout.start("matrixkit", "run", *words, env=env, stderr=file)

    @property
    def progress(self):
        return self._path.read_text()

    def wait_for_text(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.progress, repr(text))
        assert text in self.progress

    def exits(self, status):
        out = self.process.communicate(timeout=240)[0].decode()
        assert self.process.returncode == status, self.progress + out
