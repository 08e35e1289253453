//! Makes the calls of the Consul sweep.

use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::consul::Consul;
use crate::driver::drive;
use crate::fleet::consul_sweep::{Call, ENTRY, Event, NodeNames, Sweep};
use crate::model::names::SHARED_FOR_CONSUL;
use crate::model::{ConsulChange, Office, TRANSACTION};
use crate::services::Services;

#[derive(Clone)]
struct Io {
    services: Arc<Services>,
    consul: Arc<Consul>,
    events: UnboundedSender<Event>,
}

pub async fn run(services: Arc<Services>, instance: String) {
    let (Some(consul), (events, inbox)) = (services.consul.clone(), unbounded_channel()) else { return };
    let (sweep, io) = (Sweep::new(&instance, fastrand::u64(..)), Io { services, consul, events });
    drive(sweep, inbox, |call| Some(io.clone().call(call).boxed()), |NodeNames| io.clone().watch().boxed()).await;
}

impl Io {
    async fn watch(self) {
        let send = |event: Event| drop(self.events.send(event));
        let (listed, changed) = (|names| send(Event::Nodes(names)), |name, exists| send(Event::Node { name, exists }));
        send(Event::WatchFailed(self.services.kubernetes.follow_node_names(listed, changed).await.to_string()));
    }

    async fn call(self, call: Call) {
        let kubernetes = &self.services.kubernetes;
        let about = |node: String, result: Result<Event>| {
            result.unwrap_or_else(|error| Event::Failed(node, format!("{error:#}")))
        };
        let event = match call {
            Call::Lease(call) => Event::Lease(kubernetes.call_lease(Office::CONSUL, call).await),
            Call::Recall => {
                let stored = kubernetes.config_map(SHARED_FOR_CONSUL).await.map_err(|error| error.to_string());
                let read = |text: &String| serde_json::from_str(text).ok();
                Event::Recalled(stored.map(|stored| stored.entries.get(ENTRY).and_then(read).unwrap_or_default()))
            }
            Call::Save(known) => {
                let saved = kubernetes.post(SHARED_FOR_CONSUL, json!({ENTRY: json!(known).to_string()}), None).await;
                Event::Saved(saved.map_err(|error| error.to_string()))
            }
            Call::List(node) => {
                about(node.clone(), self.consul.listing(&node, false).await.map(|listing| Event::Listed(node, listing)))
            }
            Call::CheckNode(node) => {
                let found = kubernetes.node(&node).await.map_err(anyhow::Error::from);
                about(node.clone(), found.map(|found| Event::Checked(node, found.is_some())))
            }
            Call::Change(node, changes) => {
                about(node.clone(), self.change(&node, &changes).await.map(|()| Event::Changed(node)))
            }
            Call::Warn(Some(node), error) => {
                return tracing::warn!(node, error, "cannot clear a dead node out of Consul");
            }
            Call::Warn(None, error) => {
                self.services.reporter.metrics.failed("sweep_consul");
                return tracing::warn!(error, "cannot look for dead nodes in Consul");
            }
        };
        let _ = self.events.send(event);
    }

    async fn change(&self, node: &str, changes: &[ConsulChange]) -> Result<()> {
        for batch in changes.chunks(TRANSACTION) {
            self.consul.change(batch).await?;
        }
        tracing::info!(node, entries = changes.len(), "removed a dead node's entries from Consul");
        Ok(())
    }
}
