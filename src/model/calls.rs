//! The record of the agent's own calls: what is in flight, when to retry, and what each outcome means.

use std::collections::BTreeMap;
use std::time::Duration;

use super::time::{Time, backoff, millis, seconds};
use super::{Action, EndpointHold, Outcome, PodChange, PodId, Saved, StopMethod, Target, TargetGroup};

/// Short enough that a service's recovery costs little of a spot notice.
const LONGEST_BACKOFF: Duration = seconds(5);
/// With no drain under way, a fleet's retries matter more than their delay.
const LONGEST_IDLE_BACKOFF: Duration = seconds(60);
/// A write that has to be made again at once this many times is not taking effect.
const MOST_REPEATS: u32 = 4;
const AT_ONCE: Duration = millis(700);

#[derive(Clone, Debug, Default)]
pub struct Call {
    pub started: Time,
    pub in_flight: bool,
    pub failures: u32,
    pub retry_at: Time,
    pub error: Option<String>,
    pub answer: Option<Answer>,
    /// The newest version of the object that this call wrote or ran into.
    pub written: u64,
    /// How often each aim has been written, in writes that have followed each other at once.
    run_of_writes: BTreeMap<String, u32>,
    last_written: Time,
}

#[derive(Clone, Debug)]
pub struct Answer {
    /// When it was asked for: the outcome is no older than this.
    pub asked: Time,
    pub took: Duration,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Default)]
pub struct PodHistory {
    /// When we told it to stop.
    pub stopped: Option<Time>,
    /// When a budget last refused its eviction, and that budget's version.
    pub refused: Option<(Time, Option<u64>)>,
    pub eviction_tried: Option<Time>,
    /// When an admission webhook last refused its eviction, and why.
    pub denied: Option<(Time, String)>,
    /// When we last began to put its hash label back.
    pub reattached: Option<Time>,
    /// We deleted it at its last moment, with this grace.
    pub forced: Option<(PodId, Duration)>,
    /// The last attempt to mark, detach or reattach it failed.
    pub patch_failed: bool,
    /// When its eviction was sent, and under which version of its budget, unless it was not ready or the call failed.
    pub charged: Option<(Time, u64)>,
    pub endpoint_hold: EndpointHold,
    /// It is not marked again before this.
    pub paused_until: Time,
    /// When we last registered it again. A target group's earlier readings say nothing of it.
    pub rejoined: Time,
    /// Its workload's namespace and name, which outlive the pod in this record.
    pub workload: Option<(String, String)>,
}

/// Something that belongs in the saved state, and waits for the next plan to record it.
#[derive(Clone, Debug)]
pub enum Unrecorded {
    /// What an earlier run stored on the Node.
    Stored(Box<Saved>),
    HookCompleted(String),
    Deregistered(TargetGroup, Vec<Target>, Time),
    Registered(TargetGroup, Vec<Target>),
    PodStopped(StopMethod),
}

impl Call {
    /// Turns a write that succeeds to no effect, as when a mutating webhook undoes it, into a failure.
    pub(super) fn judge(
        &mut self,
        action: &Action,
        result: Result<Outcome, String>,
        now: Time,
    ) -> Result<Outcome, String> {
        let Ok(Outcome::Written(version)) = result else { return result };
        // Nodes that contend for a place take their marks off themselves.
        let is_taken_back = matches!(action, Action::ChangePod(_, PodChange::Unmark));
        if is_taken_back || self.started >= self.last_written.max(self.retry_at) + AT_ONCE {
            self.run_of_writes.clear();
        }
        (self.last_written, self.written) = (now, version);
        match *self.run_of_writes.entry(action.aim()).and_modify(|repeats| *repeats += 1).or_default() {
            ..MOST_REPEATS => result,
            _ => Err("something keeps undoing the write, such as a mutating webhook".into()),
        }
    }

    /// `chance`, from 0 to 1, spreads retries.
    pub(super) fn fail(&mut self, action: &Action, error: String, is_idle: bool, now: Time, chance: f64) {
        self.failures += 1;
        // Elastic Load Balancing refills its buckets by the second, so quicker retries only empty them.
        let head_start = if matches!(action, Action::Deregister(..) | Action::ReadTargets(_)) { 3 } else { 0 };
        let longest = if is_idle { LONGEST_IDLE_BACKOFF } else { LONGEST_BACKOFF };
        self.retry_at = now + backoff(self.failures + head_start, longest, chance);
        (self.in_flight, self.error) = (false, Some(error));
    }

    pub(super) fn succeed(&mut self, action: &Action, outcome: &Outcome, now: Time) {
        (self.in_flight, self.failures, self.error) = (false, 0, None);
        match (action, outcome) {
            (_, Outcome::Written(version)) => self.written = *version,
            (Action::UpdateNode(change), Outcome::Conflict | Outcome::Gone) => self.written = change.version + 1,
            (_, Outcome::Conflict | Outcome::Gone) => self.retry_at = now + millis(500),
            _ => {}
        }
    }
}

impl PodHistory {
    /// `outcome` is `None` for a call that failed. Returns how the pod was stopped, if this call did that.
    pub(super) fn record(
        &mut self,
        pod: &PodId,
        change: &PodChange,
        outcome: Option<&Outcome>,
        now: Time,
        chance: f64,
    ) -> Option<StopMethod> {
        let is_done = outcome == Some(&Outcome::Done);
        if matches!(change, PodChange::Evict { .. }) && !is_done {
            self.charged = None;
        }
        self.endpoint_hold.record(change, outcome, now);
        match (change, outcome) {
            (PodChange::Mark(_) | PodChange::Detach(_) | PodChange::Reattach(_), _) => {
                self.patch_failed = outcome.is_none()
            }
            (PodChange::Unmark, Some(_)) => self.paused_until = now + millis(50) + millis(500).mul_f64(chance),
            (PodChange::Evict { budget, .. } | PodChange::TryEviction { budget }, Some(Outcome::Refused)) => {
                self.refused = Some((now, *budget))
            }
            (PodChange::Evict { .. }, Some(Outcome::Denied(why))) => self.denied = Some((now, why.clone())),
            (PodChange::Evict { .. }, Some(Outcome::Conflict)) => {}
            (PodChange::Evict { .. } | PodChange::Delete { .. }, Some(_)) if self.stopped.is_none() => {
                self.stopped = Some(now);
                if let (PodChange::Delete { grace }, true) = (change, is_done) {
                    self.forced = Some((pod.clone(), *grace));
                }
                return change.stop_method().filter(|_| is_done);
            }
            _ => {}
        }
        None
    }
}
