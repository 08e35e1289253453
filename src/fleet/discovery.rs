//! Finds the load balancers that hold an instance.
//!
//! AWS has no look-up from an instance to its groups, so every group has to be read. An agent that
//! drains posts a request on the shared ConfigMap; whoever holds the Lease reads for all, and publishes.

pub mod state;
mod term;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::stream::{FuturesUnordered, StreamExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::k8s::Kubernetes;
use crate::k8s::shared::{DISCOVERY, SharedConfigMap};
use crate::model::Discovered;
use crate::model::time::{Time, millis, seconds};
use crate::services::Services;
use state::{DiscoveryState, Read, Reading, Request, Scope, VERSION};
use term::{QUIET_INTERVAL, Term};

const STATE_ENTRY: &str = "survey";
const REQUEST_PREFIX: &str = "want.";
/// How long Kubernetes gets before the search starts without it.
const POST_WAIT: Duration = seconds(2);
/// The same, while it answers reads. A write may hang for good, behind an admission webhook.
const SLOW_POST_WAIT: Duration = seconds(5);
const PARALLEL_READS: usize = 8;
/// Followers try for a free Lease one after another.
const TAKEOVER_SPACING: Duration = millis(150);

pub struct Discovery {
    pub services: Arc<Services>,
    pub instance: String,
    pub request: Request,
    pub report: Box<dyn Fn(Discovered) + Send + Sync>,
}

/// The last published discovery, if there is one that this version can read.
pub fn published(config_map: &SharedConfigMap) -> Option<DiscoveryState> {
    serde_json::from_str(config_map.entries.get(STATE_ENTRY)?)
        .ok()
        .filter(|state: &DiscoveryState| state.version == VERSION)
}

/// The discovery as the fleet has it now.
pub async fn current(kubernetes: &Kubernetes) -> Option<DiscoveryState> {
    published(&kubernetes.config_map().await.ok()?)
}

fn requests(config_map: &SharedConfigMap) -> BTreeMap<String, Request> {
    let entries = config_map.entries.iter().filter_map(|(key, text)| Some((key.strip_prefix(REQUEST_PREFIX)?, text)));
    entries.filter_map(|(instance, text)| Some((instance.to_owned(), serde_json::from_str(text).ok()?))).collect()
}

/// Takes the fleet's first discovery, unless there is one or another agent is at it.
pub async fn take_first(services: Arc<Services>, instance: String, scope: Scope) -> Result<()> {
    let kubernetes = &services.kubernetes;
    if published(&kubernetes.config_map().await?).is_some_and(|state| state.whole || is_being_worked(&state)) {
        return Ok(());
    }
    let Some(lease) = kubernetes.take_lease(&format!("{instance}-first")).await? else { return Ok(()) };
    let request = Request { posted: Time::now(), scope, is_first: true, ..Request::default() };
    let discovery = Discovery { services, instance: format!("{instance}-first"), request, report: Box::new(drop) };
    let (sender, config_map) = watch::channel(SharedConfigMap::default());
    tokio::select! {
        failure = discovery.services.kubernetes.follow_config_map(&sender) => Err(failure.into()),
        led = discovery.lead(lease, &config_map) => led.map(drop),
    }
}

fn is_being_worked(state: &DiscoveryState) -> bool {
    state.leader.is_some() && Time::now() < state.published + DISCOVERY.lease
}

impl Discovery {
    /// Shares the search with the fleet, or makes it alone where that fails.
    pub async fn run(self) {
        let mut own = DiscoveryState::new(self.request.scope.clone());
        for _ in 0..2 {
            if !self.post_unless_silent().await {
                own.forgo_burst(Time::now());
                let posted = async {
                    while self.post().await.is_err() {
                        sleep(POST_WAIT).await;
                    }
                };
                tokio::select! {
                    () = self.work_alone(&mut own) => return,
                    () = posted => {}
                }
            }
            let (sender, config_map) = watch::channel(SharedConfigMap::default());
            let shared = tokio::select! {
                failure = self.services.kubernetes.follow_config_map(&sender) => Err(failure.into()),
                followed = self.follow(config_map) => followed,
            };
            match shared {
                Ok(()) => return self.withdraw().await,
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "cannot share the search for load balancers")
                }
            }
            own = self.matching(&sender.borrow());
        }
        own.forgo_burst(Time::now());
        tokio::join!(self.work_alone(&mut own), self.withdraw());
    }

    /// Searches without writing anything, starting from what the fleet knows.
    pub async fn run_alone(self) {
        let config_map = timeout(POST_WAIT, self.services.kubernetes.config_map())
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default();
        self.work_alone(&mut self.matching(&config_map)).await;
    }

    fn matching(&self, config_map: &SharedConfigMap) -> DiscoveryState {
        published(config_map)
            .filter(|state| state.scope == self.request.scope)
            .unwrap_or_else(|| DiscoveryState::new(self.request.scope.clone()))
    }

    fn entry(&self) -> String {
        format!("{REQUEST_PREFIX}{}", self.instance)
    }

    async fn post(&self) -> Result<()> {
        Ok(self.services.kubernetes.post(json!({self.entry(): json!(self.request).to_string()}), None).await?)
    }

    /// Many nodes' posts queue at the API server, so a slow one is waited for while reads are answered.
    async fn post_unless_silent(&self) -> bool {
        let began = Instant::now();
        let silence = async {
            sleep(POST_WAIT / 2).await;
            if let Ok(Ok(_)) = timeout(POST_WAIT / 2, self.services.kubernetes.config_map()).await {
                sleep_until(began + SLOW_POST_WAIT).await;
            }
        };
        tokio::select! {
            posted = self.post() => posted.is_ok(),
            () = silence => false,
        }
    }

    async fn withdraw(&self) {
        // A leader removes a request that is left behind.
        let _ = self.services.kubernetes.post(json!({self.entry(): null}), None).await;
    }

    /// Reports the findings so far, and returns whether they are complete.
    fn report(&self, state: &DiscoveryState) -> bool {
        let findings = state.findings(&self.instance, self.request.posted);
        let is_complete = findings.as_ref().is_some_and(Discovered::is_complete);
        findings.into_iter().for_each(&self.report);
        is_complete
    }

    async fn follow(&self, mut config_map: watch::Receiver<SharedConfigMap>) -> Result<()> {
        timeout(POST_WAIT * 5, config_map.changed()).await??;
        let mut vacant_since = None;
        loop {
            let (state, rank) = {
                let config_map = config_map.borrow_and_update();
                let rank = config_map
                    .entries
                    .keys()
                    .filter(|key| key.starts_with(REQUEST_PREFIX))
                    .position(|key| *key == self.entry());
                (published(&config_map), rank)
            };
            let Some(rank) = rank else { anyhow::bail!("this instance's request was removed") };
            if state.as_ref().is_some_and(|state| state.scope == self.request.scope && self.report(state)) {
                return Ok(());
            }
            let mut pause = seconds(1);
            if let Some(state) =
                state.filter(|state| is_being_worked(state) && state.leader.as_ref() != Some(&self.instance))
            {
                ensure!(state.scope == self.request.scope, "the leader searches other target groups");
                vacant_since = None;
            } else {
                let turn = *vacant_since.get_or_insert_with(Instant::now) + TAKEOVER_SPACING * rank.min(20) as u32;
                if Instant::now() < turn {
                    pause = turn - Instant::now();
                } else if let Some(lease) = self.services.kubernetes.take_lease(&self.instance).await? {
                    if self.lead(lease, &config_map).await? {
                        return Ok(());
                    }
                } else {
                    vacant_since = Some(Instant::now() + pause);
                }
            }
            let _ = timeout(pause, config_map.changed()).await;
        }
    }

    /// Reads for everyone until this instance is served, and then hands over, since its node is going.
    /// Returns `false` if the Lease was lost first.
    async fn lead(&self, mut lease: u64, config_map: &watch::Receiver<SharedConfigMap>) -> Result<bool> {
        let fresh = self.services.kubernetes.config_map().await?;
        let mut state = self.matching(&fresh);
        state.leader = Some(self.instance.clone());
        let mut posted = requests(&fresh);
        let mut seen = fresh.version;
        drop(fresh);
        let cluster = self.cluster(&state).await;
        let (mut renewed, mut term) = (Instant::now(), Term::new(&self.instance));
        loop {
            if config_map.borrow().version > seen {
                (seen, posted) = (config_map.borrow().version, requests(&config_map.borrow()));
            }
            posted.insert(self.instance.clone(), self.request.clone());
            let abandoned = term.admit(&mut state, &mut posted, Time::now());
            let has_news = self.read_next(&mut state, &cluster).await;
            if term.conclude_round(&mut state, has_news, Time::now()) {
                let mut entries = json!({STATE_ENTRY: serde_json::to_string(&state)?});
                abandoned.iter().for_each(|instance| entries[format!("{REQUEST_PREFIX}{instance}")] = Value::Null);
                self.services.kubernetes.post(entries, None).await?;
            }
            if term.is_over() {
                self.services.kubernetes.pass_lease(lease, None).await?;
                self.report(&state);
                return Ok(true);
            }
            if renewed.elapsed() >= QUIET_INTERVAL {
                let Some(version) = self.services.kubernetes.pass_lease(lease, Some(&self.instance)).await? else {
                    return Ok(false);
                };
                (lease, renewed) = (version, Instant::now());
            }
        }
    }

    /// The cluster's instances, for a first discovery. Later ones learn from the nodes that drain.
    async fn cluster(&self, state: &DiscoveryState) -> BTreeSet<String> {
        if state.whole || !self.request.is_first {
            return BTreeSet::new();
        }
        let nodes =
            self.services.kubernetes.nodes("", |node| Some(node.instance.into_iter().chain(node.addresses))).await;
        nodes.into_iter().flatten().flatten().collect()
    }

    async fn work_alone(&self, state: &mut DiscoveryState) {
        state.leader = Some(self.instance.clone());
        state.admit(&[(self.instance.clone(), self.request.clone())].into(), Time::now());
        while !self.report(state) {
            self.read_next(state, &BTreeSet::new()).await;
        }
    }

    /// Makes the reads that are due, or pauses. Returns whether they found news.
    async fn read_next(&self, state: &mut DiscoveryState, cluster: &BTreeSet<String>) -> bool {
        let reads = state.next_reads(PARALLEL_READS, Time::now());
        if reads.is_empty() {
            sleep(millis(50)).await;
        }
        let mut readings: FuturesUnordered<_> =
            reads.into_iter().map(|read| async { (self.read(&read).await, read) }).collect();
        let mut has_news = false;
        while let Some((reading, read)) = readings.next().await {
            has_news |= state.record(read, reading, cluster, Time::now(), fastrand::f64());
            // The last word is the caller's, which may have to hand over first.
            state
                .findings(&self.instance, self.request.posted)
                .filter(|findings| !findings.is_complete())
                .into_iter()
                .for_each(&self.report);
        }
        has_news
    }

    async fn read(&self, read: &Read) -> Reading {
        let reading = match read {
            Read::List { classic } => {
                self.services.aws.list_groups(*classic).await.map(|(listed, calls)| Reading::Listed(listed, calls))
            }
            Read::Targets(group) => self.services.aws.members(group).await.map(Reading::Targets),
            Read::Delay(group) => self.services.aws.delay(group).await.map(Reading::Delay),
        };
        reading.unwrap_or_else(|failure| {
            self.services.reporter.metrics.failed("survey");
            if failure.is_throttled() { Reading::Throttled } else { Reading::Failed(failure.to_string()) }
        })
    }
}
