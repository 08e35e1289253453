//! Makes the calls of the queue relay.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use futures::FutureExt;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::engine::Engine;
use super::load_balancers::LoadBalancers;
use crate::driver::drive;
use crate::fleet::relay::{Call, Ending, Errand, Event, Finding, LONGEST_HOLD, Note, Receiving, Relay};
use crate::model::names::RELAYED_PREFIX;
use crate::model::notice::Addressed;
use crate::model::time::{millis, seconds};
use crate::model::{self, GroupFacts, Instance, NodeIdentity, Observation, Outcome, Reason};
use crate::services::Services;

/// It runs until this is dropped.
pub struct RunningRelay {
    events: UnboundedSender<Event>,
    is_watch_failing: bool,
    _task: JoinSet<()>,
}

struct Io {
    services: Arc<Services>,
    load_balancers: LoadBalancers,
    url: String,
    own: Instance,
    observations: UnboundedSender<Observation>,
    events: UnboundedSender<Event>,
    receive_failures: AtomicU32,
}

impl RunningRelay {
    pub fn start(services: Arc<Services>, load_balancers: LoadBalancers, url: String, engine: &Engine) -> Self {
        let (own, (events, inbox)) = (engine.books.picture.instance.clone(), unbounded_channel());
        let relay = Relay::new(&own.id, services.policy.clone(), fastrand::u64(..));
        let (observations, receive_failures) = (engine.observer(), AtomicU32::default());
        let io =
            Arc::new(Io { services, load_balancers, url, own, observations, events: events.clone(), receive_failures });
        let receiver = io.clone();
        let task = drive(
            relay,
            inbox,
            move |call| Some(io.clone().call(call).boxed()),
            move |Receiving| receiver.clone().receive().boxed(),
        );
        Self { events, is_watch_failing: false, _task: JoinSet::from_iter([task.map(drop)]) }
    }

    pub fn follow(&mut self, engine: &Engine) {
        let is_failing = engine.books.cannot_read_node();
        if std::mem::replace(&mut self.is_watch_failing, is_failing) != is_failing {
            let _ = self.events.send(Event::Watching { is_failing });
        }
    }
}

impl Io {
    fn failed(&self, operation: &'static str, error: impl std::fmt::Display, failures: u32) {
        self.services.reporter.metrics.failed(operation);
        if failures.is_power_of_two() {
            tracing::warn!(operation, %error, "a call failed");
        }
    }

    async fn receive(self: Arc<Self>) {
        let error = loop {
            match self.services.aws.receive(&self.url).await {
                Ok(messages) => {
                    // A long poll can come back empty at once.
                    let pause = if messages.is_empty() { millis(100) } else { millis(0) };
                    self.receive_failures.store(0, Ordering::Relaxed);
                    let _ = self.events.send(Event::Received(messages));
                    sleep(pause).await;
                }
                Err(error) => break error,
            }
        };
        self.failed("receive_message", error, self.receive_failures.fetch_add(1, Ordering::Relaxed).wrapping_add(1));
        let _ = self.events.send(Event::ReceiveFailed);
    }

    async fn call(self: Arc<Self>, call: Call) {
        let Services { kubernetes, aws, reporter, .. } = &*self.services;
        let event = match call {
            Call::Hear(notice) => return drop(self.observations.send(Observation::Heard(notice))),
            Call::Errand(id, to, errand) => match Box::pin(self.run(to, errand)).await {
                Ok(finding) => Event::Found(id, finding),
                Err(error) => Event::Failed(id, format!("{error:#}")),
            },
            Call::Search => {
                let nodes =
                    Box::pin(kubernetes.nodes("", |node| Some((node.instance_id()?.to_owned(), node.name)))).await;
                Event::Searched(
                    nodes
                        .map_err(|error| self.failed("relay_notice", error, 1))
                        .ok()
                        .map(Vec::into_iter)
                        .map(Iterator::collect),
                )
            }
            Call::Hide(receipt, time) => {
                return Box::pin(aws.hide(&self.url, &receipt, time))
                    .await
                    .unwrap_or_else(|error| self.failed("hide_message", error, 1));
            }
            Call::Delete(number, receipt) => {
                let deleted = Box::pin(aws.delete(&self.url, &receipt)).await;
                Event::Deleted(number, deleted.map_err(|error| self.failed("delete_message", error, 1)).is_ok())
            }
            Call::Probe => {
                Event::Probed { is_answered: Box::pin(kubernetes.labelled_node(&self.own.id)).await.is_ok() }
            }
            Call::ReadUptake(node, to) => match Box::pin(kubernetes.node(&node)).await {
                Ok(Some(node)) => Event::Uptake(Box::new(node), to),
                Ok(None) | Err(_) => return,
            },
            Call::ReportNoAgent(node, to) => {
                let message = "its lifecycle hook has begun, but no lastcall agent here has taken it up; the node is not drained, and its hook is not completed";
                let event = model::Event::new(Reason::NoAgent, message).on(to.notice.key());
                return Box::pin(reporter.report(kubernetes, &to.instance, Some(&node), &event)).await;
            }
            Call::Log(note) => return self.log(note),
        };
        let _ = self.events.send(event);
    }

