//! Reaches Consul as its own command does, by the same variables.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, ClientBuilder, Identity, Method, StatusCode, Url};
use serde_json::Value;

use crate::model::parse_switch;
use crate::model::time::seconds;

pub const ADDRESS: &str = "CONSUL_HTTP_ADDR";

pub struct Connection {
    http: reqwest::Client,
    base: Url,
    token: Option<String>,
    /// Read at each call, since tokens are rotated.
    token_file: Option<PathBuf>,
    basic_auth: Option<String>,
}

pub struct Answer {
    pub status: StatusCode,
    pub text: String,
    pub filtered: bool,
}

impl Answer {
    pub fn read<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        ensure!(self.status.is_success(), "Consul answered {}: {:.200}", self.status, self.text.trim());
        serde_json::from_str(&self.text).context("Consul gave an unreadable answer")
    }
}

/// Sends every name to one host, so that the URL can carry the name that the certificate is for.
struct Alias(String);

impl Resolve for Alias {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host(format!("{host}:0")).await?) as Addrs) })
    }
}

impl Connection {
    /// `None` if `CONSUL_HTTP_ADDR` is not set. An error names the variable at fault.
    pub fn from_environment(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let variable =
            |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let switch = |name: &str| {
            variable(name).map(|text| parse_switch(&text).map_err(|why| anyhow!("{name}: {why}"))).transpose()
        };
        let Some(address) = variable(ADDRESS) else { return Ok(None) };
        let mut client =
            reqwest::Client::builder().no_proxy().timeout(seconds(10)).user_agent(crate::model::names::USER_AGENT);
        // A redirect would carry the token to another host.
        client = client.redirect(reqwest::redirect::Policy::none());
        let scheme = if switch("CONSUL_HTTP_SSL")? == Some(true) { "https" } else { "http" };
        let url = match address.split_once("://") {
            Some(("unix", path)) => {
                client = client.unix_socket(path);
                "http://localhost".to_owned()
            }
            Some((given, rest)) if given.eq_ignore_ascii_case("http") => format!("{scheme}://{rest}"),
            Some(_) => address,
            None => format!("{scheme}://{address}"),
        };
        let base = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut base = base.with_context(|| {
            format!("{ADDRESS}: not an address such as consul.example:8500 or https://consul.example:8501")
        })?;

        if base.scheme() == "https" {
            client = with_tls(client, variable)?
                .tls_danger_accept_invalid_certs(switch("CONSUL_HTTP_SSL_VERIFY")? == Some(false));
            if let Some(name) = variable("CONSUL_TLS_SERVER_NAME") {
                client = client.dns_resolver(Alias(base.host_str().unwrap_or_default().to_owned()));
                base.set_host(Some(&name)).context("CONSUL_TLS_SERVER_NAME")?;
            }
        } else {
            client = client.tls_certs_only([]);
        }
        Ok(Some(Self {
            http: client.build().context("Consul's TLS variables")?,
            base,
            token: variable("CONSUL_HTTP_TOKEN"),
            token_file: variable("CONSUL_HTTP_TOKEN_FILE").map(PathBuf::from),
            basic_auth: variable("CONSUL_HTTP_AUTH"),
        }))
    }

    pub fn has_token(&self) -> bool {
        self.token.is_some() || self.token_file.is_some()
    }

    /// Each part of `path` is escaped, so a name cannot become part of the route.
    pub async fn send(
        &self,
        method: Method,
        path: &[&str],
        query: &[(&str, &str)],
        body: Option<Value>,
    ) -> Result<Answer> {
        let mut url = self.base.clone();
        url.path_segments_mut().map_err(|()| anyhow!("{ADDRESS} has no path"))?.pop_if_empty().push("v1").extend(path);
        url.query_pairs_mut().extend_pairs(query);
        let mut request = self.http.request(method, url);
        let from_file = self
            .token_file
            .as_ref()
            .map(std::fs::read_to_string)
            .transpose()
            .context("cannot read CONSUL_HTTP_TOKEN_FILE")?;
        if let Some(token) = from_file.as_ref().or(self.token.as_ref()) {
            request = request.header("X-Consul-Token", token.trim());
        }
        if let Some(auth) = &self.basic_auth {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        if let Some(body) = body {
            request = request.json(&body);
        }
        let unanswered =
            |error: reqwest::Error| anyhow!("no answer from Consul: {}", anyhow!(error.without_url()).root_cause());
        let response = request.send().await.map_err(unanswered)?;
        let filtered = response.headers().get("X-Consul-Results-Filtered-By-ACLs").is_some_and(|value| value == "true");
        Ok(Answer { status: response.status(), filtered, text: response.text().await.map_err(unanswered)? })
    }
}

fn with_tls(mut client: ClientBuilder, variable: impl Fn(&str) -> Option<String>) -> Result<ClientBuilder> {
    let read = |name: &str, path: PathBuf| {
        std::fs::read(&path).with_context(|| format!("{name}: cannot read {}", path.display()))
    };
    let mut roots = Vec::new();
    if let Some(path) = variable("CONSUL_CACERT") {
        roots.extend(Certificate::from_pem_bundle(&read("CONSUL_CACERT", path.into())?).context("CONSUL_CACERT")?);
        ensure!(!roots.is_empty(), "CONSUL_CACERT: it holds no PEM certificate");
    } else if let Some(folder) = variable("CONSUL_CAPATH") {
        for file in std::fs::read_dir(folder).context("CONSUL_CAPATH")?.flatten().filter(|file| file.path().is_file()) {
            roots.extend(Certificate::from_pem_bundle(&read("CONSUL_CAPATH", file.path())?).context("CONSUL_CAPATH")?);
        }
    }
    if !roots.is_empty() {
        client = client.tls_certs_only(roots);
    }
    match (variable("CONSUL_CLIENT_CERT"), variable("CONSUL_CLIENT_KEY")) {
        (None, None) => Ok(client),
        (Some(certificate), Some(key)) => {
            let both =
                [read("CONSUL_CLIENT_CERT", certificate.into())?, read("CONSUL_CLIENT_KEY", key.into())?].join(&b'\n');
            Ok(client.identity(Identity::from_pem(&both).context("CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY")?))
        }
        _ => Err(anyhow!("CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY: one is set without the other")),
    }
}
