"""The proof's steps, in order. enclosure.py starts it."""

import os
import sys
import time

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
from drains import SCENARIOS, Drain
from fleet import Fleet
from node import Node, keep_pod_logs
from replicas import Replicas
from report import Result
from shell import Failure, repeat, run, say
from traffic import Traffic

NODES = 3
# Only one scenario is then also run without lastcall, which is enough to show that failures are seen.
IS_SHORT = bool(os.environ.get("PROOF_SHORT"))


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


def replace_oldest(fleet: Fleet, drain: Drain) -> Result:
    node, replicas = fleet.nodes[0], Replicas()
    if drains.apps_on(node) != {app.name for app in apps.MOVABLE}:
        raise Failure(f"{node.name} does not hold every app, so its drain would prove too little")
    with Traffic() as traffic:
        traffic.await_calm()
        # The new instance boots while the old one drains, as in an Auto Scaling group.
        fleet.launch()
        say(f"draining {node.name}")
        drain(node)
        fleet.terminate(node)
        fleet.await_settled()
        traffic.await_calm()
    return Result(traffic, replicas.end())


def uninstall_mid_drain(fleet: Fleet) -> Result:
    replicas = Replicas()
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
    return Result(traffic, replicas.end())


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

    lastcall: dict[str, Result] = {}
    for scenario in SCENARIOS:
        say(f"lastcall: {scenario.name}")
        lastcall[scenario.name] = replace_oldest(fleet, by_agent(scenario.with_lastcall))
        report.failures(lastcall[scenario.name].traffic)
    say("lastcall: uninstall")
    agents.await_ready(fleet.nodes)
    lastcall["uninstall"] = uninstall_mid_drain(fleet)
    report.failures(lastcall["uninstall"].traffic)

    without: dict[str, Result] = {}
    for scenario in SCENARIOS[:1] if IS_SHORT else SCENARIOS:
        apps.gather(fleet.nodes[0])
        fleet.await_settled()
        say(f"without lastcall: {scenario.name}")
        without[scenario.name] = replace_oldest(fleet, scenario.without)

    report.table("With lastcall", lastcall)
    report.table("Without lastcall", without)
    report.memory(idle, peaks)
    print(f"The proof took {time.monotonic() - began:.0f} s.")
    if not all(result.traffic.failed() and set(result.short) - {apps.STORE} for result in without.values()):
        raise Failure("a drain without the agent hurt no app, so the proof may be blind to that")
    # A StatefulSet's pod has to stop before its successor can start.
    return not any(result.traffic.failed() or set(result.short) - {apps.STORE} for result in lastcall.values())


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This changes mounts and routes, so it runs only in the namespaces that tests/proof/run makes.")
    try:
        if not prove():
            raise Failure("under lastcall, a request failed or a Deployment lost a replica")
    except Failure as failure:
        sys.exit(f"FAILED: {failure}\nSet PROOF_LOGS to a folder to keep every component's log.")
