"""The apps. All run app/serve, and differ in how traffic reaches them."""

from dataclasses import dataclass

import aws
import images
import kubernetes
from kubernetes import Json
from node import Node
from shell import run

POD_PORT = 8080
DEREGISTRATION_DELAY = 6
MOST_NODES = 20


@dataclass(frozen=True)
class App:
    """Its name is also that of its workload, its Service and its target group."""

    name: str
    front_port: int
    target_type: str
    target_port: int
    health_port: int
    health_path: str = "/"
    replicas: int = 1


BUDGET = App("budget", 8001, "instance", 30001, 30001)
LOCAL = App("local", 8002, "instance", 30002, 30003, "/healthz")
INGRESS = App("ingress", 8003, "instance", POD_PORT, POD_PORT)
DIRECT = App("direct", 8004, "ip", POD_PORT, POD_PORT)
STORE = App("store", 8005, "instance", 30005, 30005, replicas=2)
KEEP_ALIVE = App("keep-alive", 8006, "instance", 30006, 30006)
GATED = App("gated", 8007, "instance", 30007, 30007)
ALL = (BUDGET, LOCAL, INGRESS, DIRECT, STORE, KEEP_ALIVE, GATED)
MOVABLE = tuple(app for app in ALL if app != INGRESS)
BY_INSTANCE = tuple(app for app in ALL if app.target_type == "instance")


def _object(version: str, kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _workload(kind: str, app: App, pod: Json, **spec: object) -> Json:
    container = {
        "name": "app",
        "image": f"{images.APP}:{images.TAG}",
        "ports": [{"containerPort": POD_PORT}],
        "readinessProbe": {"httpGet": {"port": POD_PORT}, "periodSeconds": 1, "timeoutSeconds": 3},
    }
    template = {"metadata": {"labels": {"app": app.name}}, "spec": {"containers": [container], **pod}}
    selector = {"matchLabels": {"app": app.name}}
    return _object("apps/v1", kind, app.name, {"selector": selector, "template": template, **spec})


def _movable(kind: str, app: App, **pod: object) -> Json:
    """Its pods prefer the oldest node. That is always the next to go, so every drain moves every app."""
    preferences = [
        {
            "weight": 100 - 4 * number,
            "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [Node(number).name]}]},
        }
        for number in range(1, MOST_NODES)
    ]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}
    return _workload(kind, app, {"affinity": affinity, **pod}, replicas=app.replicas)


def _service(app: App, **spec: object) -> Json:
    port = {"port": POD_PORT, "nodePort": app.target_port if app in BY_INSTANCE else None}
    return _object("v1", "Service", app.name, {"selector": {"app": app.name}, "ports": [port], **spec})


def create_target_groups() -> None:
    for app in ALL:
        aws.order(
            "balancer",
            name=app.name,
            kind="application",
            target_type=app.target_type,
            port=app.target_port,
            delay_seconds=DEREGISTRATION_DELAY,
            warm_up_seconds=2,
        )


def define_bindings() -> None:
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "elbv2.k8s.aws",
        "scope": "Namespaced",
        "names": {"kind": "TargetGroupBinding", "plural": "targetgroupbindings"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    name = "targetgroupbindings.elbv2.k8s.aws"
    kubernetes.apply([_object("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec)])
    run("kubectl", "wait", "--for=jsonpath={.status.acceptedNames.kind}=TargetGroupBinding", f"crd/{name}")
    run("kubectl", "wait", "--for=condition=Established", f"crd/{name}")


def deploy() -> None:
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": BUDGET.name}}}
    binding = {
        "targetType": "ip",
        "targetGroupARN": aws.account()["balancers"][DIRECT.name]["arn"],
        "serviceRef": {"name": DIRECT.name, "port": POD_PORT},
    }
    kubernetes.apply(
        [
            _movable("Deployment", BUDGET),
            _service(BUDGET, type="NodePort"),
            _object("policy/v1", "PodDisruptionBudget", BUDGET.name, budget),
            _movable("Deployment", LOCAL),
            _service(LOCAL, type="LoadBalancer", externalTrafficPolicy="Local", healthCheckNodePort=LOCAL.health_port),
            _workload("DaemonSet", INGRESS, {"hostNetwork": True}),
            _movable("Deployment", DIRECT),
            _service(DIRECT),
            _object("elbv2.k8s.aws/v1beta1", "TargetGroupBinding", DIRECT.name, binding),
            _movable("StatefulSet", STORE),
            _movable("Deployment", KEEP_ALIVE),
            _movable("Deployment", GATED, readinessGates=[{"conditionType": "Initialized"}]),
            *(_service(app, type="NodePort") for app in (STORE, KEEP_ALIVE, GATED)),
        ]
    )


def movable_pods() -> list[Json]:
    return [pod for pod in kubernetes.pods("default") if pod["metadata"]["labels"]["app"] != INGRESS.name]


def gather(node: Node) -> None:
    """Restarts the pods that are elsewhere, so that they come to this node, which is the oldest."""
    elsewhere = [pod["metadata"]["name"] for pod in movable_pods() if pod["spec"]["nodeName"] != node.name]
    if elsewhere:
        run("kubectl", "delete", "pods", *elsewhere)
