//! Describes a workload, with its budget and its Service.

use std::time::Duration;

use serde_json::{Value, json};

use crate::kubelet::{BROKEN, LEASE, RUN, START, STOP, STUCK};
use crate::{Machine, merge, seconds};

#[derive(Clone)]
pub struct App {
    pub name: String,
    pub replicas: usize,
    pub(crate) namespace: Option<String>,
    kind: &'static str,
    spec: Value,
    template: Value,
    companions: Vec<Value>,
}

impl App {
    fn new(kind: &'static str, name: &str, replicas: usize) -> Self {
        let template = json!({
            "metadata": {"labels": {"app": name}},
            "spec": {"containers": [{"name": "app", "image": "app"}]},
        });
        let spec = json!({"selector": {"matchLabels": {"app": name}}});
        Self { name: name.to_owned(), replicas, namespace: None, kind, spec, template, companions: Vec::new() }
    }

    pub fn deployment(name: &str, replicas: usize) -> Self {
        Self::new("Deployment", name, replicas).spec(json!({"replicas": replicas}))
    }

    /// Its pods take a second to stop. If a successor of the same name came before the disruption controller had seen
    /// that, a budget would count it as disrupted for two minutes.
    pub fn stateful_set(name: &str, replicas: usize) -> Self {
        let spec = json!({"replicas": replicas, "podManagementPolicy": "Parallel"});
        Self::new("StatefulSet", name, replicas).spec(spec).stops_in(seconds(1))
    }

    pub fn replica_set(name: &str, replicas: usize) -> Self {
        Self::new("ReplicaSet", name, replicas).spec(json!({"replicas": replicas}))
    }

    /// `nodes` is how many pods to wait for.
    pub fn daemon_set(name: &str, nodes: usize) -> Self {
        Self::new("DaemonSet", name, nodes)
    }

    /// One pod with no controller.
    pub fn pod(name: &str) -> Self {
        Self::new("Pod", name, 1)
    }

