//! One simulated AWS account, which the real SDK clients talk to over HTTP.
//! It follows the services' documentation, and knows nothing of the agent.

mod autoscaling;
mod balancers;
mod iam;
mod imds;
mod query;
mod queue;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::Router;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{get, post, put};
use axum::serve::ListenerExt;
use serde::Serialize;
use tokio::net::TcpListener;

pub use autoscaling::{Group, Hook, Instance};
pub use balancers::{Balancer, BalancerKind, Target};
pub use queue::{Envelope, Queue, event};

pub const REGION: &str = "eu-west-1";
pub const ACCOUNT: &str = "111122223333";
pub const VPC: &str = "vpc-0a0a0a0a";
pub const GROUP: &str = "workers";

#[derive(Clone)]
pub struct Aws {
    pub url: String,
    account: Arc<Mutex<Account>>,
    /// Wakes long polls.
    arrivals: Arc<tokio::sync::Notify>,
}

#[derive(Default)]
pub struct Account {
    pub instances: BTreeMap<String, Instance>,
    pub groups: BTreeMap<String, Group>,
    pub balancers: BTreeMap<String, Balancer>,
    pub queue: Queue,
    pub calls: Vec<Call>,
    /// IAM actions that are denied. `*` at the end matches any rest.
    pub denied: Vec<String>,
    /// Access key ids, each with the start of the IAM actions that it is denied.
    pub denied_to: Vec<(String, String)>,
    /// That of every caller, if there is one. It is not applied to the queue.
    pub policy: Option<serde_json::Value>,
    /// The signature of the call that is being served.
    caller: String,
    /// Access key ids that no longer work.
    pub revoked_keys: Vec<String>,
    /// The token buckets of the two Elastic Load Balancing APIs.
    limits: [balancers::Limits; 2],
}

#[derive(Clone, Debug, Serialize)]
pub struct Call {
    #[serde(skip)]
    pub at: Instant,
    /// As IAM names it, such as `autoscaling:CompleteLifecycleAction`.
    pub action: String,
    /// The values of its parameters.
    pub about: String,
    pub error: Option<&'static str>,
}

/// An error's code and message.
type Fault = (&'static str, String);

impl Aws {
    pub async fn start(address: &str) -> Self {
        let listener = TcpListener::bind(address).await.unwrap();
        let aws = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            account: Arc::default(),
            arrivals: Arc::default(),
        };
        let routes = Router::new()
            .route("/", post(serve))
            .route("/imds/{instance}/latest/api/token", put(imds::token))
            .route("/imds/{instance}/latest/{*path}", get(imds::read))
            .with_state(aws.clone());
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        tokio::spawn(async { axum::serve(listener, routes).await });
        let ticking = aws.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(crate::millis(20)).await;
                let mut account = ticking.account();
                account.advance_lifecycles();
                if account.queue.has_visible() {
                    ticking.arrivals.notify_one();
                }
            }
        });
        aws
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn imds_url(&self, instance: &str) -> String {
        format!("{}/imds/{instance}", self.url)
    }

    pub fn queue_url(&self) -> String {
        format!("{}/{ACCOUNT}/{}", self.url, queue::NAME)
    }

    /// The calls so far whose IAM action holds `action`.
    pub fn calls(&self, action: &str) -> Vec<Call> {
        self.account().calls.iter().filter(|call| call.action.contains(action)).cloned().collect()
    }
}

impl Account {
    /// Checks the permission, makes the call, and records it.
    fn call<T>(
        &mut self,
        action: String,
        about: String,
        handle: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let is_denied = self
            .denied
            .iter()
            .any(|denied| denied.strip_suffix('*').map_or(*denied == action, |start| action.starts_with(start)));
        let is_caller = |key: &String| self.caller.contains(&format!("Credential={key}/"));
        let result =
            if is_denied || self.denied_to.iter().any(|(key, start)| is_caller(key) && action.starts_with(start)) {
                Err(("AccessDenied", format!("User is not authorized to perform: {action}")))
            } else {
                handle(self)
            };
        self.calls.push(Call { at: Instant::now(), action, about, error: result.as_ref().err().map(|fault| fault.0) });
        result
    }
}

async fn serve(State(aws): State<Aws>, headers: HeaderMap, body: String) -> Response {
    let signature = headers.get("authorization").and_then(|value| value.to_str().ok()).unwrap_or_default();
    if aws.account().revoked_keys.iter().any(|key| signature.contains(&format!("Credential={key}/"))) {
        return query::refuse((
            "InvalidClientTokenId",
            "The security token included in the request is invalid.".into(),
        ));
    }
    match headers.get("x-amz-target").and_then(|target| target.to_str().ok()?.strip_prefix("AmazonSQS.")) {
        Some(action) => queue::serve(&aws, action, &body).await,
        None => {
            let mut account = aws.account();
            account.caller = signature.to_owned();
            query::serve(&mut account, &body)
        }
    }
}

/// Now, give or take, as most of AWS spells it.
pub fn timestamp(seconds_from_now: i64) -> String {
    format!("{:.3}", jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds_from_now))
}
