//! Connects to the API server over HTTP/2, directly or through the kubeconfig's proxy.
//!
//! kube's own client speaks HTTP/1, where each watch and each parallel eviction costs a TLS connection, and where a dead
//! connection goes unnoticed.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryFutureExt;
use http::header::{DATE, USER_AGENT};
use http::{HeaderValue, Request, Uri};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tower::{BoxError, Service, ServiceBuilder, service_fn};

use crate::model::clock::{self, Server};
use crate::model::names;
use crate::model::time::seconds;

/// Opens another connection. The credentials are loaded once, since that may run a command.
pub type Connector = Arc<dyn Fn() -> Client + Send + Sync>;

pub fn connector(config: &Config) -> Result<Connector> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let Some(proxy) = &config.proxy_url else { return over(tcp, config) };
    if !matches!(proxy.scheme_str(), Some("http" | "https")) {
        bail!("the proxy for Kubernetes must be an http or https one");
    }
    let to_proxy = HttpsConnectorBuilder::new().with_tls_config(tls(config)?).https_or_http().enable_http1();
    let mut tunnel = Tunnel::new(proxy.clone(), to_proxy.wrap_connector(tcp));
    if let Some((user, _)) = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@')) {
        let user: Vec<u8> = percent_encoding::percent_decode_str(user).collect();
        tunnel = tunnel.with_auth(format!("Basic {}", BASE64_STANDARD.encode(user)).try_into()?);
    }
    over(tunnel, config)
}

fn tls(config: &Config) -> Result<rustls::ClientConfig> {
    config.rustls_client_config().context("cannot use the Kubernetes certificates")
}

fn over<T>(transport: T, config: &Config) -> Result<Connector>
where
    T: Service<Uri, Error: Into<BoxError>, Future: Send + 'static> + Clone + Send + Sync + 'static,
    T::Response: Connection + Read + Write + Send + Unpin + 'static,
{
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls(config)?).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        https =
            https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into().context("tls-server-name")?));
    }
    let https = https.enable_all_versions().wrap_connector(transport);
    let layers = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from);
    let namespace = config.default_namespace.clone();
    Ok(Arc::new(move || {
        let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(seconds(15))
            .http2_keep_alive_timeout(seconds(10))
            .build::<_, Body>(https.clone());
        let send = move |mut request: Request<Body>| {
            request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(names::USER_AGENT));
            let sent = clock::uptime();
            http.request(request).inspect_ok(move |response| {
                response
                    .headers()
                    .get(DATE)
                    .into_iter()
                    .for_each(|date| clock::record(Server::ApiServer, date.as_bytes(), sent))
            })
        };
        Client::new(layers.service(service_fn(send)), namespace.clone())
    }))
}
