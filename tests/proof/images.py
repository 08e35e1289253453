"""Builds the images, as archives that each node loads when it boots."""

import re
import shutil
from pathlib import Path

from shell import CHECKOUT, HERE, run

AGENT = "localhost/lastcall"
APP = "localhost/app"
PAUSE = "localhost/pause"
TAG = "proof"
HAPROXY = "/usr/sbin/haproxy"


def _build(image: str, context: Path, *options: str) -> None:
    buildah = ["buildah", "--root=buildah/storage", "--runroot=buildah/run", "--storage-driver=vfs"]
    run(*buildah, "bud", "--isolation=chroot", "--pull-never", f"--tag={image}:{TAG}", *options, context)
    run(*buildah, "push", f"{image}:{TAG}", f"docker-archive:images/{Path(image).name}.tar:{image}:{TAG}")


def build() -> None:
    Path("images").mkdir()
    roots = "etc/ssl/certs/ca-certificates.crt"
    run("install", "-D", "bin/lastcall", "builder/out/lastcall")
    run("install", "-D", "--mode=644", f"/{roots}", f"builder/{roots}")
    _build(AGENT, CHECKOUT, f"--build-context=builder={Path('builder').resolve()}")

    context = Path("app").resolve()
    shutil.copytree(HERE / "app", context)
    shutil.copy("/bin/busybox", context)
    for file in [HAPROXY, *re.findall(r"/\S+", run("ldd", HAPROXY))]:
        run("install", "-D", file, context / f"haproxy{file}")
    _build(APP, context, "--target=app")
    _build(PAUSE, context, "--target=pause")
