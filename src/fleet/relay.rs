//! Takes notices off the shared queue and passes each to its owner, through an annotation on its Node.
//!
//! A message is deleted only once it has been dealt with, and is kept hidden until then. It is never
//! handed back, so it is received again only if this agent dies.

mod triage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::future::BoxFuture;
use tokio::sync::Mutex;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::aws::{Message, VISIBILITY};
use crate::model::names::RELAYED_PREFIX;
use crate::model::notice::{Addressed, HookName, Notice, message};
use crate::model::time::{Time, backoff, millis, seconds};
use crate::model::{Event, Instance, Observation, Outcome, Reason};
use crate::services::Services;
use triage::{Known, Verdict, triage};

const JOIN_POLL: Duration = seconds(3);
/// A third of the shortest heartbeat timeout.
const HEARTBEAT_INTERVAL: Duration = seconds(10);
/// How long a Node's agent gets to take up a hook's notice before it is reported missing.
const UPTAKE_WAIT: Duration = seconds(15);
/// The longest heartbeat timeout. A message that could not be dealt with by then is of no more use.
pub const LONGEST_HOLD: Duration = seconds(7200);
/// Past this many, messages stay in the queue for other agents.
const MOST_HELD: usize = 1000;
const PARALLEL_INSTANCES: usize = 16;

/// Runs the AWS half of a drain for an instance that has no agent to do it. Returns whether it finished.
pub type DrainWithoutNode = fn(Arc<Services>, Instance, Notice) -> BoxFuture<'static, bool>;

pub struct Relay {
    pub services: Arc<Services>,
    pub url: String,
    pub own: Instance,
    pub observations: UnboundedSender<Observation>,
    pub drain_without_node: DrainWithoutNode,
    /// The latest search of every Node: when it began, and the Node of each instance.
    pub index: Mutex<(Time, BTreeMap<String, String>)>,
}

impl Relay {
    pub async fn run(self: Arc<Self>) {
        let (mut held, mut failures) = (JoinSet::new(), 0_u32);
        loop {
            while held.try_join_next().is_some() {}
            if held.len() >= MOST_HELD {
                held.join_next().await;
                continue;
            }
            match self.services.aws.receive(&self.url).await {
                Ok(messages) => {
                    failures = 0;
                    if messages.is_empty() {
                        // A long poll can come back empty at once.
                        sleep(millis(100)).await;
                    }
                    messages.into_iter().for_each(|message| drop(held.spawn(self.clone().hold(message))));
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    self.failed("receive_message", &error.into(), failures).await;
                }
            }
        }
    }

    async fn failed(&self, operation: &'static str, error: &anyhow::Error, failures: u32) {
        self.services.reporter.metrics.failed(operation);
        if failures.is_power_of_two() {
            tracing::warn!(operation, error = format!("{error:#}"), "a call failed");
        }
        sleep(backoff(failures, seconds(5), fastrand::f64())).await;
    }

    async fn hold(self: Arc<Self>, message: Message) {
        let Message { id, receipt, body, sent } = message;
        let (aws, metrics) = (&self.services.aws, &self.services.reporter.metrics);
        let notices = message::read(&body, sent);
        drop(body);
        let notices = notices.unwrap_or_else(|error| {
            tracing::warn!(message_id = id, error = format!("{:.200}", format!("{error:#}")), "cannot read a message");
            Vec::new()
        });
        if notices.is_empty() {
            tracing::info!(message_id = id, "deleting a message that starts no drain");
            metrics.message("not-a-notice");
        }
        for own in notices.iter().filter(|to| to.instance == self.own.id) {
            let _ = self.observations.send(Observation::Heard(own.notice.clone()));
        }
        let keep_hidden = async {
            loop {
                sleep(VISIBILITY / 3).await;
                if let Err(error) = Box::pin(aws.keep_hidden(&self.url, &receipt)).await {
                    self.failed("hide_message", &error.into(), 1).await;
                }
            }
        };
        let deliveries = futures::stream::iter(notices).map(|to| Box::pin(self.clone().dispatch(to)));
        let delivered: Vec<_> = tokio::select! {
            delivered = deliveries.buffer_unordered(PARALLEL_INSTANCES).collect() => delivered,
            never = keep_hidden => never,
        };
        for failures in 1..=3 {
            let Err(error) = Box::pin(aws.delete(&self.url, &receipt)).await else { break };
            self.failed("delete_message", &error.into(), failures).await;
        }
        for (node, to) in
            delivered.into_iter().flatten().filter(|(_, to)| to.notice.hook.is_some() && to.instance != self.own.id)
        {
            self.confirm_uptake(&node, &to).await;
        }
    }

    /// Deals with one notice. Returns it with its Node, if it was passed on.
    async fn dispatch(self: Arc<Self>, to: Addressed) -> Option<(String, Addressed)> {
        let (mut found, mut failures, mut last_beat) = (Known::default(), 0, Time::default());
        let gives_up = Time::now() + LONGEST_HOLD;
        while Time::now() < gives_up {
            match self.advance(&to, &mut found, &mut last_beat).await {
                Ok(None) => failures = 0,
                Ok(Some(Verdict::Deliver(node))) => return Some((node, to)),
                Ok(Some(_)) => return None,
                Err(error) => {
                    failures += 1;
                    self.failed("relay_notice", &error, failures).await;
                }
            }
        }
        tracing::warn!(instance = to.instance, "deleting a notice that could not be passed on");
        None
    }

