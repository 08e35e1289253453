"""One node: containerd, the kubelet and kube-proxy, in namespaces of their own."""

import contextlib
import glob
import re
from dataclasses import dataclass
from pathlib import Path

import cgroups
import images
import kubernetes
import network
import shell
from kubernetes import Json

CONTAINERD = """version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{cni}" }}
"""

KUBELET: Json = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "featureGates": {"KubeletInUserNamespace": True},
    "localStorageCapacityIsolation": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}


def keep_pod_logs() -> None:
    """A kubelet deletes a pod's log with the pod, and that is the log that explains a failed request."""
    for log in map(Path, glob.glob(f"{shell.LOGS}/i-*/pods/*/*/*.log")):
        _, node, _, pod, _, attempt = log.parts
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            (shell.LOGS / node / f"{pod.split('_')[1]}.{attempt}").hardlink_to(log)


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self) -> str:
        """Also its instance id, so that a pod can build its IMDS address from the downward API."""
        return f"i-{self.number:017d}"

    @property
    def address(self) -> str:
        return network.address(self.number)

    def boot(self) -> None:
        folder = Path(self.name).resolve()
        (shell.LOGS / self.name).mkdir()
        self._configure(folder)
        # Made ahead of the kubelet, as kube-proxy backs off for seconds when it finds no Node.
        node = {
            "metadata": {"name": self.name},
            "spec": {"providerID": f"aws:///eu-west-1a/{self.name}"},
            "status": {"addresses": [{"type": "InternalIP", "address": self.address}]},
        }
        kubernetes.call("POST", "/api/v1/nodes", node)
        unshare = ["unshare", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--mount-proc", "--kill-child"]
        boot = [str(shell.HERE / "boot"), str(folder), self.name, self.address]
        pid = shell.start(self.name, *cgroups.create(self.name), *unshare, *boot)
        shell.wait_for(f"{self.name} to boot", (folder / "unplugged").exists, interval=0.02)
        network.plug(self.number, pid)
        (folder / "unplugged").unlink()

    def _configure(self, folder: Path) -> None:
        (folder / "cni").mkdir(parents=True)
        ipam = {"type": "host-local", "subnet": network.pod_subnet(self.number), "routes": [{"dst": "10.0.0.0/8"}]}
        cni = {"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}
        kubernetes.write(folder / "cni/pods.conflist", cni)
        containerd = CONTAINERD.format(pause=f"{images.PAUSE}:{images.TAG}", cni=folder / "cni")
        (folder / "containerd.toml").write_text(containerd)
        kubernetes.write(folder / "kubelet.json", KUBELET)
        proxy = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": str(folder.parent / "admin.json")},
            "clusterCIDR": network.PODS,
            "mode": "iptables",
            "oomScoreAdj": 0,
            # Zero leaves the machine's settings alone.
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        }
        kubernetes.write(folder / "kube-proxy.json", proxy)

    def kill(self) -> None:
        """Like a power cut: the cable goes first, so that no peer is told of a closed connection."""
        network.unplug(self.number)
        shell.kill(self.name)

    def agent_memory(self) -> tuple[float, float]:
        """The agent's resident memory in MiB: now, and at its peak."""
        for process in Path("/proc").glob("[0-9]*"):
            try:
                status, cgroup, command = ((process / name).read_text() for name in ("status", "cgroup", "cmdline"))
            except OSError:
                continue
            if command.endswith("lastcall\0run\0") and self.name in cgroup:
                sizes = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", status))
                return int(sizes["VmRSS"]) / 1024, int(sizes["VmHWM"]) / 1024
        raise shell.Failure(f"no agent runs on {self.name}")
