//! Finds the load balancers that hold an instance.
//!
//! AWS has no look-up from an instance to its groups, so every group has to be read. An agent that
//! drains posts a want on the shared ConfigMap; whoever holds the Lease reads for all, and publishes.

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
use crate::k8s::shared::{Board, SURVEY};
use crate::model::Findings;
use crate::model::time::{Time, millis, seconds};
use crate::services::Services;
use state::{Read, Reading, Scope, Sheet, VERSION, Want};
use term::{QUIET_INTERVAL, Shift};

const SHEET_ENTRY: &str = "survey";
const WANT_PREFIX: &str = "want.";
/// How long Kubernetes gets before the search starts without it.
const POST_WAIT: Duration = seconds(2);
/// The same, while it answers reads. A write may hang for good, behind an admission webhook.
const SLOW_POST_WAIT: Duration = seconds(5);
const PARALLEL_READS: usize = 8;
/// Followers try for a free Lease one after another.
const TAKEOVER_SPACING: Duration = millis(150);

pub struct Survey {
    pub services: Arc<Services>,
    pub instance: String,
    pub want: Want,
    pub report: Box<dyn Fn(Findings) + Send + Sync>,
}

/// The last published survey, if there is one that this version can read.
pub fn published(board: &Board) -> Option<Sheet> {
    serde_json::from_str(board.entries.get(SHEET_ENTRY)?).ok().filter(|sheet: &Sheet| sheet.version == VERSION)
}

/// The survey as the fleet has it now.
pub async fn current(kubernetes: &Kubernetes) -> Option<Sheet> {
    published(&kubernetes.board().await.ok()?)
}

fn wants(board: &Board) -> BTreeMap<String, Want> {
    let entries = board.entries.iter().filter_map(|(key, text)| Some((key.strip_prefix(WANT_PREFIX)?, text)));
    entries.filter_map(|(instance, text)| Some((instance.to_owned(), serde_json::from_str(text).ok()?))).collect()
}

/// Takes the fleet's first survey, unless there is one or another agent is at it.
pub async fn take_first(services: Arc<Services>, instance: String, scope: Scope) -> Result<()> {
    let kubernetes = &services.kubernetes;
    if published(&kubernetes.board().await?).is_some_and(|sheet| sheet.whole || is_being_worked(&sheet)) {
        return Ok(());
    }
    let Some(lease) = kubernetes.take_lease(&format!("{instance}-first")).await? else { return Ok(()) };
    let want = Want { posted: Time::now(), scope, first_survey: true, ..Want::default() };
    let survey = Survey { services, instance: format!("{instance}-first"), want, report: Box::new(drop) };
    let (sender, board) = watch::channel(Board::default());
    tokio::select! {
        failure = survey.services.kubernetes.follow_board(&sender) => Err(failure.into()),
        led = survey.lead(lease, &board) => led.map(drop),
    }
}

fn is_being_worked(sheet: &Sheet) -> bool {
    sheet.surveyor.is_some() && Time::now() < sheet.published + SURVEY.lease
}

