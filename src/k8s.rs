//! The Kubernetes adapter.

mod advice;
mod agents;
mod calls;
mod connection;
mod events;
pub mod facts;
pub mod gate;
mod history;
mod listing;
mod pause;
pub mod raw;
mod scheduling;
mod selectors;
pub mod shared;
mod watch;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::AsyncReadExt;
use kube::api::{Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ApiResource, Request};
use kube::{Client, Config};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::model::Mistake;
use crate::model::time::seconds;
use connection::{Connector, connector};
use raw::Raw;

pub use watch::Watches;

pub const CALL_TIMEOUT: Duration = seconds(10);

/// Which cluster to talk to, and where its agents are.
#[derive(Clone, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
}

#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    connector: Connector,
    config: Arc<Config>,
}

impl Kubernetes {
    /// Unless `access` says otherwise, uses `KUBECONFIG` or the pod's service account.
    pub async fn connect(access: &Access) -> Result<Self> {
        let options = KubeConfigOptions { context: access.context.clone(), ..Default::default() };
        let mut config = match (&access.kubeconfig, &access.context) {
            (None, None) => {
                Config::infer().await.map_err(|error| anyhow!("no Kubernetes credentials (set KUBECONFIG): {error}"))?
            }
            (path, context) => {
                let file = path.as_ref().map_or_else(Kubeconfig::read, Kubeconfig::read_from);
                let file = file.map_err(|error| Mistake(format!("cannot use the kubeconfig: {error}")))?;
                let known: Vec<&str> = file.contexts.iter().map(|known| known.name.as_str()).collect();
                if let Some(context) = context.as_deref().filter(|context| !known.contains(context)) {
                    bail!(Mistake(format!(
                        "--context: the kubeconfig has no context \"{context}\"; it has {}",
                        known.join(", ")
                    )));
                }
                Config::from_custom_kubeconfig(file, &options).await.context("cannot use the kubeconfig")?
            }
        };
        // kube would retry a 429 for minutes, and that is how a disruption budget says no.
        config.default_retry = false;
        config.connect_timeout = Some(seconds(5));
        config.default_namespace = access.namespace.clone().unwrap_or(config.default_namespace);
        let connector = connector(&config)?;
        Ok(Self { client: connector(), connector, config: Arc::new(config) })
    }

    pub fn in_namespace(mut self, namespace: String) -> Self {
        Arc::make_mut(&mut self.config).default_namespace = namespace;
        self
    }

    pub fn on_new_connection(&self) -> Self {
        Self { client: (self.connector)(), ..self.clone() }
    }

    pub fn namespace(&self) -> &str {
        &self.config.default_namespace
    }

    pub fn address(&self) -> String {
        self.config.cluster_url.to_string()
    }

    /// kube's own `request` holds three copies of an answer.
    async fn fetch(&self, request: Built) -> Result<Vec<u8>, Failure> {
        let answer = async {
            let (stream, mut body) =
                (self.client.request_stream(request.map_err(kube::Error::BuildRequest)?).await?, Vec::new());
            pin!(stream).read_to_end(&mut body).await.map_err(kube::Error::ReadEvents)?;
            Ok(body)
        };
        tokio::time::timeout(CALL_TIMEOUT, answer).await.unwrap_or_else(|_| Err(Failure::timeout()))
    }

    async fn send<T: DeserializeOwned>(&self, request: Built) -> Result<T, Failure> {
        parse(&self.fetch(request).await?)
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        kind: &ApiResource,
        namespace: &str,
        name: &str,
    ) -> Result<Option<T>, Failure> {
        match self.send(path(kind, namespace).get(name, &Default::default())).await {
            Err(Failure { code: 404, .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub async fn create<T: DeserializeOwned>(
        &self,
        kind: &ApiResource,
        namespace: &str,
        object: &Value,
    ) -> Result<T, Failure> {
        self.send(path(kind, namespace).create(&Default::default(), object.to_string().into())).await
    }

    /// A strategic merge patch: `null` removes a key. The answer holds only the object's metadata.
    async fn patch<T: DeserializeOwned>(
        &self,
        kind: &ApiResource,
        namespace: &str,
        name: &str,
        patch: &Value,
    ) -> Result<T, Failure> {
        self.send(path(kind, namespace).patch_metadata(name, &PatchParams::default(), &Patch::Strategic(patch))).await
    }
}

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    Ok(serde_json::from_slice(body).map_err(kube::Error::SerdeError)?)
}

fn path(kind: &ApiResource, namespace: &str) -> Request {
    Request::new(<Raw as kube::Resource>::url_path(kind, Some(namespace).filter(|namespace| !namespace.is_empty())))
}

/// A failed call. `code` is the HTTP status, or 0 if there was no answer.
#[derive(Debug)]
pub struct Failure {
    pub code: u16,
    causes: Vec<String>,
    message: String,
}

impl Failure {
    fn timeout() -> Self {
        Self::unanswered("Kubernetes did not answer in time")
    }

    fn unanswered(message: impl Into<String>) -> Self {
        Self { code: 0, causes: Vec::new(), message: message.into() }
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self {
                code: status.code,
                causes: status
                    .details
                    .into_iter()
                    .flat_map(|details| details.causes)
                    .map(|cause| cause.reason)
                    .collect(),
                message: format!("{:.400} ({})", status.message, status.code),
            },
            other => Self::unanswered(format!("no answer from Kubernetes: {}", anyhow!(other).root_cause())),
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
