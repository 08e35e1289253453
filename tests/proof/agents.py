"""Installs the chart, and looks at the agents and the gate that it runs."""

import json

import aws
import images
import kubernetes
from node import Node
from shell import CHECKOUT, Failure, run, wait_for

GATES = 2


def install() -> None:
    settings = {
        **aws.CLIENT_SETTINGS,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{aws.ENDPOINT}/imds/$(LASTCALL_NODE_NAME)",
    }
    values = {
        "image": {"repository": images.AGENT, "tag": images.TAG},
        "extraEnv": [{"name": name, "value": value} for name, value in settings.items()],
    }
    kubernetes.write("values.json", values)
    chart = CHECKOUT / "daemonset/chart"
    run("helm", "install", "lastcall", chart, "--namespace=lastcall", "--create-namespace", "--values=values.json")


def await_ready(nodes: list[Node]) -> None:
    def are_ready() -> bool:
        ready = [pod for pod in kubernetes.pods("lastcall") if kubernetes.has_condition(pod, "Ready")]
        gates = [pod for pod in ready if pod["metadata"]["name"].startswith("lastcall-gate-")]
        agents = {pod["spec"]["nodeName"] for pod in ready if pod not in gates}
        return len(gates) == GATES and agents >= {node.name for node in nodes}

    wait_for("the agents and the gate to be ready", are_ready)


def check_setup() -> None:
    run("kubectl", "--namespace=lastcall", "exec", "daemonset/lastcall", "--", "lastcall", "check")


def check_no_restarts() -> None:
    for pod in kubernetes.pods("lastcall"):
        for container in pod["status"].get("containerStatuses", []):
            if container["restartCount"]:
                raise Failure(f"{pod['metadata']['name']} restarted: {container['lastState']}")


def check_never_refused() -> None:
    """An agent may get round a refusal by RBAC or the admission policy, so the counts alone would not show one."""
    # The last line may be half written.
    entries = [json.loads(line) for line in kubernetes.AUDIT_LOG.read_text().split("\n")[:-1]]
    if not any(entry.get("objectRef", {}).get("subresource") == "eviction" for entry in entries):
        raise Failure("the audit log shows no eviction by the chart's service account")
    refused = {
        f"{entry['verb']} {entry['requestURI']}"
        for entry in entries
        if entry.get("responseStatus", {}).get("code") == 403 and not _is_meant_to_be_refused(entry["requestURI"])
    }
    if refused:
        raise Failure("an agent was refused:\n  " + "\n  ".join(sorted(refused)))


def _is_meant_to_be_refused(uri: str) -> bool:
    """The checks try whether the identity is confined, and `lastcall check` looks for the agents in every namespace."""
    return (uri.startswith("/api/v1/nodes/") and "dryRun=All" in uri) or uri.startswith("/api/v1/configmaps?")