    async fn run(&self, to: Addressed, errand: Errand) -> Result<Finding> {
        let (Services { kubernetes, aws, .. }, instance) = (&*self.services, &to.instance);
        Ok(match errand {
            Errand::FindLabelled => Finding::Node(kubernetes.labelled_node(instance).await?.map(Box::new)),
            Errand::ReadNode(name) => Finding::Node(kubernetes.node(&name).await?.map(Box::new)),
            Errand::Annotate(node) => {
                let (name, value) = (format!("{RELAYED_PREFIX}{}", to.notice.key()), serde_json::to_string(&to)?);
                Finding::Done(kubernetes.annotate_node(&node, &name, Some(&value)).await? != Outcome::Gone)
            }
            Errand::ReadHooks(group) => match Box::pin(aws.membership(instance)).await? {
                Some(member) if member.group == group => {
                    Finding::Hooks(Some(member), Box::pin(aws.termination_hooks(&group)).await?)
                }
                other => Finding::Hooks(other, Vec::new()),
            },
            Errand::ReadGroups(group) => {
                let theirs = Box::pin(aws.group_facts(&group, true)).await?;
                let own = match Box::pin(aws.membership(&self.own.id)).await? {
                    Some(own) => Box::pin(aws.group_facts(&own.group, false)).await?,
                    None => GroupFacts::default(),
                };
                Finding::Groups { theirs, own }
            }
            Errand::Heartbeat(hook) => Finding::Done(Box::pin(aws.heartbeat(&hook, instance)).await? == Outcome::Done),
            Errand::Drain => Finding::Done(Box::pin(self.drain_without_node(to)).await),
        })
    }

    async fn drain_without_node(&self, Addressed { instance, notice }: Addressed) -> bool {
        tracing::info!(instance, "completing the hook of an instance that has no working Node");
        let instance = Instance { id: instance, vpc: self.own.vpc.clone(), ..Instance::default() };
        let mut engine = Engine::new(self.services.clone(), &self.load_balancers, instance, NodeIdentity::None, false);
        let _ = engine.observer().send(Observation::Heard(notice));
        let began = Instant::now();
        // A notice that starts no drain was stale.
        let limit = |engine: &Engine| if engine.books.plan.saved.drain.is_some() { LONGEST_HOLD } else { seconds(30) };
        while !engine.books.plan.may_terminate && began.elapsed() < limit(&engine) {
            engine.step().await;
        }
        engine.books.plan.may_terminate
    }

    fn log(&self, note: Note) {
        let metrics = &self.services.reporter.metrics;
        match note {
            Note::NoNotice(message_id, error) => {
                if let Some(error) = error {
                    tracing::warn!(message_id, error = format!("{error:.200}"), "cannot read a message");
                }
                tracing::info!(message_id, "deleting a message that starts no drain");
                metrics.message("not-a-notice");
            }
            Note::Failed(error, failures) => self.failed("relay_notice", error, failures),
            Note::CutOff => tracing::warn!("leaving the queue to the other agents until Kubernetes answers"),
            Note::Ended(Addressed { instance, notice }, ending) => {
                let cause = notice.cause.name();
                match ending {
                    Ending::Relayed(node) => {
                        tracing::info!(instance, node, cause, "passed a notice to its node");
                        metrics.message("relayed");
                    }
                    Ending::Discarded(why) => {
                        tracing::info!(instance, cause, why, "deleting another instance's notice");
                        metrics.message("stranger");
                    }
                    Ending::HookCompleted => metrics.message("released"),
                    Ending::HookNotCompleted => {
                        tracing::warn!(instance, cause, "deleting a notice whose hook was not completed")
                    }
                    Ending::TimedOut => tracing::warn!(instance, "deleting a notice that could not be passed on"),
                }
            }
        }
    }
}
