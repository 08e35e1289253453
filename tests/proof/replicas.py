"""Follows every change to the apps' pods, and keeps each app's fewest ready ones."""

import threading

import apps
import kubernetes
from kubernetes import Json

PODS = "/api/v1/namespaces/default/pods"


class Replicas:
    def __init__(self) -> None:
        listing = kubernetes.get(PODS)
        self._pods = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        self._fewest = {app: app.replicas for app in apps.MOVABLE}
        self._has_ended = False
        self._thread = threading.Thread(target=self._follow, args=[listing["metadata"]["resourceVersion"]], daemon=True)
        self._thread.start()

    def _follow(self, version: str) -> None:
        for event in kubernetes.watch(PODS, version):
            if self._has_ended:
                return
            self._pods[event["object"]["metadata"]["uid"]] = event["object"]
            if event["type"] == "DELETED":
                del self._pods[event["object"]["metadata"]["uid"]]
            ready = [pod["metadata"]["labels"]["app"] for pod in self._pods.values() if _is_serving(pod)]
            self._fewest = {app: min(fewest, ready.count(app.name)) for app, fewest in self._fewest.items()}

    def end(self) -> list[apps.App]:
        """Returns the apps that have been short of a replica."""
        if not self._thread.is_alive():
            raise RuntimeError("the watch of the pods ended early")
        self._has_ended = True
        return [app for app, fewest in self._fewest.items() if fewest < app.replicas]


def _is_serving(pod: Json) -> bool:
    return kubernetes.has_condition(pod, "Ready") and "deletionTimestamp" not in pod["metadata"]
