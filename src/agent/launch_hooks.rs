//! Makes the calls that complete the instance's launch hooks.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::engine::Engine;
use crate::aws::Failure;
use crate::model::notice::HookName;
use crate::model::time::{Time, backoff, seconds};
use crate::model::{Event, Outcome, Reason};
use crate::plan::launch_hooks::{LONGEST_LAUNCH, Launch, STATE_LAG, is_new, launch_stage};
use crate::services::Services;

const POLL: Duration = seconds(3);
const LONGEST_BACKOFF: Duration = seconds(60);

/// Looks for a launch once as the agent starts, and again whenever the instance comes back into service.
pub struct LaunchHooks {
    services: Arc<Services>,
    /// The count of the instance's returns that has been dealt with.
    handled: Option<u32>,
    has_seen_not_ready: bool,
    /// When a whole fleet's agents restart, nearly none has a launch to complete, so each looks only at this moment.
    unhurried: Instant,
    /// Dropping it ends the attempt.
    attempt: JoinSet<()>,
}

struct Attempt {
    services: Arc<Services>,
    instance: String,
    node: String,
    is_new: bool,
}

impl LaunchHooks {
    pub fn new(services: Arc<Services>, pause: Duration) -> Self {
        Self {
            services,
            handled: None,
            has_seen_not_ready: false,
            unhurried: Instant::now() + pause,
            attempt: JoinSet::new(),
        }
    }

    pub fn follow(&mut self, engine: &Engine) {
        let (picture, Some(node)) = (&engine.books.picture, engine.books.own_node()) else { return };
        if !node.is_ready {
            self.has_seen_not_ready = true;
            // An attempt that is cut short is made again.
            let has_ended = self.attempt.try_join_next().is_some() || self.attempt.is_empty();
            (self.handled, self.attempt) = (self.handled.filter(|_| has_ended), JoinSet::new());
        } else if self.handled.replace(picture.returns) != Some(picture.returns) {
            let is_new = is_new(&picture.instance, Time::now());
            let is_likely = is_new || self.has_seen_not_ready || picture.returns > 0;
            let start = if is_likely { Instant::now() } else { self.unhurried };
            let (services, instance, node) = (self.services.clone(), picture.instance.id.clone(), node.name.clone());
            self.attempt = JoinSet::from_iter([Attempt { services, instance, node, is_new }.run(start)]);
        }
    }
}

impl Attempt {
    async fn run(self, start: Instant) {
        sleep_until(start).await;
        let (began, mut failures) = (Instant::now(), 0_u32);
        while began.elapsed() < LONGEST_LAUNCH {
            match Box::pin(self.try_once(began.elapsed())).await {
                Ok(true) => return,
                Ok(false) => sleep(POLL).await,
                Err(error) => {
                    failures += 1;
                    self.services.reporter.metrics.failed("complete_launch_hook");
                    if failures.is_power_of_two() && failures > 1 {
                        tracing::warn!(%error, "cannot look for a launch hook, or complete it");
                    }
                    sleep(POLL + backoff(failures, LONGEST_BACKOFF, fastrand::f64())).await;
                }
            }
        }
    }

    /// Returns whether nothing is left to do.
    async fn try_once(&self, asking_for: Duration) -> Result<bool, Failure> {
        let Services { aws, policy, kubernetes, reporter, .. } = &*self.services;
        let membership = aws.membership(&self.instance).await?;
        let group = match launch_stage(membership.as_ref(), self.is_new, asking_for) {
            Launch::Waiting(group) => group,
            stage => return Ok(stage == Launch::Over),
        };
        let mut hooks = aws.hooks(group).await?.launch;
        hooks.retain(|hook| policy.launch_hook_pattern.matches(&hook.name));
        let mut is_done = hooks.is_empty();
        for hook in hooks.into_iter().map(|hook| HookName { group: group.to_owned(), name: hook.name }) {
            if aws.complete(&hook, &self.instance, "CONTINUE").await? == Outcome::Done {
                let message = format!("completed the launch hook {}, since the Node is Ready", hook.name);
                let event =
                    Event::new(Reason::LaunchHookCompleted, message).on(format!("{} {}", hook.name, Time::now()));
                reporter.report(kubernetes, &self.instance, Some(&self.node), &event).await;
                is_done = true;
            }
        }
        // AWS gives one answer for "too early" and for "already done".
        Ok(is_done || asking_for > STATE_LAG)
    }
}
