"""The instances, and what EC2 and the cloud controller do when one comes or goes."""

import apps
import aws
import kubernetes
from balancer import Balancer
from node import Node
from shell import say, wait_for


class Fleet:
    def __init__(self, balancer: Balancer) -> None:
        self._balancer = balancer
        self._launched = 0
        # Oldest first.
        self.nodes: list[Node] = []

    def launch(self) -> None:
        self._launched += 1
        node = Node(self._launched)
        aws.order("launch", id=node.name, hostname=node.name, address=node.address)
        node.boot()
        self._balancer.addresses[node.name] = node.address
        for app in apps.BY_INSTANCE:
            aws.order("register", balancer=app.name, id=node.name, port=app.target_port)
        self.nodes.append(node)

    def terminate(self, node: Node) -> None:
        node.kill()
        say(f"killed {node.name}")
        self.nodes.remove(node)
        # Nothing but the agent takes a live instance out of its groups.
        for app in apps.BY_INSTANCE:
            aws.order("deregister", balancer=app.name, id=node.name, port=app.target_port)
        kubernetes.call("DELETE", f"/api/v1/nodes/{node.name}")
        # The pod garbage collector would take a minute over this.
        for namespace in ("default", "lastcall"):
            query = f"fieldSelector=spec.nodeName={node.name}&gracePeriodSeconds=0"
            kubernetes.call("DELETE", f"/api/v1/namespaces/{namespace}/pods?{query}")

    def await_ready(self) -> None:
        def is_ready() -> bool:
            nodes = kubernetes.items("/api/v1/nodes")
            return all(kubernetes.has_condition(node, "Ready") and not node["spec"].get("taints") for node in nodes)

        wait_for("the nodes to be ready", is_ready)

    def await_settled(self) -> None:
        """Waits until each app has just its replicas, and the healthy targets are just the right ones."""

        def is_settled() -> bool:
            pods = apps.movable_pods()
            ready = {pod["metadata"]["labels"]["app"]: pod for pod in pods}
            is_ready = all(kubernetes.has_condition(pod, "Ready") for pod in pods)
            if not is_ready or len(pods) != sum(app.replicas for app in apps.MOVABLE) or len(ready) < len(apps.MOVABLE):
                return False
            everywhere = {node.name for node in self.nodes}
            wanted = {
                **dict.fromkeys(apps.BY_INSTANCE, everywhere),
                apps.LOCAL: {ready[apps.LOCAL.name]["spec"]["nodeName"]},
                apps.DIRECT: {ready[apps.DIRECT.name]["status"]["podIP"]},
            }
            return all(aws.targets(app.name, "healthy") == targets for app, targets in wanted.items())

        self.await_ready()
        wait_for("the apps and their targets to settle", is_settled)
