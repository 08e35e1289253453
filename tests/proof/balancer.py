"""HAProxy as the data plane of the simulated target groups.

Registrations flow from the account to HAProxy, and the results of HAProxy's health checks flow back.
"""

import csv
import socket
import time
from pathlib import Path

import apps
import aws
import shell
from apps import App
from kubernetes import Json

ADMIN_PORT = 8000
# A real balancer also sends new requests for a while after a deregistration.
DEREGISTRATION_LAG = 2

COMMON = f"""global
    stats socket 127.0.0.1:{ADMIN_PORT} level admin
    log stdout format iso local0
    maxconn 400
    nbthread 1
defaults
    mode http
    log global
    option httplog
    option dontlog-normal
    option http-server-close
    balance roundrobin
    retries 0
    timeout connect 4s
    timeout check 4s
    timeout client 10s
    timeout server 10s
"""


def _tell(command: str) -> str:
    with socket.create_connection(("127.0.0.1", ADMIN_PORT), timeout=60) as connection:
        connection.sendall(f"{command}\n".encode())
        with connection.makefile() as reply:
            return reply.read().strip()


def _change(*commands: str) -> None:
    for command in commands:
        if (reply := _tell(command)) not in ("", "New server registered."):
            raise shell.Failure(f"HAProxy refused '{command}': {reply}")


class Balancer:
    def __init__(self) -> None:
        self._modes: dict[str, str] = {}
        self._draining_since: dict[str, float] = {}
        # By instance id. A pod is registered by its address.
        self.addresses: dict[str, str] = {}

    def start(self) -> None:
        listeners = "".join(
            f"listen {app.name}\n    bind 127.0.0.1:{app.front_port}\n    option httpchk GET {app.health_path}\n"
            + ("    option http-keep-alive\n" if app == apps.KEEP_ALIVE else "")
            for app in apps.ALL
        )
        Path("haproxy.cfg").write_text(COMMON + listeners)
        shell.start("haproxy", "haproxy", "-db", "-f", "haproxy.cfg")
        shell.wait_for("HAProxy", lambda: shell.answers(lambda: _tell("show info")))
        shell.repeat(0.2, self._follow)

    def _follow(self) -> None:
        rows = csv.DictReader(_tell("show stat").removeprefix("# ").splitlines())
        passing = {f"{row['pxname']}/{row['svname']}" for row in rows if row["status"].startswith(("UP", "DRAIN"))}
        groups = aws.account()["balancers"]
        listed = set()
        for app in apps.ALL:
            for target in groups[app.name]["targets"]:
                server = f"{app.name}/{target['id']}"
                listed.add(server)
                self._route(app, server, target)
                is_failing = server not in passing
                if target["state"] in ("initial", "healthy" if is_failing else "unhealthy"):
                    aws.order("health", balancer=app.name, id=target["id"], failing=is_failing)
        for server, mode in self._modes.items():
            if server not in listed and mode != "maint":
                # The delay is over, so what is still in flight is cut off.
                self._set(server, "maint")
                _change(f"shutdown sessions server {server}")

    def _route(self, app: App, server: str, target: Json) -> None:
        if server not in self._modes:
            address = self.addresses.get(target["id"], target["id"])
            checks = f"check port {app.health_port} inter 1s rise 2 fall 3"
            _change(f"add server {server} {address}:{target['port']} {checks}", f"enable health {server}")
            self._modes[server] = "maint"
        if self._modes[server] == "maint":
            # HAProxy would take a new server to be healthy until a check says otherwise.
            self._set(server, "drain")
            _change(f"set server {server} health down")
        if target["state"] != "draining":
            self._draining_since.pop(server, None)
            self._set(server, "drain" if target["state"] == "initial" else "ready")
        elif time.monotonic() >= self._draining_since.setdefault(server, time.monotonic()) + DEREGISTRATION_LAG:
            self._set(server, "drain")

    def _set(self, server: str, mode: str) -> None:
        if self._modes[server] != mode:
            _change(f"set server {server} state {mode}")
            self._modes[server] = mode