    /// 13 pods of 7 Deployments, which start in 3 s and stop in 1 s.
    pub fn under_mixed_budgets() -> [Self; 7] {
        [
            Self::deployment("single", 1),
            Self::deployment("single-guarded", 1).budget(json!({"minAvailable": 1})),
            Self::deployment("none-unavailable", 2).budget(json!({"maxUnavailable": 0})),
            Self::deployment("all-available", 2).budget(json!({"minAvailable": "100%"})),
            Self::deployment("one-unavailable", 3).budget(json!({"maxUnavailable": 1})),
            Self::deployment("half", 2).budget(json!({"minAvailable": "50%"})),
            Self::deployment("unguarded", 2),
        ]
        .map(|app| app.starts_in(seconds(3)).stops_in(seconds(1)))
    }

    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self }
    }

    /// Merges into the workload's spec.
    pub fn spec(mut self, patch: Value) -> Self {
        merge(&mut self.spec, patch);
        self
    }

    /// Merges into its pods' spec.
    pub fn pod_spec(mut self, patch: Value) -> Self {
        merge(&mut self.template["spec"], patch);
        self
    }

    pub fn container(mut self, patch: Value) -> Self {
        merge(&mut self.template["spec"]["containers"][0], patch);
        self
    }

    pub fn on_host_port(self, port: u16) -> Self {
        self.container(json!({"ports": [{"containerPort": 80, "hostPort": port}]}))
    }

    pub fn label(mut self, name: &str, value: &str) -> Self {
        self.template["metadata"]["labels"][name] = json!(value);
        self
    }

    pub fn annotate(mut self, name: &str, value: &str) -> Self {
        self.template["metadata"]["annotations"][name] = json!(value);
        self
    }

    /// Its pods prefer these nodes, and go elsewhere when those are cordoned.
    pub fn on<'a>(self, machines: impl IntoIterator<Item = &'a Machine>) -> Self {
        let names: Vec<&str> = machines.into_iter().map(|machine| machine.node.as_str()).collect();
        let preference =
            json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]});
        self.pod_spec(json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]}}}))
    }

    /// No two of its pods share a value of that node label.
    pub fn apart_by(self, key: &str) -> Self {
        let term = json!({"labelSelector": {"matchLabels": {"app": self.name}}, "topologyKey": key});
        self.pod_spec(
            json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}),
        )
    }

    pub fn spread_by(self, key: &str, when_unsatisfiable: &str, match_label_keys: &[&str]) -> Self {
        let rule = json!({
            "topologyKey": key,
            "maxSkew": 1,
            "whenUnsatisfiable": when_unsatisfiable,
            "labelSelector": {"matchLabels": {"app": self.name}},
            "matchLabelKeys": match_label_keys,
        });
        self.pod_spec(json!({"topologySpreadConstraints": [rule]}))
    }

    /// For a bare pod: its own name, where several belong to one app.
    pub fn named(mut self, name: &str) -> Self {
        self.template["metadata"]["name"] = json!(name);
        self
    }

    /// For a bare pod: makes that object its controller.
    pub fn owned_by(mut self, owner: &Value) -> Self {
        let (name, uid) = (&owner["metadata"]["name"], &owner["metadata"]["uid"]);
        let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": true});
        self.template["metadata"]["ownerReferences"] = json!([reference]);
        self
    }

    /// A pod is ready only once no other pod of the app is.
    pub fn needs_lease(self) -> Self {
        self.annotate(LEASE, "true")
    }

    /// An init container runs for its start time.
    pub fn initializes(self) -> Self {
        self.pod_spec(json!({"initContainers": [{"name": "init", "image": "app"}]}))
    }

    pub fn starts_in(self, time: Duration) -> Self {
        self.annotate(START, &time.as_millis().to_string())
    }

    pub fn stops_in(self, time: Duration) -> Self {
        self.annotate(STOP, &time.as_millis().to_string())
    }

    pub fn finishes_in(self, time: Duration) -> Self {
        self.annotate(RUN, &time.as_millis().to_string()).pod_spec(json!({"restartPolicy": "Never"}))
    }

    pub fn never_stops(self) -> Self {
        self.annotate(STUCK, "true")
    }

    pub fn never_starts(self, reason: &str) -> Self {
        Self { replicas: 0, ..self.annotate(BROKEN, reason) }
    }

    pub fn grace(self, seconds: u32) -> Self {
        self.pod_spec(json!({"terminationGracePeriodSeconds": seconds}))
    }

    pub fn max_surge(self, surge: u32) -> Self {
        self.spec(json!({"strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1}}}))
    }

    pub fn claim(self, name: &str) -> Self {
        self.pod_spec(json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]}))
    }

    /// Adds a PodDisruptionBudget, such as `{"minAvailable": 1}`.
    pub fn budget(self, spec: Value) -> Self {
        let name = format!("{}-{}", self.name, self.companions.len());
        let selector = json!({"selector": {"matchLabels": {"app": self.name}}});
        self.with("policy/v1", "PodDisruptionBudget", name, selector, spec)
    }

    /// Adds a Service, whose spec `patch` is merged into.
    pub fn service(self, patch: Value) -> Self {
        let (name, spec) = (self.name.clone(), json!({"selector": {"app": self.name}, "ports": [{"port": 80}]}));
        self.with("v1", "Service", name, spec, patch)
    }

    pub(crate) fn has_service(&self) -> bool {
        self.companions.iter().any(|companion| companion["kind"] == "Service")
    }

    fn with(mut self, version: &str, kind: &str, name: String, mut spec: Value, patch: Value) -> Self {
        merge(&mut spec, patch);
        self.companions.push(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}));
        self
    }

    pub(crate) fn objects(&self, world: &str) -> Vec<Value> {
        let mut template = self.template.clone();
        let own = json!({crate::world::LABEL: world});
        merge(&mut template, json!({"metadata": {"labels": own}, "spec": {"nodeSelector": own}}));
        let mut object = match self.kind {
            "Pod" => template,
            _ => json!({"spec": self.clone().spec(json!({"template": template})).spec}),
        };
        let version = if self.kind == "Pod" { "v1" } else { "apps/v1" };
        let name = object["metadata"]["name"].as_str().unwrap_or(&self.name).to_owned();
        merge(&mut object, json!({"apiVersion": version, "kind": self.kind, "metadata": {"name": name}}));
        self.companions.iter().cloned().chain([object]).collect()
    }
}
