//! `lastcall gate`: an admission webhook that holds another drainer's eviction until the node's agent has moved the pod.

mod admission;
mod certificate;
mod lookup;
mod metrics;
mod recorder;
mod registration;
mod review;
mod server;
pub mod verdict;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{FutureExt, StreamExt};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook_tokio::Signals;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::config::GateConfig;
use crate::k8s::{Access, Kubernetes};
use crate::model::time::{backoff, seconds};
use admission::Admission;
use metrics::Metrics;

const PROBE_INTERVAL: Duration = seconds(30);
const LINGER: Duration = seconds(5);

pub async fn run(config: GateConfig, access: &Access) -> Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT]).context("cannot handle signals")?;
    let listener = TcpListener::bind(config.listen)
        .await
        .with_context(|| format!("cannot listen on {} (--admission-listen)", config.listen))?;
    let kubernetes = Kubernetes::connect(access).await?;
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!(version, listen = %listener.local_addr()?, kubernetes = kubernetes.address(), "starting");

    let metrics = Arc::new(Metrics::default());
    let (publisher, serving) = watch::channel(None);
    let admission = Arc::new(Admission::new(kubernetes.clone(), metrics.clone()));
    // The API server goes on calling a pod for a moment after it is told to stop, and a refused call lets an eviction through.
    let end = signals.next().then(|_| sleep(LINGER));
    tokio::select! {
        () = server::serve(listener, serving, admission, metrics.clone(), end) => {}
        () = registration::keep_current(&kubernetes, &publisher, &metrics) => {}
        () = probe(&kubernetes, &metrics) => {}
    }
    tracing::info!("stopped");
    Ok(())
}

/// `failurePolicy: Ignore` hides a gate that cannot be reached, so the gate asks the API server to call it.
async fn probe(kubernetes: &Kubernetes, metrics: &Metrics) {
    // The first few fail while the Service has no ready endpoint.
    const WORTH_A_WARNING: u32 = 10;
    let mut failures: u32 = 0;
    loop {
        let answer = kubernetes.probe_gate(kubernetes.namespace()).await;
        let is_reached = matches!(answer, Ok(true));
        failures = if is_reached { 0 } else { failures.saturating_add(1) };
        if !is_reached {
            metrics.failed("probe");
        }
        if metrics.reached.set(is_reached.into()) == 0 && is_reached {
            tracing::info!("the API server reaches the gate");
        } else if failures == WORTH_A_WARNING {
            let error = answer.err().map(tracing::field::display);
            tracing::warn!(
                error,
                "the API server does not reach the gate, so no eviction is held; see `lastcall check`"
            );
        }
        sleep(if is_reached { PROBE_INTERVAL } else { backoff(failures, PROBE_INTERVAL, fastrand::f64()) }).await;
    }
}
