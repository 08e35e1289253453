//! The AWS adapter.

mod answers;
mod autoscaling;
mod changes;
mod ec2;
pub mod imds;
mod load_balancers;
mod queue;
mod resources;
mod signed;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};

use crate::model::AWS_CALL_TIMEOUT;
use crate::model::time::{backoff, seconds};
use answers::OnlyQueryAnswers;

pub use autoscaling::is_load_balancer;

const MOST_RETRIES: u32 = 8;

#[derive(Clone)]
pub struct Aws {
    autoscaling: aws_sdk_autoscaling::Client,
    target_groups: aws_sdk_elasticloadbalancingv2::Client,
    classic: aws_sdk_elasticloadbalancing::Client,
    queue: aws_sdk_sqs::Client,
    config: SdkConfig,
}

impl Aws {
    /// Uses the SDK's credential chain. `region` applies if neither the environment nor the profile names one.
    pub async fn connect(region: Option<String>) -> Self {
        Self::load(configured_region().or_else(region.map(Region::new))).await
    }

    /// For a command, whose user's profile may well name another region than the cluster's.
    pub async fn connect_in(region: Option<String>) -> Self {
        Self::load(RegionProviderChain::first_try(region.map(Region::new)).or_else(configured_region())).await
    }

    async fn load(region: RegionProviderChain) -> Self {
        let config = aws_config::defaults(BehaviorVersion::v2026_12_14())
            .region(region)
            // Callers retry, because only they know the deadline.
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::builder().operation_timeout(AWS_CALL_TIMEOUT).build())
            .load()
            .await;
        macro_rules! query_client {
            ($sdk:ident) => {
                $sdk::Client::from_conf($sdk::config::Builder::from(&config).interceptor(OnlyQueryAnswers).build())
            };
        }
        Self {
            autoscaling: query_client!(aws_sdk_autoscaling),
            target_groups: query_client!(aws_sdk_elasticloadbalancingv2),
            classic: query_client!(aws_sdk_elasticloadbalancing),
            queue: aws_sdk_sqs::Client::new(&config),
            config,
        }
    }

    pub fn region(&self) -> Option<&str> {
        self.config.region().map(AsRef::as_ref)
    }

    pub fn partition(&self) -> &'static str {
        match self.region().unwrap_or_default() {
            region if region.starts_with("cn-") => "aws-cn",
            region if region.starts_with("us-gov-") => "aws-us-gov",
            _ => "aws",
        }
    }
}

fn configured_region() -> RegionProviderChain {
    RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new()).or_else(ProfileFileRegionProvider::new())
}

/// For work that has no deadline and makes many calls in a row.
pub async fn retry_throttled<T, F: Future<Output = Result<T, Failure>>>(call: impl Fn() -> F) -> Result<T, Failure> {
    let mut failures = 0;
    loop {
        match Box::pin(call()).await {
            Err(failure) if failure.is_throttled() && failures < MOST_RETRIES => failures += 1,
            result => return result,
        }
        tokio::time::sleep(backoff(failures, seconds(5), fastrand::f64())).await;
    }
}

/// A failed call. `code` is AWS's error code, and empty if there was no answer.
#[derive(Clone, Debug)]
pub struct Failure {
    code: String,
    message: String,
}

impl Failure {
    fn refused(code: &str, message: &str) -> Self {
        Self { code: code.to_owned(), message: format!("{code}: {message:.400}") }
    }

    fn unanswered(why: impl ToString) -> Self {
        Self { code: String::new(), message: format!("no answer from AWS: {:.400}", why.to_string()) }
    }

    pub fn is_throttled(&self) -> bool {
        self.code.starts_with("Throttling") || matches!(self.code.as_str(), "RequestThrottled" | "RequestLimitExceeded")
    }

    pub fn is_denied(&self) -> bool {
        self.code.starts_with("AccessDenied") || self.code == "UnauthorizedOperation"
    }

    /// As AWS names it. It may be another than the call's own, such as the right to tag.
    pub fn denied_action(&self) -> Option<&str> {
        self.message.split_once("not authorized to perform: ")?.1.split([' ', '"', '<']).next()
    }

    /// The caller was let in, and the request itself was found wanting.
    pub fn is_invalid_request(&self) -> bool {
        self.is_invalid_target()
            || matches!(self.code.as_str(), "ValidationError" | "ReceiptHandleIsInvalid" | "InvalidParameterValue")
    }

    pub fn is_invalid_target(&self) -> bool {
        matches!(self.code.as_str(), "InvalidTarget" | "InvalidInstance")
    }

    pub fn is_unanswered(&self) -> bool {
        self.code.is_empty()
    }

    /// Turns the errors with one of `codes` into the value that they stand for.
    fn means<T>(self, codes: &[&str], value: T) -> Result<T, Self> {
        if codes.contains(&self.code.as_str()) { Ok(value) } else { Err(self) }
    }
}

impl<E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static> From<SdkError<E>> for Failure {
    fn from(error: SdkError<E>) -> Self {
        match error.code() {
            Some(code) => Self::refused(code, error.message().unwrap_or_default()),
            None if error.raw_response().is_some_and(|answer| answer.status().as_u16() == 403) => {
                Self::refused("AccessDenied", "403 Forbidden, with no reason")
            }
            None => Self::unanswered(anyhow::Error::new(error).root_cause()),
        }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
