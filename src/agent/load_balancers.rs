//! Makes the calls of the agent's part in the fleet's load balancer work, and connects its drains to that.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::execute::execute;
use crate::aws::Aws;
use crate::driver::drive;
use crate::fleet::load_balancers::protocol::{PUBLICATION_ENTRY, Publication, Request, VERSION_1_ENTRY};
use crate::fleet::load_balancers::{
    AwsCall, AwsOutcome, Call, Change, ClientId, Event, Member, Order, Read, Scope, Watch,
};
use crate::k8s::Failure;
use crate::model::names::SHARED;
use crate::model::{Instance, LeaseOutcome, Observation, Office};
use crate::services::Services;

/// One for each process. It runs until the last clone is dropped.
#[derive(Clone)]
pub struct LoadBalancers {
    io: Arc<Io>,
    _task: Arc<JoinSet<()>>,
}

struct Io {
    services: Arc<Services>,
    events: UnboundedSender<Event>,
    clients: Mutex<BTreeMap<ClientId, (Instance, UnboundedSender<Observation>)>>,
    /// Takes whether this agent made the first discovery, once that is over.
    first_discovery: Mutex<Option<oneshot::Sender<bool>>>,
}

/// One drain's connection.
pub struct Client {
    id: ClientId,
    load_balancers: LoadBalancers,
}

impl LoadBalancers {
    pub fn start(services: Arc<Services>, own: &Instance, may_share: bool) -> Self {
        let member = Member::new(&own.id, Scope::of(own, &services.policy), may_share, fastrand::u64(..));
        let (events, inbox) = unbounded_channel();
        let io = Arc::new(Io { services, events, clients: Mutex::default(), first_discovery: Mutex::default() });
        let (caller, watcher) = (io.clone(), io.clone());
        let task = drive(
            member,
            inbox,
            move |call| caller.clone().call(call),
            move |watch| watcher.clone().watch(watch).boxed(),
        );
        Self { io, _task: Arc::new(JoinSet::from_iter([task.map(drop)])) }
    }

    pub fn join(&self, instance: &Instance, observations: UnboundedSender<Observation>) -> Client {
        let client = Client { id: fastrand::u64(..), load_balancers: self.clone() };
        self.io.clients().insert(client.id, (instance.clone(), observations));
        client.order(Order::Join(instance.clone()));
        client
    }

    /// Learns which groups hold the cluster's nodes, unless another agent is at it or, without `is_repeat`, has done it.
    /// Returns whether this agent did.
    pub async fn discover_cluster(&self, is_repeat: bool) -> bool {
        let (sender, was_own) = oneshot::channel();
        *self.io.first_discovery.lock().unwrap_or_else(PoisonError::into_inner) = Some(sender);
        self.io.send(Event::DiscoverCluster { is_repeat });
        was_own.await.unwrap_or(false)
    }
}

impl Client {
    pub fn order(&self, order: Order) {
        self.load_balancers.io.send(Event::Order(self.id, order));
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.order(Order::Leave);
        self.load_balancers.io.clients().remove(&self.id);
    }
}

impl Io {
    fn send(&self, event: Event) {
        let _ = self.events.send(event);
    }

