//! Kubernetes Events.

use serde::de::IgnoredAny;
use serde_json::json;

use super::raw::core;
use super::{Failure, Kubernetes};
use crate::model::Event;
use crate::model::names::fingerprint;
use crate::model::time::Time;

impl Kubernetes {
    /// Records an Event, and returns whether it is new. Its name comes from its key, so a restarted agent cannot repeat it.
    pub async fn record(&self, node: &str, event: &Event) -> Result<bool, Failure> {
        let (namespace, name, object) = match &event.pod {
            Some(pod) => (
                pod.namespace.as_str(),
                pod.name.as_str(),
                json!({"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}),
            ),
            // As the kubelet does, which is where `kubectl describe node` looks.
            None => ("default", node, json!({"kind": "Node", "name": node, "uid": node})),
        };
        let now = Time::now().to_string();
        let body = json!({
            "metadata": {"name": format!("{}.{}", format!("{name:.200}").trim_end_matches(['.', '-']), fingerprint(&event.key()))},
            "involvedObject": object,
            "type": if event.is_warning() { "Warning" } else { "Normal" },
            "reason": event.reason,
            "message": format!("{:.1000}", event.message),
            "source": {"component": "lastcall", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        match self.create::<IgnoredAny>(&core("Event"), namespace, &body).await {
            Ok(_) => Ok(true),
            Err(Failure { code: 409, .. }) => Ok(false),
            Err(failure) => Err(failure),
        }
    }
}
