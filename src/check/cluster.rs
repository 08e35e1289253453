//! What else in the cluster would still drop requests when a node goes.

use std::collections::BTreeMap;

use kube::api::ListParams;
use serde::Deserialize;

use super::gate::check_gate;
use super::{Finding, Level};
use crate::k8s::raw::{Nothing, Raw, resource, resource_of};
use crate::k8s::{Failure, Kubernetes, facts};
use crate::model::names::KARPENTER_TAINT;
use crate::model::{Kind, Labels, Taint, WorkloadKind, counted};

const CHECK: &str = "Cluster";
const KEEP_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/enable-ds-eviction";
/// Parts of the names of DaemonSets that other pods' traffic or volumes depend on.
const PLUMBING: &[&str] = &[
    "kube-proxy",
    "aws-node",
    "cni",
    "calico",
    "cilium",
    "flannel",
    "csi",
    "ingress",
    "traefik",
    "envoy",
    "haproxy",
    "node-local-dns",
];
const OTHER_HANDLERS: &[&str] =
    &["node-termination-handler", "lifecycle-manager", "spot-termination-handler", "node-drainer", "kubedrainer"];

#[derive(Default)]
pub struct Neighbours {
    pub findings: Vec<Finding>,
    /// The autoscaler that evicts pods here, if there is one and the gate does not hold its evictions.
    pub drainer: Option<&'static str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Templated {
    replicas: Option<u32>,
    template: Template,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Template {
    metadata: TemplateMetadata,
    spec: TemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateMetadata {
    labels: Labels,
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TemplateSpec {
    containers: Vec<Container>,
    tolerations: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    image: String,
    command: Vec<String>,
    args: Vec<String>,
}

/// A Deployment, StatefulSet or DaemonSet, as far as these checks care.
struct App {
    namespace: String,
    name: String,
    /// Its name, images and arguments.
    signature: String,
    labels: Labels,
    evicted_by_autoscaler: Option<bool>,
    evicted_by_karpenter: bool,
}

impl App {
    fn read(raw: Raw<Templated, Nothing>) -> Option<Self> {
        let name = raw.name();
        let Template { metadata, spec } = raw.spec.template;
        let words = spec.containers.iter().flat_map(|container| {
            let eviction_flags =
                container.command.iter().chain(&container.args).filter(|word| word.contains("daemonset-eviction"));
            [&container.image].into_iter().chain(eviction_flags)
        });
        (raw.spec.replicas != Some(0)).then(|| Self {
            namespace: raw.metadata.namespace.unwrap_or_default(),
            signature: words.fold(name.clone(), |all, word| all + " " + word),
            name,
            evicted_by_autoscaler: metadata.annotations.get(KEEP_ANNOTATION).map(|value| value == "true"),
            evicted_by_karpenter: !spec
                .tolerations
                .iter()
                .any(|toleration| facts::tolerates(toleration, KARPENTER_TAINT)),
            labels: metadata.labels,
        })
    }

    fn is_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.signature.contains(name))
    }
}

pub async fn check_cluster(kubernetes: &Kubernetes) -> Neighbours {
    inspect(kubernetes)
        .await
        .unwrap_or_else(|failure| Neighbours { findings: vec![Finding::skipped(CHECK, failure)], drainer: None })
}

async fn inspect(kubernetes: &Kubernetes) -> Result<Neighbours, Failure> {
    let list = async |kind: kube::core::ApiResource| kubernetes.list(&kind, "", ListParams::default(), App::read).await;
    let (mut apps, daemon_sets) = tokio::try_join!(
        list(resource_of(Kind::Workload(WorkloadKind::Deployment))),
        list(resource("apps", "v1", "DaemonSet"))
    )?;
    let mut findings = Vec::new();

    let handlers: Vec<&App> = apps.iter().chain(&daemon_sets).filter(|app| app.is_any(OTHER_HANDLERS)).collect();
    if !handlers.is_empty() {
        let message = format!(
            "another termination handler runs here, and evicts pods before they are replaced: {}",
            name_some(&handlers)
        );
        findings.push(Finding::warning(CHECK, message, "remove it, and its lifecycle hook"));
    }

    let autoscaler = apps.iter().find(|app| app.is_any(&["cluster-autoscaler"]));
    let karpenter = apps.iter().any(|app| app.is_any(&["karpenter"]));
    let mut warn_of_plumbing = |drainer: &str, is_evicted: &dyn Fn(&App) -> bool, fix: String| {
        let at_risk =
            daemon_sets.iter().filter(|set| set.is_any(PLUMBING) && !set.is_any(OTHER_HANDLERS) && is_evicted(set));
        let at_risk: Vec<&App> = at_risk.collect();
        if !at_risk.is_empty() {
            let message = format!(
                "{drainer} evicts these DaemonSets while the node still takes traffic: {}",
                name_some(&at_risk)
            );
            findings.push(Finding::warning(CHECK, message, fix));
        }
    };
    if let Some(autoscaler) = autoscaler {
        let by_default = !autoscaler.is_any(&["daemonset-eviction-for-occupied-nodes=false"]);
        let fix = format!("annotate their pods {KEEP_ANNOTATION}: \"false\"");
        warn_of_plumbing("the cluster autoscaler", &|set| set.evicted_by_autoscaler.unwrap_or(by_default), fix);
    }
    if karpenter {
        warn_of_plumbing("Karpenter", &|set| set.evicted_by_karpenter, format!("let them tolerate {KARPENTER_TAINT}"));
    }

    let drainer = autoscaler.map(|_| "the cluster autoscaler").or(karpenter.then_some("Karpenter"));
    let is_gated = drainer.is_some() && check_gate(kubernetes).await.level == Level::Ok;
    let drainer = drainer.filter(|_| !is_gated);
    if let Some(drainer) = drainer {
        apps.extend(list(resource_of(Kind::Workload(WorkloadKind::StatefulSet))).await?);
        let selector = |raw: Raw| Some((raw.metadata.namespace.clone()?, facts::budget(&raw).selector?));
        let mut budgets: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for (namespace, selector) in
            kubernetes.list(&resource_of(Kind::Budget), "", ListParams::default(), selector).await?
        {
            budgets.entry(namespace).or_default().push(selector);
        }
        let is_bare = |app: &&App| {
            !budgets.get(&app.namespace).into_iter().flatten().any(|selector| selector.matches(&app.labels))
        };
        let bare: Vec<&App> =
            apps.iter().filter(is_bare).filter(|app| !app.is_any(&["cluster-autoscaler", "karpenter"])).collect();
        if !bare.is_empty() {
            findings.push(unbudgeted(
                drainer,
                &format!("{} with no budget: {}", counted(bare.len(), "app"), name_some(&bare)),
            ));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::ok(CHECK, "no other drainer puts requests at risk"));
    }
    Ok(Neighbours { findings, drainer })
}

pub fn unbudgeted(drainer: &str, what: &str) -> Finding {
    let fix = "run the gate (gate.enabled in the chart), or give each a PodDisruptionBudget that allows one disruption \
        (at 0, no node is ever chosen)";
    Finding::warning(CHECK, format!("{drainer} may evict before a replacement is ready; {what}"), fix)
}

fn name_some(apps: &[&App]) -> String {
    super::name_some(&Vec::from_iter(apps.iter().map(|app| format!("{}/{}", app.namespace, app.name))))
}