impl Survey {
    /// Shares the search with the fleet, or makes it alone where that fails.
    pub async fn run(self) {
        let mut own = Sheet::new(self.want.scope.clone());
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
            let (sender, board) = watch::channel(Board::default());
            let shared = tokio::select! {
                failure = self.services.kubernetes.follow_board(&sender) => Err(failure.into()),
                followed = self.follow(board) => followed,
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
        let board =
            timeout(POST_WAIT, self.services.kubernetes.board()).await.ok().and_then(Result::ok).unwrap_or_default();
        self.work_alone(&mut self.matching(&board)).await;
    }

    fn matching(&self, board: &Board) -> Sheet {
        published(board)
            .filter(|sheet| sheet.scope == self.want.scope)
            .unwrap_or_else(|| Sheet::new(self.want.scope.clone()))
    }

    fn entry(&self) -> String {
        format!("{WANT_PREFIX}{}", self.instance)
    }

    async fn post(&self) -> Result<()> {
        Ok(self.services.kubernetes.post(json!({self.entry(): json!(self.want).to_string()}), None).await?)
    }

    /// A crowd's posts queue at the API server, so a slow one is waited for while reads are answered.
    async fn post_unless_silent(&self) -> bool {
        let began = Instant::now();
        let silence = async {
            sleep(POST_WAIT / 2).await;
            if let Ok(Ok(_)) = timeout(POST_WAIT / 2, self.services.kubernetes.board()).await {
                sleep_until(began + SLOW_POST_WAIT).await;
            }
        };
        tokio::select! {
            posted = self.post() => posted.is_ok(),
            () = silence => false,
        }
    }

    async fn withdraw(&self) {
        // A surveyor removes a want that is left behind.
        let _ = self.services.kubernetes.post(json!({self.entry(): null}), None).await;
    }

    /// Reports the findings so far, and returns whether they are complete.
    fn report(&self, sheet: &Sheet) -> bool {
        let findings = sheet.findings(&self.instance, self.want.posted);
        let is_complete = findings.as_ref().is_some_and(Findings::is_complete);
        findings.into_iter().for_each(&self.report);
        is_complete
    }

    async fn follow(&self, mut board: watch::Receiver<Board>) -> Result<()> {
        timeout(POST_WAIT * 5, board.changed()).await??;
        let mut vacant_since = None;
        loop {
            let (sheet, rank) = {
                let board = board.borrow_and_update();
                let rank = board
                    .entries
                    .keys()
                    .filter(|key| key.starts_with(WANT_PREFIX))
                    .position(|key| *key == self.entry());
                (published(&board), rank)
            };
            let Some(rank) = rank else { anyhow::bail!("this instance's request was removed") };
            if sheet.as_ref().is_some_and(|sheet| sheet.scope == self.want.scope && self.report(sheet)) {
                return Ok(());
            }
            let mut pause = seconds(1);
            if let Some(sheet) =
                sheet.filter(|sheet| is_being_worked(sheet) && sheet.surveyor.as_ref() != Some(&self.instance))
            {
                ensure!(sheet.scope == self.want.scope, "the agent that is surveying searches other groups");
                vacant_since = None;
            } else {
                let turn = *vacant_since.get_or_insert_with(Instant::now) + TAKEOVER_SPACING * rank.min(20) as u32;
                if Instant::now() < turn {
                    pause = turn - Instant::now();
                } else if let Some(lease) = self.services.kubernetes.take_lease(&self.instance).await? {
                    if self.lead(lease, &board).await? {
                        return Ok(());
                    }
                } else {
                    vacant_since = Some(Instant::now() + pause);
                }
            }
            let _ = timeout(pause, board.changed()).await;
        }
    }

    /// Surveys for everyone until this instance is served, and then hands over, since its node is going.
    /// Returns `false` if the Lease was lost first.
    async fn lead(&self, mut lease: u64, board: &watch::Receiver<Board>) -> Result<bool> {
        let fresh = self.services.kubernetes.board().await?;
        let mut sheet = self.matching(&fresh);
        sheet.surveyor = Some(self.instance.clone());
        let mut posted = wants(&fresh);
        let mut seen = fresh.version;
        drop(fresh);
        let cluster = self.cluster(&sheet).await;
        let (mut renewed, mut shift) = (Instant::now(), Shift::new(&self.instance));
        loop {
            if board.borrow().version > seen {
                (seen, posted) = (board.borrow().version, wants(&board.borrow()));
            }
            posted.insert(self.instance.clone(), self.want.clone());
            let abandoned = shift.admit(&mut sheet, &mut posted, Time::now());
            let has_news = self.read_next(&mut sheet, &cluster).await;
            if shift.conclude_round(&mut sheet, has_news, Time::now()) {
                let mut entries = json!({SHEET_ENTRY: serde_json::to_string(&sheet)?});
                abandoned.iter().for_each(|instance| entries[format!("{WANT_PREFIX}{instance}")] = Value::Null);
                self.services.kubernetes.post(entries, None).await?;
            }
            if shift.is_over() {
                self.services.kubernetes.pass_lease(lease, None).await?;
                self.report(&sheet);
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

    /// The cluster's instances, for a first survey. Later ones learn from the nodes that drain.
    async fn cluster(&self, sheet: &Sheet) -> BTreeSet<String> {
        if sheet.whole || !self.want.first_survey {
            return BTreeSet::new();
        }
        let nodes =
            self.services.kubernetes.nodes("", |node| Some(node.instance.into_iter().chain(node.addresses))).await;
        nodes.into_iter().flatten().flatten().collect()
    }

    async fn work_alone(&self, sheet: &mut Sheet) {
        sheet.surveyor = Some(self.instance.clone());
        sheet.admit(&[(self.instance.clone(), self.want.clone())].into(), Time::now());
        while !self.report(sheet) {
            self.read_next(sheet, &BTreeSet::new()).await;
        }
    }

    /// Makes the reads that are due, or pauses. Returns whether they found news.
    async fn read_next(&self, sheet: &mut Sheet, cluster: &BTreeSet<String>) -> bool {
        let reads = sheet.next_reads(PARALLEL_READS, Time::now());
        if reads.is_empty() {
            sleep(millis(50)).await;
        }
        let mut readings: FuturesUnordered<_> =
            reads.into_iter().map(|read| async { (self.read(&read).await, read) }).collect();
        let mut has_news = false;
        while let Some((reading, read)) = readings.next().await {
            has_news |= sheet.record(read, reading, cluster, Time::now(), fastrand::f64());
            // The last word is the caller's, which may have to hand over first.
            sheet
                .findings(&self.instance, self.want.posted)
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
            Read::Members(group) => self.services.aws.members(group).await.map(Reading::Members),
            Read::Delay(group) => self.services.aws.delay(group).await.map(Reading::Delay),
        };
        reading.unwrap_or_else(|failure| {
            self.services.reporter.metrics.failed("survey");
            if failure.is_throttled() { Reading::Throttled } else { Reading::Failed(failure.to_string()) }
        })
    }
}
