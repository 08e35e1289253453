//! A real Consul, and a stand-in for the two parts of consul-k8s that write to its catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::{Value, json};
use sha1::{Digest, Sha1};
use tokio::process::{Child, Command};

use crate::{PodRecord, World, free_port, merge, millis, tools, until};

pub const ROOT_TOKEN: &str = "00000000-0000-4000-8000-000000000000";
pub const SYNC_NODE: &str = "k8s-sync";

#[derive(Clone)]
pub struct Consul {
    pub address: String,
    http: reqwest::Client,
    server: Arc<Mutex<Child>>,
    history: Arc<Mutex<History>>,
}

#[derive(Clone, Default)]
pub struct History {
    /// When each instance was first seen unhealthy, by id.
    pub critical: BTreeMap<String, Instant>,
    /// Each service's fewest healthy instances since `watch`.
    pub fewest_healthy: BTreeMap<String, usize>,
}

/// How the stand-in behaves for one app.
#[derive(Clone, Copy, Default)]
pub struct Writer {
    /// As catalog sync, rather than as the mesh's endpoints controller.
    pub synced: bool,
    /// How long after a pod is ready it is registered.
    pub lag: Duration,
    /// How long after a pod has gone it is deregistered, if ever.
    pub cleans_up: Option<Duration>,
}

impl Consul {
    /// `extra` is merged into its configuration.
    pub async fn start(extra: Value) -> Self {
        let port = free_port();
        let ports = json!({"http": port, "dns": -1, "grpc": -1, "serf_wan": -1, "serf_lan": free_port(), "server": free_port()});
        let mut config =
            json!({"bind_addr": "127.0.0.1", "node_name": "server", "disable_update_check": true, "ports": ports});
        merge(&mut config, extra);
        let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        let mut command = Command::new(tools::consul());
        command
            .env_clear()
            .env("GOMAXPROCS", "1")
            .args(["agent", "-dev", "-log-level=err", "-config-file"])
            .arg(file.path())
            .stdout(Stdio::null())
            .kill_on_drop(true);
        let consul = Self {
            address: format!("127.0.0.1:{port}"),
            http: reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
            server: Arc::new(Mutex::new(command.spawn().unwrap())),
            history: Arc::default(),
        };
        until("Consul has a leader", async || {
            consul.request(Method::GET, "catalog/nodes", Value::Null).await.is_some_and(|nodes| nodes[0].is_object())
        })
        .await;
        consul
    }

    /// With the management token. `None` on any failure.
    pub async fn request(&self, method: Method, path: &str, body: Value) -> Option<Value> {
        let request = self
            .http
            .request(method, format!("http://{}/v1/{path}", self.address))
            .header("X-Consul-Token", ROOT_TOKEN);
        request.json(&body).send().await.ok()?.error_for_status().ok()?.json().await.ok()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.request(Method::GET, path, Value::Null).await.unwrap()
    }

    pub async fn put(&self, path: &str, body: Value) -> Value {
        self.request(Method::PUT, path, body).await.unwrap_or_else(|| panic!("Consul refused {path}"))
    }

    /// The ids of a catalog node's services, or `None` if there is no such node.
    pub async fn services_on(&self, node: &str) -> Option<Vec<String>> {
        let listed = self.get(&format!("catalog/node/{node}")).await;
        listed["Node"]
            .is_object()
            .then(|| listed["Services"].as_object().into_iter().flatten().map(|(id, _)| id.clone()).collect())
    }

    /// Sends the server a signal such as `STOP` or `KILL`.
    pub fn signal(&self, signal: &str) {
        tools::signal(self.server.lock().unwrap().id().unwrap(), signal);
    }

    pub fn history(&self) -> History {
        self.history.lock().unwrap().clone()
    }

    /// Records the health of services from now on.
    pub fn watch(&self, world: &World) {
        let consul = self.clone();
        world.spawn(async move {
            while let Some(checks) = consul.request(Method::GET, "health/state/any", Value::Null).await {
                consul.history.lock().unwrap().record(checks.as_array().unwrap());
                tokio::time::sleep(millis(50)).await;
            }
        });
    }

