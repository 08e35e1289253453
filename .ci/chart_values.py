"""Renders the chart with the values that follow Helm's habits, on today's defaults and on the first release's."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

CHECKOUT = Path(__file__).resolve().parent.parent
ROLE_KEY, ROLE = "eks.amazonaws.com/role-arn", "arn:aws:iam::111122223333:role/a"
DIGEST = "sha256:" + "0a" * 32
EVERY_OBJECT = {
    "createNamespace": True,
    "admissionPolicy": {"confineEvictions": True},
    **{option: {"enabled": True} for option in ("podMonitor", "prometheusRule", "dashboard")},
}

Objects = dict[str, Any]


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: found {found}, wanted {wanted}")


def render(chart: Path, **values: object) -> Objects:
    helm = ["helm", "template", str(chart), "--values=-"]
    text = subprocess.run(helm, input=json.dumps(values), text=True, stdout=subprocess.PIPE, check=True).stdout
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(text) if each}


def pods(objects: Objects) -> list[Any]:
    return [each["spec"]["template"] for each in objects.values() if each["kind"] in ("DaemonSet", "Deployment")]


def expect_settings(objects: Objects, image: str, secrets: str, annotations: object, strategy: object) -> None:
    for pod in pods(objects):
        expect("the image", pod["spec"]["containers"][0]["image"], image)
        expect("the pull secrets", pod["spec"].get("imagePullSecrets", []), [{"name": name} for name in secrets])
    for name, each in objects.items():
        if each["kind"] == "ServiceAccount":
            wanted = annotations if name == "ServiceAccount/lastcall" else None
            expect(f"the annotations of {name}", each["metadata"].get("annotations"), wanted)
    expect("the update strategy", objects["DaemonSet/lastcall"]["spec"]["updateStrategy"], strategy)


def rolling(unavailable: object) -> object:
    return {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": unavailable}}


def launch_hooks(objects: Objects) -> list[str]:
    variables = objects["DaemonSet/lastcall"]["spec"]["template"]["spec"]["containers"][0]["env"]
    return [variable["value"] for variable in variables if variable["name"] == "LASTCALL_LAUNCH_HOOK"]


def check_settings(chart: Path) -> None:
    older = {"image": {"tag": "1", "pullSecrets": ["a", "b"]}, "aws": {"roleArn": ROLE}, "maxUnavailable": 3}
    objects = render(chart, **older)
    expect_settings(objects, "lastcall:1", "ab", {ROLE_KEY: ROLE}, rolling(3))
    expect("the launch hook", launch_hooks(objects), [])

    objects = render(
        chart,
        image={"tag": "1", "digest": DIGEST},
        imagePullSecrets=[{"name": "c"}],
        serviceAccount={"annotations": {ROLE_KEY: ROLE}},
        updateStrategy={"type": "OnDelete"},
        launchHook="launch-*",
    )
    expect_settings(objects, f"lastcall:1@{DIGEST}", "c", {ROLE_KEY: ROLE}, {"type": "OnDelete"})
    expect("the launch hook", launch_hooks(objects), ["launch-*"])

    objects = render(
        chart,
        **older,
        imagePullSecrets=[{"name": "b"}, {"name": "c"}],
        serviceAccount={"annotations": {"a": "true"}},
        updateStrategy={"rollingUpdate": {"maxUnavailable": "10%", "maxSurge": 0}},
    )
    expect_settings(objects, "lastcall:1", "abc", {ROLE_KEY: ROLE, "a": "true"}, rolling("10%"))


def check_labels(chart: Path) -> None:
    """Nothing but labels may differ, so no selector does."""
    common = {"team": "1", "app.kubernetes.io/name": "a", "pod-security.kubernetes.io/enforce": "baseline"}
    wanted = render(chart, **EVERY_OBJECT, podLabels={"team": "2"})
    for each in [*wanted.values(), *pods(wanted)]:
        each["metadata"]["labels"] = common | each["metadata"]["labels"]
    found = render(chart, **EVERY_OBJECT, podLabels={"team": "2"}, commonLabels=common)
    for name in found | wanted:
        expect(f"{name} with commonLabels", found.get(name), wanted.get(name))


def main() -> None:
    chart = CHECKOUT / "daemonset/chart"
    expect("the kinds of pod", len(pods(render(chart))), 2)
    with tempfile.TemporaryDirectory() as scratch:
        upgraded = shutil.copytree(chart, Path(scratch, "chart"))
        shutil.copy(CHECKOUT / ".ci/released_values.yaml", upgraded / "values.yaml")
        for each in (chart, upgraded):
            check_settings(each)
            check_labels(each)


if __name__ == "__main__":
    main()
