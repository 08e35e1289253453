"""The control plane, and a client for it."""

import functools
import json
import secrets
import ssl
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from network import HUB, SERVICES
from shell import LOGS, answers, run, start, wait_for

Json = dict[str, Any]

SERVER = f"https://{HUB}:6443"
TOKEN = secrets.token_hex(16)
AUDIT_LOG = LOGS / "audit.log"


def write(path: str | Path, content: Json) -> None:
    Path(path).write_text(json.dumps(content))


@functools.cache
def _trust() -> ssl.SSLContext:
    return ssl.create_default_context(cafile="apiserver.crt")


def call(method: str, path: str, body: Json | None = None) -> bytes:
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    request = urllib.request.Request(SERVER + path, json.dumps(body).encode() if body else None, headers, method=method)
    with urllib.request.urlopen(request, timeout=60, context=_trust()) as response:
        return bytes(response.read())


def watch(path: str, version: str) -> Iterator[Json]:
    request = urllib.request.Request(
        f"{SERVER}{path}?watch=true&resourceVersion={version}", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    with urllib.request.urlopen(request, timeout=600, context=_trust()) as response:
        yield from map(json.loads, response)


def get(path: str) -> Json:
    return dict(json.loads(call("GET", path)))


def items(path: str) -> list[Json]:
    return list(get(path)["items"])


def pods(namespace: str) -> list[Json]:
    return items(f"/api/v1/namespaces/{namespace}/pods")


def has_condition(subject: Json, kind: str) -> bool:
    return any(found["type"] == kind and found["status"] == "True" for found in subject["status"].get("conditions", []))


def apply(objects: list[Json]) -> None:
    run("kubectl", "apply", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def _serve(program: str, arguments: str) -> None:
    start(program, "env", "GOGC=300", program, *arguments.split())


def start_control_plane() -> None:
    Path("tokens.csv").write_text(f"{TOKEN},admin,admin,system:masters\n")
    cluster = {"server": SERVER, "certificate-authority": str(Path("apiserver.crt").resolve())}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "proof",
        "clusters": [{"name": "proof", "cluster": cluster}],
        "users": [{"name": "proof", "user": {"token": TOKEN}}],
        "contexts": [{"name": "proof", "context": {"cluster": "proof", "user": "proof"}}],
    }
    write("admin.json", kubeconfig)
    rules = [{"level": "Metadata", "userGroups": ["system:serviceaccounts:lastcall"]}]
    write("audit.json", {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
    _serve("etcd", "--data-dir=etcd --unsafe-no-fsync")
    # The server makes its own certificate, whose key also signs the service accounts' tokens.
    _serve(
        "kube-apiserver",
        f"""--etcd-servers=http://127.0.0.1:2379 --bind-address={HUB} --advertise-address={HUB} --cert-dir=.
        --token-auth-file=tokens.csv --authorization-mode=RBAC --service-cluster-ip-range={SERVICES}
        --service-account-issuer=https://proof.invalid --service-account-key-file=apiserver.key
        --service-account-signing-key-file=apiserver.key --kubelet-preferred-address-types=InternalIP
        --enable-aggregator-routing --audit-policy-file=audit.json --audit-log-path={AUDIT_LOG}""",
    )
    wait_for("the API server", lambda: Path("apiserver.key").exists() and answers(lambda: call("GET", "/readyz")))

    alone = "--leader-elect=false --secure-port=0"
    _serve("kube-controller-manager", f"{alone} --kubeconfig=admin.json --root-ca-file=apiserver.crt")
    # A pod's preferred node outweighs every other score, so that the apps are where the next drain is.
    scheduler = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": "admin.json"},
        "profiles": [{"plugins": {"multiPoint": {"enabled": [{"name": "NodeAffinity", "weight": 100}]}}}],
    }
    write("scheduler.json", scheduler)
    _serve("kube-scheduler", f"{alone} --config=scheduler.json")
