//! The loop: observe, plan, act.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::bookkeeping::{Bookkeeping, Work};
use super::execute::execute;
use super::load_balancers::{Client, LoadBalancers};
use crate::k8s::Watches;
use crate::model::time::{Time, millis, seconds};
use crate::model::{Action, Instance, NodeIdentity, Observation};
use crate::plan::plan;
use crate::services::Services;

/// Plans are timed by the wall clock, which may jump, so no sleep is longer than this.
const LONGEST_SLEEP: Duration = seconds(5);

pub struct Engine {
    services: Arc<Services>,
    pub books: Bookkeeping,
    sender: UnboundedSender<Observation>,
    observations: UnboundedReceiver<Observation>,
    watches: Watches,
    calls: JoinSet<()>,
    load_balancers: Client,
    rested: Instant,
}

impl Engine {
    pub fn new(
        services: Arc<Services>,
        load_balancers: &LoadBalancers,
        instance: Instance,
        node: NodeIdentity,
        dry_run: bool,
    ) -> Self {
        let (sender, observations) = unbounded_channel();
        Self {
            load_balancers: load_balancers.join(&instance, sender.clone()),
            books: Bookkeeping::new(instance, node, dry_run, Time::now(), fastrand::f64()),
            watches: Watches::new(services.kubernetes.clone(), sender.clone()),
            calls: JoinSet::new(),
            rested: Instant::now(),
            services,
            sender,
            observations,
        }
    }

    pub fn observer(&self) -> UnboundedSender<Observation> {
        self.sender.clone()
    }

    /// Waits for news or for the plan's next moment, then plans and starts what is due. Safe to cancel.
    pub async fn step(&mut self) {
        sleep_until(self.rested).await;
        // Timers round down to the millisecond.
        let until_wake = self.books.plan.wake.map(|wake| wake.since(Time::now()) + millis(1));
        let sleep = until_wake.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP);
        let mut next = timeout(sleep, self.observations.recv()).await.ok().flatten();
        let began = Instant::now();
        while let Some(observation) = next {
            self.services.reporter.observed(&observation);
            let written = self.services.reporter.written(&observation);
            self.books.observe(observation, Time::now(), fastrand::f64());
            written.into_iter().for_each(|key| self.services.reporter.judged(&key, &self.books.picture.calls[&key]));
            next = self.observations.try_recv().ok();
        }
        let plan = plan(&self.services.policy, &self.books.picture, &self.books.plan.saved, Time::now());
        let work = self.books.adopt(plan, Time::now());
        self.start(work);
        // However fast news comes, planning takes at most a quarter of the time.
        self.rested = Instant::now() + began.elapsed() * 3;
    }

    fn start(&mut self, work: Work) {
        self.watches.stop(&work.watches_to_stop);
        work.watches_to_start.into_iter().for_each(|queries| self.watches.start(queries));
        work.orders.into_iter().for_each(|order| self.load_balancers.order(order));
        while self.calls.try_join_next().is_some() {}
        work.calls.into_iter().for_each(|action| self.start_call(action));
    }

    fn start_call(&mut self, action: Action) {
        let picture = &self.books.picture;
        let (services, sender, instance) = (self.services.clone(), self.sender.clone(), picture.instance.clone());
        let node = if let NodeIdentity::Named(name) = &picture.node { Some(name.clone()) } else { None };
        self.calls.spawn(async move {
            let result = execute(&services, &action, &instance, node.as_deref()).await;
            let _ = sender.send(Observation::Answered(Box::new(action), result));
        });
    }
}
