//! Reports what happened: in the log, in Events, in metrics and through the webhook.

pub mod metrics;
pub mod webhook;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use tokio::time::timeout;

use crate::k8s::Kubernetes;
use crate::model::time::{Time, millis};
use crate::model::{Action, Call, CallKey, ConsulCall, Event, Observation, Outcome, PodChange, Reason};
use webhook::Webhook;

pub use metrics::Metrics;

/// How long the webhook waits to learn from the Event whether an earlier run has reported this already.
const EVENT_WAIT: Duration = millis(700);

#[derive(Default)]
pub struct Reporter {
    pub metrics: Arc<Metrics>,
    webhook: Option<Webhook>,
    /// As it was set, or else as it was first learned.
    cluster_name: OnceLock<String>,
    vpc: Option<String>,
    /// The drain, and the kinds of trouble in it that the webhook has been sent.
    posted: Mutex<(Option<Time>, BTreeSet<Reason>)>,
    /// The calls whose last attempt failed, so that each outage is logged once.
    failing: Mutex<BTreeSet<CallKey>>,
}

impl Reporter {
    pub fn new(
        metrics: Arc<Metrics>,
        webhook: Option<Webhook>,
        cluster_name: Option<String>,
        vpc: Option<String>,
    ) -> Self {
        let cluster_name = cluster_name.map(OnceLock::from).unwrap_or_default();
        Self { metrics, webhook, cluster_name, vpc, ..Self::default() }
    }

    pub fn learn_cluster_name(&self, name: String) {
        self.cluster_name.get_or_init(|| name);
    }

    pub async fn report(&self, kubernetes: &Kubernetes, instance: &str, node: Option<&str>, event: &Event) {
        log(instance, event);
        self.metrics.event(event);
        let mut recording = std::pin::pin!(async {
            let recorded = kubernetes.record(node?, event).await;
            recorded
                .inspect_err(|error| tracing::debug!(%error, "cannot record an Event"))
                .inspect_err(|_| self.metrics.failed("record_event"))
                .ok()
        });
        let is_new = timeout(EVENT_WAIT, &mut recording).await;
        let post = async {
            let Some(webhook) =
                self.webhook.as_ref().filter(|_| self.is_for_webhook(event) && is_new != Ok(Some(false)))
            else {
                return;
            };
            let cluster = self.cluster_name.get().or(event.location.cluster.as_ref()).or(self.vpc.as_ref());
            if let Err(error) = webhook.post(cluster.map_or("", String::as_str), instance, node, event).await {
                self.metrics.failed("post_webhook");
                tracing::warn!(error = format!("{error:#}"), "cannot post to the webhook");
            }
        };
        if is_new.is_err() {
            tokio::join!(post, recording);
        } else {
            post.await;
        }
    }

    /// The start, the end, and the first trouble of each kind: 110 blocked pods are one message.
    fn is_for_webhook(&self, event: &Event) -> bool {
        match event.reason {
            Reason::DrainStarted
            | Reason::Drained
            | Reason::DrainCalledOff
            | Reason::Paused
            | Reason::NoAgent
            | Reason::WrongNode => true,
            // A fleet's rollout would post this once an agent.
            Reason::CheckFailed => false,
            reason if event.is_warning() => {
                let mut posted = self.posted.lock().unwrap_or_else(PoisonError::into_inner);
                if posted.0 != event.drain {
                    *posted = (event.drain, BTreeSet::new());
                }
                posted.1.insert(reason)
            }
            _ => false,
        }
    }

    pub fn observed(&self, observation: &Observation) {
        if matches!(observation, Observation::WatchFailed(..)) {
            self.metrics.failed("watch");
        }
    }

    /// The key of a write that Kubernetes has accepted, which may yet prove to have had no effect.
    pub fn written(&self, observation: &Observation) -> Option<CallKey> {
        if let Observation::Answered(action, Ok(Outcome::Written(_))) = observation { Some(action.key()) } else { None }
    }

    pub fn judged(&self, key: &CallKey, call: &Call) {
        let Some(error) = &call.error else { return };
        self.metrics.failed(key.operation);
        if call.failures == 1 {
            tracing::warn!(operation = key.operation, object = key.object, error, "a call failed");
        }
    }

    pub fn called(&self, action: &Action, result: &Result<Outcome, String>) {
        let key = action.key();
        let mut failing = self.failing.lock().unwrap_or_else(PoisonError::into_inner);
        match result {
            Ok(outcome) => {
                failing.remove(&key);
                self.metrics.succeeded(action, outcome);
                log_change(action, outcome);
            }
            Err(error) => {
                self.metrics.failed(key.operation);
                let object = if let Action::ChangePod(pod, _) = action { pod.to_string() } else { key.object.clone() };
                if failing.insert(key.clone()) {
                    tracing::warn!(operation = key.operation, object, error, "a call failed");
                }
            }
        }
    }
}

fn log(instance: &str, event: &Event) {
    let (reason, pod) = (format!("{:?}", event.reason), event.pod.as_ref().map(ToString::to_string));
    let report = event.report.as_ref().map(|report| tracing::field::display(serde_json::json!(report)));
    // A line break in someone's annotation must not start a line of the log.
    let message = event.message.replace(char::is_control, " ");
    if event.is_warning() {
        tracing::warn!(reason, instance, pod, report, "{message}");
    } else {
        tracing::info!(reason, instance, pod, report, "{message}");
    }
}

fn log_change(action: &Action, outcome: &Outcome) {
    match (action, outcome) {
        (Action::UpdateNode(change), Outcome::Written(_)) => {
            if let Some(cordon) = change.cordon {
                tracing::info!(
                    node = change.name,
                    "{}",
                    if cordon { "cordoned the node" } else { "uncordoned the node" }
                );
            }
            if let Some(label) = change.labels.get(crate::model::names::EXCLUSION_LABEL) {
                tracing::info!(
                    node = change.name,
                    "{} the load balancer exclusion label",
                    if label.as_deref() == Some("true") { "set" } else { "removed" }
                );
            }
        }
        (Action::ChangePod(pod, PodChange::Evict { evacuated: true, .. }), Outcome::Done) => {
            tracing::info!(%pod, "evicted a pod after its replacement")
        }
        (Action::ChangePod(pod, PodChange::Evict { .. }), Outcome::Done) => tracing::info!(%pod, "evicted a pod"),
        (Action::ChangePod(pod, PodChange::Reattach(_)), Outcome::Written(_)) => {
            tracing::info!(%pod, "gave a pod back to its ReplicaSet")
        }
        (Action::ChangePod(pod, PodChange::SetNotReady { .. }), Outcome::Written(_)) => {
            tracing::info!(%pod, "set a pod not ready, so that it leaves its Services' endpoints")
        }
        (Action::ChangePod(pod, PodChange::SetReady { .. }), Outcome::Written(_)) => {
            tracing::info!(%pod, "set a pod ready again")
        }
        (Action::Deregister(group, targets), _) => {
            tracing::info!(group = group.name(), targets = targets.len(), "deregistered")
        }
        (Action::Register(group, targets), _) => {
            tracing::info!(group = group.name(), targets = targets.len(), "registered again")
        }
        (Action::Consul(ConsulCall::Write(changes)), Outcome::Done) => {
            tracing::info!(changes = changes.len(), "changed Consul's catalog")
        }
        (Action::Heartbeat(hook), _) => tracing::debug!(hook = hook.name, "sent a heartbeat"),
        _ => {}
    }
}
