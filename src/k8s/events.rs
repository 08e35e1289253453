//! Kubernetes Events.

use serde::de::IgnoredAny;
use serde_json::json;

use super::raw::core;
use super::{Failure, Kubernetes};
use crate::model::Note;
use crate::model::names::fingerprint;
use crate::model::time::Time;

impl Kubernetes {
    /// Records a note as an Event, and returns whether it is new. The Event is named after the note,
    /// so a restarted agent cannot repeat it.
    pub async fn record(&self, node: &str, note: &Note) -> Result<bool, Failure> {
        let (namespace, name, object) = match &note.pod {
            Some(pod) => (
                pod.namespace.as_str(),
                pod.name.as_str(),
                json!({"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}),
            ),
            // As the kubelet does, which is where `kubectl describe node` looks.
            None => ("default", node, json!({"kind": "Node", "name": node, "uid": node})),
        };
        let now = Time::now().to_string();
        let event = json!({
            "metadata": {"name": format!("{}.{}", format!("{name:.200}").trim_end_matches(['.', '-']), fingerprint(&note.key()))},
            "involvedObject": object,
            "type": if note.reason.is_warning() { "Warning" } else { "Normal" },
            "reason": note.reason,
            "message": format!("{:.1000}", note.message),
            "source": {"component": "lastcall", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        match self.create::<IgnoredAny>(&core("Event"), namespace, &event).await {
            Ok(_) => Ok(true),
            Err(Failure { code: 409, .. }) => Ok(false),
            Err(failure) => Err(failure),
        }
    }
}