    fn clients(&self) -> MutexGuard<'_, BTreeMap<ClientId, (Instance, UnboundedSender<Observation>)>> {
        self.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn call(self: Arc<Self>, call: Call) -> Option<BoxFuture<'static, ()>> {
        match call {
            Call::Tell(client, news) => {
                if let Observation::Answered(action, result) = &news {
                    self.services.reporter.called(action, result);
                }
                let _ = self.clients().get(&client)?.1.send(news);
            }
            Call::Log(Change::FirstDiscoveryOver { was_own }) => {
                let _ = self.first_discovery.lock().unwrap_or_else(PoisonError::into_inner).take()?.send(was_own);
            }
            Call::Log(Change::Leading) => tracing::debug!("making the fleet's load balancer calls"),
            Call::Log(Change::Resigned { is_failing: false }) => {
                tracing::debug!("no longer making the fleet's load balancer calls")
            }
            Call::Log(Change::Resigned { is_failing: true }) => {
                tracing::warn!("leaving the fleet's load balancer calls to another agent, since they fail here")
            }
            Call::Log(Change::Alone) => tracing::warn!("cannot share the search for load balancers, so going on alone"),
            call => return Some(async move { self.perform(call).await }.boxed()),
        }
        None
    }

    async fn perform(&self, call: Call) {
        let kubernetes = &self.services.kubernetes;
        let event = match call {
            Call::Execute(client, action) => {
                let Some((instance, observations)) = self.clients().get(&client).cloned() else { return };
                let result = execute(&self.services, &action, &instance, None).await;
                return drop(observations.send(Observation::Answered(Box::new(action), result)));
            }
            Call::Aws(call) => {
                let outcome = Box::pin(call_aws(&self.services.aws, &call)).await;
                if matches!(outcome, AwsOutcome::Throttled(_) | AwsOutcome::Failed(_)) {
                    self.services.reporter.metrics.failed("survey");
                }
                Event::Aws(call, outcome)
            }
            Call::Lease(call) => {
                let outcome = kubernetes.call_lease(Office::LOAD_BALANCERS, call).await;
                if let LeaseOutcome::Failed(error) = &outcome {
                    tracing::debug!(error, "cannot use the Lease");
                }
                Event::Lease(outcome)
            }
            Call::Post(node, request) => {
                let text = (!request.questions.is_empty()).then(|| json!(request).to_string());
                Event::Posted(succeeded("post a request", kubernetes.post_request(&node, text).await))
            }
            Call::Publish(publication, is_migration) => {
                let mut entries = json!({PUBLICATION_ENTRY: serde_json::to_string(&publication).unwrap_or_default()});
                if is_migration {
                    entries[VERSION_1_ENTRY] = Value::Null;
                }
                Event::Published(succeeded("publish", kubernetes.post(SHARED, entries, None).await))
            }
            Call::ListCluster => {
                let nodes = kubernetes.nodes("", |node| Some(node.instance.into_iter().chain(node.addresses))).await;
                Event::Cluster(nodes.into_iter().flatten().flatten().collect())
            }
            Call::Tell(..) | Call::Log(_) => return,
        };
        self.send(event);
    }

    async fn watch(self: Arc<Self>, watch: Watch) {
        let kubernetes = &self.services.kubernetes;
        let read = |text: &String| serde_json::from_str::<Request>(text).ok();
        let failure = match watch {
            Watch::Publication => {
                kubernetes
                    .follow_config_map(SHARED, |entries| {
                        self.send(Event::Publication(Publication::read(entries).into()))
                    })
                    .await
            }
            Watch::Requests => {
                let listed = |all: &BTreeMap<String, String>| {
                    self.send(Event::Requests(
                        all.iter().filter_map(|(node, text)| Some((node.clone(), read(text)?))).collect(),
                    ))
                };
                kubernetes
                    .follow_requests(listed, |node, text| self.send(Event::Request(node, text.and_then(read))))
                    .await
            }
        };
        succeeded("watch", Err(failure));
        self.send(Event::WatchFailed(watch));
    }
}

fn succeeded(what: &str, result: Result<(), Failure>) -> bool {
    result.inspect_err(|error| tracing::debug!(%error, "cannot {what} for the fleet's load balancer calls")).is_ok()
}

async fn call_aws(aws: &Aws, call: &AwsCall) -> AwsOutcome {
    let outcome = match call {
        AwsCall::Read(Read::List { classic }) => {
            Box::pin(aws.list_groups(*classic)).await.map(|(listed, pages)| AwsOutcome::Listed(listed, pages))
        }
        AwsCall::Read(Read::Targets(group)) => Box::pin(aws.members(group)).await.map(AwsOutcome::Targets),
        AwsCall::Read(Read::Delay(group)) => Box::pin(aws.delay(group)).await.map(AwsOutcome::Delay),
        AwsCall::Read(Read::Summary(group)) => Box::pin(aws.target_group(group)).await.map(AwsOutcome::Summary),
        AwsCall::Deregister(group, targets) => {
            Box::pin(aws.deregister(group, targets)).await.map(|()| AwsOutcome::Deregistered)
        }
    };
    outcome.unwrap_or_else(|failure| match call {
        _ if failure.is_throttled() => AwsOutcome::Throttled(failure.to_string()),
        AwsCall::Deregister(..) if failure.is_invalid_target() => AwsOutcome::InvalidTarget,
        _ => AwsOutcome::Failed(failure.to_string()),
    })
}
