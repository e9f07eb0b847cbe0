"""Images made for one test."""

import io
import secrets
import tarfile
import textwrap
from contextlib import contextmanager, suppress

from docker.errors import APIError

from support import images


@contextmanager
def built_images(base):
    """Yields a function from Dockerfile instructions, and files to copy, to an image's name."""
    client, tags = images.engine(), []

    def build(instructions, files=None):
        tags.append(tag := f"matrixkit-test-built:{secrets.token_hex(6)}")
        # The label keeps tests from sharing, and so from removing, each other's images.
        dockerfile = f"FROM {base}\nLABEL test={tag}\n{instructions}\n"
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, text in {"Dockerfile": dockerfile, **(files or {})}.items():
                content = textwrap.dedent(text).lstrip("\n").encode()
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        context.seek(0)
        client.images.build(fileobj=context, custom_context=True, tag=tag, forcerm=True)
        return tag

    try:
        yield build
    finally:
        for tag in tags:
            with suppress(APIError):
                client.api.remove_image(tag)
