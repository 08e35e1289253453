//! Calls to EC2, IAM and EventBridge. Their SDK crates are several times the size of the rest of the program, for a
//! dozen calls, so the requests are signed and sent here.

use std::time::SystemTime;

use anyhow::{Context, Result};
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_xml::decode::{Document, try_data};
use aws_types::service_config::ServiceConfigKey;
use reqwest::StatusCode;
use serde_json::Value;

use super::{Aws, Failure};
use crate::model::AWS_CALL_TIMEOUT;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Service {
    Ec2,
    Iam,
    EventBridge,
}

impl Service {
    /// In signatures and host names, and in the settings that give it another endpoint.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Ec2 => ("ec2", "EC2"),
            Self::Iam => ("iam", "IAM"),
            Self::EventBridge => ("events", "EventBridge"),
        }
    }
}

impl Aws {
    /// A call of the query protocol. Returns its XML.
    pub(super) async fn query(
        &self,
        service: Service,
        action: &str,
        fields: &[(&str, &str)],
    ) -> Result<String, Failure> {
        let version = if service == Service::Iam { "2010-05-08" } else { "2016-11-15" };
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("Action", action), ("Version", version)])
            .extend_pairs(fields)
            .finish();
        self.post(service, &[("content-type", "application/x-www-form-urlencoded")], body).await
    }

    pub(super) async fn call_event_bridge(&self, action: &str, request: Value) -> Result<Value, Failure> {
        let headers =
            [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &format!("AWSEvents.{action}"))];
        let answer = self.post(Service::EventBridge, &headers, request.to_string()).await?;
        Ok(serde_json::from_str(&answer).unwrap_or_default())
    }

    async fn post(&self, service: Service, headers: &[(&str, &str)], body: String) -> Result<String, Failure> {
        let answer = tokio::time::timeout(AWS_CALL_TIMEOUT, self.send(service, headers, body)).await;
        match answer.context("timed out").flatten().map_err(|error| Failure::unanswered(error.root_cause()))? {
            (status, body) if status.is_success() => Ok(body),
            (status, body) => Err(refusal(&body).unwrap_or_else(|| Failure::unanswered(status))),
        }
    }

    async fn send(&self, service: Service, headers: &[(&str, &str)], body: String) -> Result<(StatusCode, String)> {
        let (url, region) = self.endpoint(service)?;
        let identity =
            self.config.credentials_provider().context("no credentials")?.provide_credentials().await?.into();
        let params = SigningParams::builder().identity(&identity).region(region).name(service.names().0);
        let params = params.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
        let signable =
            SignableRequest::new("POST", &url, headers.iter().copied(), SignableBody::Bytes(body.as_bytes()))?;
        let (signed, _) = sign(signable, &params)?.into_parts();

        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let client = if url.starts_with("http:") { client.tls_certs_only([]) } else { client }.build()?;
        let headers = signed.headers().chain(headers.iter().copied());
        let request = headers.fold(client.post(&url), |request, (name, value)| request.header(name, value));
        let answer = request.body(body).send().await?;
        Ok((answer.status(), answer.text().await?))
    }

    /// With the region to sign for. IAM has one endpoint in each partition.
    fn endpoint(&self, service: Service) -> Result<(String, &str)> {
        let (region, (name, id)) = (self.region().context("no region is set")?, service.names());
        let domain = if self.partition() == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" };
        let fips = if self.config.use_fips() == Some(true) && self.partition() == "aws" { "-fips" } else { "" };
        let (host, region) = match (service, self.partition()) {
            (Service::Iam, "aws-cn") => ("iam.cn-north-1".to_owned(), "cn-north-1"),
            (Service::Iam, "aws-us-gov") => ("iam.us-gov".to_owned(), "us-gov-west-1"),
            (Service::Iam, _) => (format!("iam{fips}"), "us-east-1"),
            _ => (format!("{name}{fips}.{region}"), region),
        };
        let key = ServiceConfigKey::builder().service_id(id).env("AWS_ENDPOINT_URL").profile("endpoint_url").build()?;
        let url = self.config.service_config().and_then(|settings| settings.load_config(key));
        let url = url.or(self.config.endpoint_url().map(str::to_owned));
        Ok((url.unwrap_or_else(|| format!("https://{host}.{domain}")), region))
    }
}

fn refusal(body: &str) -> Option<Failure> {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let (code, message) = match json["__type"].as_str() {
        Some(kind) => {
            (kind.rsplit('#').next()?.to_owned(), json["message"].as_str().or(json["Message"].as_str()).map(Into::into))
        }
        None => (texts(body, "Code").next()?, texts(body, "Message").next()),
    };
    Some(Failure::refused(&code, &message.unwrap_or_default()))
}

/// The text of each element of that name.
pub(super) fn texts<'a>(xml: &'a str, name: &'a str) -> impl Iterator<Item = String> + 'a {
    let mut document = Document::new(xml);
    std::iter::from_fn(move || {
        while !document.next_start_element()?.matches(name) {}
        Some(try_data(&mut document).ok()?.into_owned())
    })
}