    /// Takes one step, and returns its verdict if that was the last.
    async fn advance(&self, to: &Addressed, found: &mut Known, last_beat: &mut Time) -> Result<Option<Verdict>> {
        let Services { kubernetes, aws, reporter, .. } = &*self.services;
        let (instance, cause) = (to.instance.as_str(), to.notice.cause.name());
        if found.node.is_none() {
            found.node = kubernetes.labelled_node(instance).await?;
        }
        let verdict = triage(&to.notice, instance == self.own.id, found, Time::now());
        match (&verdict, &to.notice.hook) {
            (Verdict::Deliver(node), _) => {
                let (name, value) = (format!("{RELAYED_PREFIX}{}", to.notice.key()), serde_json::to_string(to)?);
                if kubernetes.annotate_node(node, &name, Some(&value)).await? == Outcome::Gone {
                    found.node = None;
                    anyhow::bail!("Node {node} has been deleted");
                }
                tracing::info!(instance, node, cause, "passed a notice to its node");
                reporter.metrics.message("relayed");
                return Ok(Some(verdict));
            }
            (Verdict::Discard(why), _) => {
                tracing::info!(instance, cause, why, "deleting another instance's notice");
                reporter.metrics.message("stranger");
                return Ok(Some(verdict));
            }
            (Verdict::CompleteHook, _) => {
                tracing::info!(instance, "completing the hook of an instance that has no working Node");
                let target = Instance { id: to.instance.clone(), vpc: self.own.vpc.clone(), ..Instance::default() };
                if (self.drain_without_node)(self.services.clone(), target, to.notice.clone()).await {
                    reporter.metrics.message("released");
                } else {
                    tracing::warn!(instance, cause, "deleting a notice whose hook was not completed");
                }
                return Ok(Some(verdict));
            }
            (Verdict::Search, _) => self.search(instance, found).await?,
            (Verdict::AskIfHeld, Some(hook)) => found.held = Some(Box::pin(self.is_held(instance, hook)).await?),
            (Verdict::AskIfOfCluster, Some(hook)) => {
                found.of_cluster = Some(Box::pin(self.is_of_cluster(&hook.group)).await?)
            }
            (Verdict::Wait { heartbeat: true }, Some(hook)) if Time::now() >= *last_beat + HEARTBEAT_INTERVAL => {
                found.held = Some(Box::pin(aws.heartbeat(hook, instance)).await? == Outcome::Done);
                *last_beat = Time::now();
            }
            _ => sleep(JOIN_POLL).await,
        }
        Ok(None)
    }

    /// Notices that arrive together share one listing.
    async fn search(&self, instance: &str, found: &mut Known) -> Result<()> {
        let (kubernetes, asked) = (&self.services.kubernetes, Time::now());
        let mut index = self.index.lock().await;
        if index.0 < asked {
            let began = Time::now();
            let nodes = kubernetes.nodes("", |node| Some((node.instance_id()?.to_owned(), node.name))).await?;
            *index = (began, nodes.into_iter().collect());
        }
        if let Some(name) = index.1.get(instance) {
            found.node = kubernetes.node(name).await?;
        }
        found.searched = Some(asked);
        Ok(())
    }

    async fn is_held(&self, instance: &str, hook: &HookName) -> Result<bool> {
        let Services { aws, policy, .. } = &*self.services;
        // The state may lag behind the message, so only one that is past its hooks rules it out.
        let is_there =
            aws.membership(instance).await?.is_some_and(|member| member.group == hook.group && !member.is_past_hooks());
        Ok(is_there
            && aws
                .termination_hooks(&hook.group)
                .await?
                .iter()
                .any(|listed| listed.name == hook.name && policy.owns(listed)))
    }

    /// It is if one of its instances has a Node here, or if its tags name the same cluster as our own group's.
    async fn is_of_cluster(&self, group: &str) -> Result<bool> {
        let aws = &self.services.aws;
        let facts = aws.group_facts(group).await?;
        if self.index.lock().await.1.keys().chain([&self.own.id]).any(|instance| facts.instances.contains(instance)) {
            return Ok(true);
        }
        let Some(own) = aws.membership(&self.own.id).await?.filter(|_| !facts.clusters.is_empty()) else {
            return Ok(false);
        };
        Ok(!aws.group_facts(&own.group).await?.clusters.is_disjoint(&facts.clusters))
    }

    async fn confirm_uptake(&self, node: &str, to: &Addressed) {
        sleep(UPTAKE_WAIT).await;
        let Ok(Some(node)) = self.services.kubernetes.node(node).await else { return };
        // An agent removes a notice that is stale, and saves one that is not.
        let key = to.notice.key();
        let is_posted = node.relayed.contains_key(&format!("{RELAYED_PREFIX}{key}"));
        if is_posted && !node.saved.as_ref().is_some_and(|saved| saved.notices.contains_key(&key)) {
            let message = "its lifecycle hook has begun, but no lastcall agent here has taken it up; it is neither drained nor released";
            let event = Event::new(Reason::NoAgent, message).on(key);
            self.services.reporter.report(&self.services.kubernetes, &to.instance, Some(&node.name), &event).await;
        }
    }
}
