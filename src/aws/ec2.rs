//! EC2's one call. Its SDK crate is larger than all the others together, so the request is signed and sent here.

use std::time::SystemTime;

use anyhow::{Context, Result};
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_xml::decode::{Document, try_data};

use super::{Aws, Failure};
use crate::model::AWS_CALL_TIMEOUT;

const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

impl Aws {
    /// Such as `running` or `stopping`. `instance` must be a valid id.
    pub async fn instance_state(&self, instance: &str) -> Result<String, Failure> {
        let call = self.call_ec2(format!("Action=DescribeInstances&Version=2016-11-15&InstanceId.1={instance}"));
        let answer = tokio::time::timeout(AWS_CALL_TIMEOUT, call).await.context("timed out").flatten();
        let answer = answer.map_err(|error| Failure::unanswered(error.root_cause()))?;
        text_at(&answer, ["instanceState", "name"]).ok_or_else(|| match text_at(&answer, ["Error", "Code"]) {
            Some(code) => Failure::refused(&code, &text_at(&answer, ["Error", "Message"]).unwrap_or_default()),
            None => Failure::unanswered("the answer has no state"),
        })
    }

    async fn call_ec2(&self, body: String) -> Result<String> {
        let region = self.config.region().context("no region is set")?.as_ref();
        let domain = if self.partition() == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" };
        let service =
            if self.config.use_fips() == Some(true) && self.partition() == "aws" { "ec2-fips" } else { "ec2" };
        let url = std::env::var("AWS_ENDPOINT_URL_EC2").ok().or(self.config.endpoint_url().map(str::to_owned));
        let url = url.unwrap_or_else(|| format!("https://{service}.{region}.{domain}"));

        let identity =
            self.config.credentials_provider().context("no credentials")?.provide_credentials().await?.into();
        let params = SigningParams::builder().identity(&identity).region(region).name("ec2").time(SystemTime::now());
        let params = params.settings(SigningSettings::default()).build()?.into();
        let signable = SignableRequest::new("POST", &url, [FORM].into_iter(), SignableBody::Bytes(body.as_bytes()))?;
        let (signed, _) = sign(signable, &params)?.into_parts();

        let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        let client = if url.starts_with("http:") { client.tls_certs_only([]) } else { client }.build()?;
        let request = signed
            .headers()
            .chain([FORM])
            .fold(client.post(&url), |request, (name, value)| request.header(name, value));
        Ok(request.body(body).send().await?.text().await?)
    }
}

/// The text of the first element of the second name, after one of the first.
fn text_at(xml: &str, names: [&str; 2]) -> Option<String> {
    let mut document = Document::new(xml);
    for name in names {
        while !document.next_start_element()?.matches(name) {}
    }
    Some(try_data(&mut document).ok()?.into_owned())
}
