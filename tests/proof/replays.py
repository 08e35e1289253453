"""What the cluster autoscaler, Karpenter and an EKS upgrade do to a node, up to the request to terminate it."""

import time
from urllib.error import HTTPError

import kubernetes
from kubernetes import Json
from node import Node
from shell import run, wait_for

EXCLUSION_LABEL = "node.kubernetes.io/exclude-from-external-load-balancers"
# Without lastcall, one app's budget never lets its pod go. Deleting it in order is kinder than letting it die.
BASELINE_PATIENCE = 3


def _pods_to_evict(node: Node) -> list[Json]:
    pods = kubernetes.items(f"/api/v1/pods?fieldSelector=spec.nodeName={node.name}")
    return [
        pod for pod in pods if all(owner["kind"] != "DaemonSet" for owner in pod["metadata"].get("ownerReferences", []))
    ]


def _evict(pod: Json, *, by_uid: bool, is_forced: bool) -> None:
    namespace, name, uid = (pod["metadata"][field] for field in ("namespace", "name", "uid"))
    eviction: Json = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    if by_uid:
        eviction["deleteOptions"] = {"preconditions": {"uid": uid}}
    path = f"/api/v1/namespaces/{namespace}/pods/{name}"
    try:
        if is_forced:
            kubernetes.call("DELETE", path)
        else:
            kubernetes.call("POST", f"{path}/eviction", eviction)
    except HTTPError as error:
        if error.code not in (404, 409, 429):
            raise


def _evict_all(node: Node, *, retry: float, by_uid: bool, has_lastcall: bool) -> None:
    """Tries each pod again after `retry` seconds, until all have gone."""
    began = time.monotonic()
    due = began

    def is_empty() -> bool:
        nonlocal due
        pods, now = _pods_to_evict(node), time.monotonic()
        is_forced = not has_lastcall and now > began + BASELINE_PATIENCE
        if now >= due or is_forced:
            due = now + retry
            for pod in pods:
                if "deletionTimestamp" not in pod["metadata"]:
                    _evict(pod, by_uid=by_uid, is_forced=is_forced)
        return not pods

    # The cluster autoscaler gives up after two minutes, which is also this wait's limit.
    wait_for(f"{node.name} to be empty", is_empty)


def _await_new_node() -> None:
    wait_for(
        "the new node",
        lambda: all(kubernetes.has_condition(node, "Ready") for node in kubernetes.items("/api/v1/nodes")),
    )


def cluster_autoscaler(node: Node, *, has_lastcall: bool) -> None:
    run("kubectl", "taint", "node", node.name, f"ToBeDeletedByClusterAutoscaler={int(time.time())}:NoSchedule")
    # Its --node-delete-delay-after-taint.
    time.sleep(5)
    _evict_all(node, retry=10, by_uid=False, has_lastcall=has_lastcall)


def karpenter(node: Node, *, has_lastcall: bool) -> None:
    run("kubectl", "taint", "node", node.name, "karpenter.sh/disrupted:NoSchedule")
    _await_new_node()
    _evict_all(node, retry=1, by_uid=True, has_lastcall=has_lastcall)


def eks_upgrade(node: Node, *, has_lastcall: bool) -> None:
    """EKS then waits 60 s before it terminates the instance. That is left out, which only leaves lastcall less time."""
    _await_new_node()
    run("kubectl", "label", "node", node.name, f"{EXCLUSION_LABEL}=true")
    run("kubectl", "cordon", node.name)
    _evict_all(node, retry=5, by_uid=False, has_lastcall=has_lastcall)