    /// Registers the pods of the apps whose names start with `app`, and keeps writing their checks as passing.
    pub fn register(&self, world: &World, app: &str, writer: Writer) {
        let (consul, pods, app, namespace) = (self.clone(), world.records(), app.to_owned(), world.name.clone());
        world.spawn(async move {
            let mut removed = BTreeSet::new();
            loop {
                let is_listed = |pod: &PodRecord| {
                    pod.app.starts_with(&app) && pod.first_ready.is_some_and(|ready| ready.elapsed() >= writer.lag)
                };
                let listed: Vec<(String, PodRecord)> =
                    pods.lock().unwrap().pods.clone().into_iter().filter(|(_, pod)| is_listed(pod)).collect();
                for (uid, pod) in listed {
                    let entry = registration(&namespace, &uid, &pod, writer.synced);
                    if pod.is_running() {
                        consul.request(Method::PUT, "catalog/register", entry).await;
                    } else if pod.gone.zip(writer.cleans_up).is_some_and(|(gone, wait)| gone.elapsed() >= wait)
                        && removed.insert(uid)
                    {
                        consul
                            .request(
                                Method::PUT,
                                "catalog/deregister",
                                json!({"Node": entry["Node"], "ServiceID": entry["Service"]["ID"]}),
                            )
                            .await;
                    }
                }
                tokio::time::sleep(millis(300)).await;
            }
        });
    }
}

impl History {
    fn record(&mut self, checks: &[Value]) {
        let mut healthy: BTreeMap<(&str, &str, &str), bool> = BTreeMap::new();
        for check in checks {
            let key = ["ServiceName", "Node", "ServiceID"].map(|field| check[field].as_str().unwrap());
            *healthy.entry(key.into()).or_insert(true) &= check["Status"] == "passing";
        }
        let mut counts: BTreeMap<String, usize> =
            self.fewest_healthy.keys().map(|service| (service.clone(), 0)).collect();
        for ((service, _, id), is_healthy) in healthy {
            *counts.entry(service.to_owned()).or_default() += usize::from(is_healthy);
            if !is_healthy {
                self.critical.entry(id.to_owned()).or_insert_with(Instant::now);
            }
        }
        for (service, count) in counts {
            self.fewest_healthy.entry(service).and_modify(|fewest| *fewest = count.min(*fewest)).or_insert(count);
        }
    }
}

pub fn instance_id(pod: &PodRecord, synced: bool) -> String {
    let digest = Sha1::digest(format!("{}-{}", pod.app, pod.address.as_deref().unwrap_or_default()));
    if synced { format!("{}-{:.12}", pod.app, hex::encode(digest)) } else { format!("{}-{}", pod.name, pod.app) }
}

/// What consul-k8s sends to `catalog/register` for a pod.
pub fn registration(namespace: &str, uid: &str, pod: &PodRecord, synced: bool) -> Value {
    let (id, node) = (instance_id(pod, synced), pod.node.as_deref().unwrap());
    let (holder, node_meta, meta) = if synced {
        let meta = json!({"external-source": "kubernetes", "external-k8s-ns": namespace, "external-k8s-ref-kind": "Pod",
            "external-k8s-ref-name": pod.name, "external-k8s-node-name": node});
        (SYNC_NODE.to_owned(), json!({"external-source": "kubernetes"}), meta)
    } else {
        let meta = json!({"managed-by": "consul-k8s-endpoints-controller", "synthetic-node": "true", "pod-name": pod.name,
            "pod-uid": uid, "k8s-service-name": pod.app, "k8s-namespace": namespace});
        (format!("{node}-virtual"), json!({"synthetic-node": "true"}), meta)
    };
    json!({
        "Node": holder,
        "Address": "127.0.0.1",
        "NodeMeta": node_meta,
        "Service": {"ID": id, "Service": pod.app, "Address": pod.address, "Port": 80, "Meta": meta},
        "Check": {"CheckID": format!("{namespace}/{id}"), "Name": "Kubernetes Readiness Check", "Type": "kubernetes-readiness", "Status": "passing", "ServiceID": id},
    })
}
