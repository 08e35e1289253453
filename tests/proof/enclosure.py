"""Runs the proof in namespaces, a cgroup and a folder of its own, and removes them however it ends.

The proof is the first process of its PID namespace, so the kernel ends all that it started along with it, and their
mounts and network devices go with them.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import cgroups
from shell import HERE, LOGS

ENDINGS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
LONGEST_RUN = 1200


def enclose(scratch: Path, agent: str, sandbox: str) -> int:
    for folder in (LOGS, "bin", "tmp"):
        (scratch / folder).mkdir()
    shutil.copy(agent, scratch / "bin/lastcall")
    shutil.copy(sandbox, scratch / "bin/sandbox")
    environment = {
        "PATH": f"{scratch}/bin:{os.environ['PATH']}",
        "HOME": str(scratch),
        "PROOF_SHORT": os.environ.get("PROOF_SHORT", ""),
        "TMPDIR": str(scratch / "tmp"),
        "KUBECONFIG": str(scratch / "admin.json"),
    }
    command = [
        *cgroups.create(scratch.name),
        *["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"],
        *[sys.executable, "-B", str(HERE / "main.py")],
    ]
    # A child inherits blocked signals, so one that comes early is only noted.
    endings: list[int] = []
    for ending in ENDINGS:
        signal.signal(ending, lambda number, _: endings.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDINGS)
    with subprocess.Popen(command, cwd=scratch, env=environment, start_new_session=True) as proof:
        try:
            for _ in range(LONGEST_RUN * 5):
                if endings:
                    return 128 + endings[0]
                try:
                    return proof.wait(0.2)
                except subprocess.TimeoutExpired:
                    continue
            print(f"FAILED: the proof took over {LONGEST_RUN} s", file=sys.stderr)
            return 1
        finally:
            proof.kill()


def main(agent: str, sandbox: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
    with tempfile.TemporaryDirectory(prefix="lastcall-proof-") as folder:
        scratch = Path(folder)
        try:
            return enclose(scratch, agent, sandbox)
        finally:
            cgroups.remove(scratch.name)
            if kept := os.environ.get("PROOF_LOGS"):
                shutil.copytree(scratch / LOGS, kept, dirs_exist_ok=True, ignore=shutil.ignore_patterns("containers"))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
