//! Keeps the gate's Secret valid, and the webhook configuration in line with it. The replicas agree through the Secret.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use tokio::sync::watch;

use super::certificate::Credentials;
use super::metrics::Metrics;
use crate::k8s::gate::Secret;
use crate::k8s::{Failure, Kubernetes};
use crate::model::names;
use crate::model::time::{Time, millis, seconds};

/// For this long at most, no eviction is held after a sync has replaced the webhook configuration.
const INTERVAL: Duration = seconds(3);

/// What the server answers with.
pub struct Serving {
    pub credentials: Credentials,
    pub tls: Arc<ServerConfig>,
}

pub async fn keep_current(kubernetes: &Kubernetes, serving: &watch::Sender<Option<Serving>>, metrics: &Metrics) {
    let mut last_error = None;
    loop {
        let pause = match reconcile(kubernetes, serving).await {
            // The other replica was quicker.
            Err(error) if error.downcast_ref::<Failure>().is_some_and(|failure| failure.code == 409) => millis(100),
            result => {
                let error = result.err().map(|error| format!("{error:#}"));
                error.iter().for_each(|_| metrics.failed("register"));
                if error.is_some() && error != last_error {
                    tracing::warn!(error, "cannot register the gate with the API server");
                }
                last_error = error;
                INTERVAL
            }
        };
        tokio::time::sleep(pause).await;
    }
}

async fn reconcile(kubernetes: &Kubernetes, serving: &watch::Sender<Option<Serving>>) -> Result<()> {
    let (host, now) = (format!("{}.{}.svc", names::GATE, kubernetes.namespace()), Time::now());
    // In this order, so that a replica with an outdated Secret has an outdated configuration too, and cannot write it.
    let configuration = kubernetes.webhook_configuration().await?;
    let configuration =
        configuration.with_context(|| format!("there is no ValidatingWebhookConfiguration {}", names::WEBHOOK))?;
    let Secret { version, entries } = kubernetes.gate_secret().await?;
    let served = serving.borrow().as_ref().map(|serving| serving.credentials.clone());

    let mut credentials = Credentials(entries);
    if credentials.need_renewal(&host, now) {
        credentials = Credentials::renew(served.as_ref().unwrap_or(&credentials), &host, now)?;
        kubernetes.write_gate_secret(&Secret { version, entries: credentials.0.clone() }, &configuration).await?;
        tracing::info!("made a new certificate");
    }
    let trust = credentials.trust(&host, now);
    let is_trusted = configuration.trust == trust;
    // A new certificate is served only a round after the API server was told of it.
    if served.is_none_or(|served| served != credentials && is_trusted) {
        serving.send_replace(Some(Serving { tls: Arc::new(credentials.server_config()?), credentials }));
    }
    if !is_trusted {
        kubernetes.set_trust(&configuration, &trust).await?;
        tracing::info!("updated the webhook configuration");
    }
    Ok(())
}
