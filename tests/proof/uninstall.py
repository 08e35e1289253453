"""Follows "Uninstalling" in docs/install.md in the middle of a drain, with the commands as printed there."""

import re
import textwrap

import apps
import aws
import kubernetes
from kubernetes import Json
from node import Node
from replays import EXCLUSION_LABEL
from shell import CHECKOUT, Failure, run, say, wait_for


def _follow(marker: str) -> None:
    """Runs the section's one piece of code that holds `marker`."""
    section = (CHECKOUT / "docs/install.md").read_text().split("\n## Uninstalling\n")[1].split("\n## ")[0]
    pieces = [block or inline for block, inline in re.findall(r"```sh\n(.*?)```|`([^`]+)`", section, re.DOTALL)]
    (code,) = (piece for piece in pieces if marker in piece)
    settings = {**aws.CLIENT_SETTINGS, "AWS_REGION": "eu-west-1", "AWS_EC2_METADATA_DISABLED": "true"}
    environment = [f"{name}={value}" for name, value in settings.items()]
    run("env", *environment, "bash", "-euo", "pipefail", "-c", textwrap.dedent(code))


def _marks(subject: Json) -> list[str]:
    metadata = subject["metadata"]
    keys = [*metadata.get("labels", {}), *metadata.get("annotations", {})]
    keys += [condition["type"] for condition in subject["status"].get("conditions", [])]
    marks = [key for key in keys if "lastcall" in key.lower() or key == EXCLUSION_LABEL or "safe-to-evict" in key]
    if subject["spec"].get("unschedulable"):
        marks.append("a cordon")
    return marks


def _leftovers() -> list[str]:
    pods = apps.movable_pods()
    subjects = kubernetes.items("/api/v1/nodes") + pods
    found = [f"{subject['metadata']['name']} has {mark}" for subject in subjects for mark in _marks(subject)]
    for pod in pods:
        if [owner["kind"] for owner in pod["metadata"].get("ownerReferences", [])] not in (
            ["ReplicaSet"],
            ["StatefulSet"],
        ):
            found.append(f"{pod['metadata']['name']} does not belong to its controller alone")
    kinds = (
        "daemonsets,deployments,services,configmaps,leases,secrets,serviceaccounts,roles,rolebindings,"
        "clusterroles,clusterrolebindings,"
        "validatingwebhookconfigurations,validatingadmissionpolicies,validatingadmissionpolicybindings"
    )
    names = run("kubectl", "get", kinds, "--namespace=lastcall", "--output=name").split()
    return found + [name for name in names if "lastcall" in name]


def begin_drain(node: Node) -> None:
    """Returns once there is one of everything to undo."""
    run("kubectl", "annotate", "node", node.name, "lastcall/drain=true")

    def is_under_way() -> bool:
        marks = _marks(kubernetes.get(f"/api/v1/nodes/{node.name}"))
        marks += [mark for pod in apps.movable_pods() for mark in _marks(pod)]
        is_leaving = node.name in aws.targets(apps.INGRESS.name, "draining")
        return is_leaving and {"a cordon", EXCLUSION_LABEL, "lastcall/released"} <= set(marks)

    wait_for("a cordon, the exclusion label, a released pod and a draining target", is_under_way)


def undrain() -> None:
    say("undraining")
    _follow("lastcall undrain --all")


def remove() -> None:
    _follow("helm uninstall")
    _follow("kubectl label nodes")
    wait_for("the agents to stop", lambda: not kubernetes.pods("lastcall"))


def check_nothing_left() -> None:
    if leftovers := _leftovers():
        raise Failure("the uninstall left these behind:\n  " + "\n  ".join(leftovers))
    say("the uninstall left nothing behind")
