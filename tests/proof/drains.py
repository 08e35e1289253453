"""The ways to empty a node. Each returns when the node is to be killed."""

import contextlib
import time

import apps
import aws
import kubernetes
from node import Node
from shell import Failure, run, wait_for

SPOT_NOTICE = 120


def apps_on(node: Node) -> set[str]:
    pods = apps.movable_pods()
    return {pod["metadata"]["labels"]["app"] for pod in pods if pod["spec"].get("nodeName") == node.name}


def scale_in(node: Node) -> None:
    aws.order("scale-in", id=node.name)
    wait_for("the hook", lambda: "lastcall" in aws.account()["instances"][node.name]["completed"], interval=0.05)


def interrupt(node: Node) -> None:
    """Does not sit out the notice, which also holds the agent to its word."""
    deadline = time.monotonic() + SPOT_NOTICE
    aws.order("interrupt", id=node.name, in_seconds=SPOT_NOTICE)

    def is_over() -> bool:
        is_drained = kubernetes.has_condition(kubernetes.get(f"/api/v1/nodes/{node.name}"), "LastcallDrained")
        return is_drained or time.monotonic() >= deadline

    wait_for("the spot notice to end", is_over, SPOT_NOTICE + 1, interval=0.1)


def kubectl_drain_through_gate(node: Node) -> None:
    run("kubectl", "drain", node.name, "--ignore-daemonsets", "--timeout=2m")
    scale_in(node)


def kubectl_drain(node: Node) -> None:
    drain = ["kubectl", "drain", node.name, "--ignore-daemonsets"]
    # The budget never lets the one replica go. Deleting it in order is kinder than letting it die with the node.
    with contextlib.suppress(Failure):
        run(*drain, "--timeout=3s")
    run(*drain, "--disable-eviction")
