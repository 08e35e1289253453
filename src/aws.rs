//! The AWS adapter.

mod autoscaling;
mod ec2;
pub mod imds;
mod load_balancers;
mod queue;

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};

use crate::model::AWS_CALL_TIMEOUT;

pub use autoscaling::is_load_balancer;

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
        let region = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::new())
            .or_else(region.map(Region::new));
        let config = aws_config::defaults(BehaviorVersion::v2026_12_14())
            .region(region)
            // Callers retry, because only they know the deadline.
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::builder().operation_timeout(AWS_CALL_TIMEOUT).build())
            .load()
            .await;
        Self {
            autoscaling: aws_sdk_autoscaling::Client::new(&config),
            target_groups: aws_sdk_elasticloadbalancingv2::Client::new(&config),
            classic: aws_sdk_elasticloadbalancing::Client::new(&config),
            queue: aws_sdk_sqs::Client::new(&config),
            config,
        }
    }

    pub fn partition(&self) -> &'static str {
        match self.config.region().map_or("", |region| region.as_ref()) {
            region if region.starts_with("cn-") => "aws-cn",
            region if region.starts_with("us-gov-") => "aws-us-gov",
            _ => "aws",
        }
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

impl<E, R> From<SdkError<E, R>> for Failure
where
    E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    R: std::fmt::Debug + Send + Sync + 'static,
{
    fn from(error: SdkError<E, R>) -> Self {
        match error.code() {
            Some(code) => Self::refused(code, error.message().unwrap_or_default()),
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
