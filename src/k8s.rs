//! The Kubernetes adapter.

mod advice;
mod calls;
mod events;
pub mod facts;
pub mod gate;
mod listing;
pub mod raw;
mod scheduling;
mod selectors;
pub mod shared;
mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::AsyncReadExt;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::api::{Patch, PatchParams};
use kube::client::ConfigExt;
use kube::core::{ApiResource, Request};
use kube::{Client, Config};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tower::{BoxError, ServiceBuilder};

use crate::model::time::seconds;
use raw::Raw;

pub use watch::Watches;

pub const CALL_TIMEOUT: Duration = seconds(10);

#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    connector: Connector,
    config: Arc<Config>,
}

impl Kubernetes {
    /// Uses `KUBECONFIG`, or the pod's service account. `namespace` replaces their default namespace.
    pub async fn connect(namespace: Option<String>) -> Result<Self> {
        let mut config =
            Config::infer().await.map_err(|error| anyhow!("no Kubernetes credentials (set KUBECONFIG): {error}"))?;
        // kube would retry a 429 for minutes, and that is how a disruption budget says no.
        config.default_retry = false;
        config.connect_timeout = Some(seconds(5));
        config.default_namespace = namespace.unwrap_or(config.default_namespace);
        let connector = connector(&config)?;
        Ok(Self { client: connector(), connector, config: Arc::new(config) })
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

/// Opens another HTTP/2 connection. The credentials are loaded once, since that may run a command.
type Connector = Arc<dyn Fn() -> Client + Send + Sync>;

/// kube's own client speaks HTTP/1, where each watch and each parallel eviction costs a TLS connection,
/// and where a dead connection goes unnoticed.
fn connector(config: &Config) -> Result<Connector> {
    if config.proxy_url.is_some() || config.tls_server_name.is_some() {
        let client = Client::try_from(config.clone())?;
        return Ok(Arc::new(move || client.clone()));
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let tls = config.rustls_client_config().context("cannot use the Kubernetes certificates")?;
    let https =
        HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_all_versions().wrap_connector(tcp);
    let layers = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_request(|mut request: http::Request<kube::client::Body>| {
            request
                .headers_mut()
                .insert(http::header::USER_AGENT, http::HeaderValue::from_static(crate::model::names::USER_AGENT));
            request
        })
        .map_err(BoxError::from);
    let namespace = config.default_namespace.clone();
    Ok(Arc::new(move || {
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(seconds(15))
            .http2_keep_alive_timeout(seconds(10))
            .build::<_, kube::client::Body>(https.clone());
        Client::new(layers.service(http), namespace.clone())
    }))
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
