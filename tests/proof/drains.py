"""The ways to empty a node. Each returns when the node is to be killed."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import apps
import aws
import kubernetes
import replays
from node import Node
from shell import Failure, run, wait_for

SPOT_NOTICE = 120

Drain = Callable[[Node], None]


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


def kubectl_drain(node: Node) -> None:
    drain = ["kubectl", "drain", node.name, "--ignore-daemonsets"]
    with contextlib.suppress(Failure):
        run(*drain, f"--timeout={replays.BASELINE_PATIENCE}s")
    run(*drain, "--disable-eviction")


def _then_scale_in(drain: Drain) -> Drain:
    def both(node: Node) -> None:
        drain(node)
        scale_in(node)

    return both


@dataclass(frozen=True)
class Scenario:
    name: str
    with_lastcall: Drain
    # For a notice from AWS, this is what other handlers do.
    without: Drain = kubectl_drain


SCENARIOS = [
    Scenario("scale-in", scale_in),
    Scenario("spot notice", interrupt),
    Scenario("kubectl drain", _then_scale_in(kubectl_drain_through_gate)),
    Scenario(
        "cluster autoscaler",
        _then_scale_in(partial(replays.cluster_autoscaler, has_lastcall=True)),
        partial(replays.cluster_autoscaler, has_lastcall=False),
    ),
    Scenario(
        "Karpenter", partial(replays.karpenter, has_lastcall=True), partial(replays.karpenter, has_lastcall=False)
    ),
    Scenario(
        "EKS upgrade",
        _then_scale_in(partial(replays.eks_upgrade, has_lastcall=True)),
        partial(replays.eks_upgrade, has_lastcall=False),
    ),
]
