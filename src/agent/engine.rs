//! The loop: observe, plan, act.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::execute::execute;
use crate::fleet::discovery::Discovery;
use crate::fleet::discovery::state::{Request, Scope};
use crate::k8s::Watches;
use crate::model::time::{Time, millis, seconds};
use crate::model::{Action, Instance, NodeIdentity, Observation, Picture, View};
use crate::plan::{Plan, plan};
use crate::services::Services;

/// Plans are timed by the wall clock, which may jump, so no sleep is longer than this.
const LONGEST_SLEEP: Duration = seconds(5);

pub struct Engine {
    services: Arc<Services>,
    /// Nothing is changed, in Kubernetes or in AWS.
    dry_run: bool,
    pub picture: Picture,
    pub plan: Plan,
    sender: UnboundedSender<Observation>,
    observations: UnboundedReceiver<Observation>,
    watches: Watches,
    calls: JoinSet<()>,
    /// The discovery under way, and when it was asked for.
    discovery: Option<(Time, JoinSet<()>)>,
    rested: Instant,
}

impl Engine {
    pub fn new(services: Arc<Services>, instance: Instance, node: NodeIdentity, dry_run: bool) -> Self {
        let (sender, observations) = unbounded_channel();
        let now = Time::now();
        Self {
            picture: Picture::new(instance, node, now, fastrand::f64()),
            plan: Plan { wake: Some(now), ..Plan::default() },
            watches: Watches::new(services.kubernetes.clone(), sender.clone()),
            calls: JoinSet::new(),
            discovery: None,
            rested: Instant::now(),
            services,
            dry_run,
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
        let sleep =
            self.plan.wake.map_or(LONGEST_SLEEP, |wake| (wake.since(Time::now()) + millis(1)).min(LONGEST_SLEEP));
        let mut next = timeout(sleep, self.observations.recv()).await.ok().flatten();
        let began = Instant::now();
        while let Some(observation) = next {
            self.services.reporter.observed(&observation);
            self.picture.observe(observation, Time::now(), fastrand::f64());
            next = self.observations.try_recv().ok();
        }
        self.plan = plan(&self.services.policy, &self.picture, Time::now());
        self.act();
        // However fast news comes, planning takes at most a quarter of the time.
        self.rested = Instant::now() + began.elapsed() * 3;
    }

    /// Whether everything that the plan asked to know has been answered, or has failed.
    pub fn is_settled(&self) -> bool {
        let discovery = self.picture.discovery.as_ref();
        self.picture.views.values().all(|view| view.objects.is_some() || view.error.is_some())
            && self.picture.calls.values().all(|call| !call.in_flight || call.error.is_some() || call.answer.is_some())
            && (self.discovery.is_none() || discovery.is_some_and(|(_, findings)| findings.error.is_some()))
    }

    fn act(&mut self) {
        self.picture.remember(self.plan.saved.clone());

        for query in self.watches.stop_unless(&self.plan.queries) {
            self.picture.views.remove(&query);
        }
        let new: Vec<_> =
            self.plan.queries.iter().filter(|query| !self.picture.views.contains_key(query)).cloned().collect();
        self.picture.views.extend(new.iter().map(|query| (query.clone(), View::default())));
        self.watches.start(new);

        self.follow_discovery_request();
        while self.calls.try_join_next().is_some() {}
        for action in std::mem::take(&mut self.plan.actions) {
            if !self.dry_run || action.only_reads() {
                self.start(action);
            }
        }
    }

    fn start(&mut self, action: Action) {
        self.picture.begin(&action, Time::now());
        let (services, sender, instance) = (self.services.clone(), self.sender.clone(), self.picture.instance.clone());
        let node = if let NodeIdentity::Named(name) = &self.picture.node { Some(name.clone()) } else { None };
        self.calls.spawn(async move {
            let result = execute(&services, &action, &instance, node.as_deref()).await;
            let _ = sender.send(Observation::Answered(Box::new(action), result));
        });
    }

    fn follow_discovery_request(&mut self) {
        let Some(request) = &self.plan.discovery else {
            // A discovery that has served this instance still has its request to take down.
            if let Some((_, task)) = self.discovery.take() {
                self.calls.spawn(timeout(seconds(2), task.join_all()).map(drop));
            }
            return;
        };
        if self.discovery.as_ref().is_some_and(|(asked, _)| *asked == request.asked) {
            return;
        }
        let (asked, sender, instance) = (request.asked, self.sender.clone(), &self.picture.instance);
        let scope = Scope::of(instance, &self.services.policy);
        let discovery = Discovery {
            services: self.services.clone(),
            instance: instance.id.clone(),
            request: Request {
                posted: Time::now(),
                scope,
                addresses: instance.addresses.clone(),
                attached: request.attached.clone(),
                is_first: false,
            },
            report: Box::new(move |findings| drop(sender.send(Observation::Discovered(asked, findings)))),
        };
        let search = if self.dry_run { discovery.run_alone().boxed() } else { discovery.run().boxed() };
        self.discovery = Some((asked, JoinSet::from_iter([search])));
    }
}
