//! Makes the calls by which agents share a round of checks.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::driver::drive;
use crate::fleet::checks::{Call, Event, Outcome, SharedChecks};
use crate::model::Office;
use crate::model::names::SHARED;
use crate::services::Services;

/// Runs `check` if it falls to this agent.
pub async fn share(services: &Arc<Services>, machine: SharedChecks, check: BoxFuture<'static, Value>) -> Outcome {
    let ((events, inbox), (finish, mut finished), office) =
        (unbounded_channel(), unbounded_channel(), machine.office());
    let mut check = Some(check);
    let call = |call: Call| {
        let events = events.clone();
        match call {
            Call::Check => Some(check.take()?.map(move |found| drop(events.send(Event::Checked(found)))).boxed()),
            Call::Finish(outcome) => finish.send(outcome).ok().and(None),
            call => Some(perform(services.clone(), office, call, events).boxed()),
        }
    };
    tokio::select! {
        never = drive(machine, inbox, call, |()| async {}.boxed()) => match never {},
        outcome = finished.recv() => outcome.unwrap_or_default(),
    }
}

async fn perform(services: Arc<Services>, office: Office, call: Call, events: UnboundedSender<Event>) {
    let kubernetes = &services.kubernetes;
    let _ = events.send(match call {
        Call::Lease(call) => Event::Lease(kubernetes.call_lease(office, call).await),
        Call::Read => Event::Read(
            kubernetes.config_map(SHARED).await.map(|shared| shared.entries).map_err(|failure| failure.code == 403),
        ),
        Call::Publish(entries) => {
            let _ = kubernetes.post(SHARED, entries, None).await;
            Event::Published
        }
        Call::Check | Call::Finish(_) => return,
    });
}
