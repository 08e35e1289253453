"""The proof's steps, in order. enclosure.py starts it."""

import os
import sys
import time
from collections.abc import Callable

import agents
import apps
import aws
import controller
import drains
import images
import kubernetes
import network
import report
import uninstall
from balancer import Balancer
from fleet import Fleet
from node import Node, keep_pod_logs
from shell import Failure, repeat, run, say
from traffic import Traffic

NODES = 3
Drain = Callable[[Node], None]
# Each has a name, the notice that the agents get, and the number of nodes that go, one after another.
SCENARIOS: list[tuple[str, Drain, int]] = [
    ("scale-in", drains.scale_in, 1),
    ("spot notice", drains.interrupt, 1),
    ("rolling replacement", drains.scale_in, NODES),
    ("kubectl drain", drains.kubectl_drain_through_gate, 1),
]


def set_up() -> Fleet:
    # buildah keeps a cache and locks there, wherever its storage is.
    for folder in ("/run", "/var/lib"):
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    network.create()
    kubernetes.start_control_plane()
    images.build()
    aws.start()
    apps.create_target_groups()
    apps.define_bindings()
    balancer = Balancer()
    balancer.start()
    controller.start()
    repeat(0.5, keep_pod_logs)
    say("the control plane is up and the images are built")

    fleet = Fleet(balancer)
    for _ in range(NODES):
        fleet.launch()
    agents.install()
    fleet.await_ready()
    apps.deploy()
    fleet.await_settled()
    agents.await_ready(fleet.nodes)
    agents.check_setup()
    say(f"{NODES} nodes serve, and `lastcall check` passes")
    return fleet


def replace_oldest(fleet: Fleet, drain: Drain, count: int) -> Traffic:
    with Traffic() as traffic:
        traffic.await_calm()
        for node in fleet.nodes[:count]:
            if drains.apps_on(node) != {app.name for app in apps.MOVABLE}:
                raise Failure(f"{node.name} does not hold every app, so its drain would prove too little")
            # The new instance boots while the old one drains, as in an Auto Scaling group.
            fleet.launch()
            say(f"draining {node.name}")
            drain(node)
            fleet.terminate(node)
            fleet.await_settled()
        traffic.await_calm()
    return traffic


def uninstall_mid_drain(fleet: Fleet) -> Traffic:
    with Traffic() as traffic:
        traffic.await_calm()
        uninstall.begin_drain(fleet.nodes[0])
        uninstall.undrain()
        # Removing the chart takes the agents' rights away before they have stopped.
        agents.check_never_refused()
        uninstall.remove()
        fleet.await_settled()
        traffic.await_calm()
    uninstall.check_nothing_left()
    return traffic


def prove() -> bool:
    began = time.monotonic()
    fleet = set_up()
    idle = [node.agent_memory()[0] for node in fleet.nodes]
    peaks: list[float] = []

    def by_agent(notice: Drain) -> Drain:
        def drain(node: Node) -> None:
            agents.await_ready([node])
            notice(node)
            peaks.append(node.agent_memory()[1])
            agents.check_no_restarts()

        return drain

    lastcall: dict[str, Traffic] = {}
    for name, notice, count in SCENARIOS:
        say(f"lastcall: {name}")
        lastcall[name] = replace_oldest(fleet, by_agent(notice), count)
        report.failures(lastcall[name])
    say("lastcall: uninstall")
    agents.await_ready(fleet.nodes)
    lastcall["uninstall"] = uninstall_mid_drain(fleet)
    report.failures(lastcall["uninstall"])

    apps.gather(fleet.nodes[0])
    fleet.await_settled()
    say("without lastcall: kubectl drain")
    baseline = replace_oldest(fleet, drains.kubectl_drain, 1)

    report.table({**lastcall, "kubectl drain, without lastcall": baseline})
    report.memory(idle, peaks)
    print(f"The proof took {time.monotonic() - began:.0f} s.")
    if not baseline.failed():
        raise Failure("no request failed without the agent, so the traffic may be blind to failures")
    return not any(traffic.failed() for traffic in lastcall.values())


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This changes mounts and routes, so it runs only in the namespaces that tests/proof/run makes.")
    try:
        if not prove():
            raise Failure("requests failed under lastcall")
    except Failure as failure:
        sys.exit(f"FAILED: {failure}\nSet PROOF_LOGS to a folder to keep every component's log.")
