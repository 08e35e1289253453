//! The record of the agent's own calls: what is in flight, when to retry, and what each outcome means.

use std::time::Duration;

use super::time::{Time, backoff, millis, seconds};
use super::{Action, NodeIdentity, Outcome, Picture, PodChange, PodId, TargetState};

/// Short enough that a service's recovery costs little of a spot notice.
const LONGEST_BACKOFF: Duration = seconds(5);
/// With no drain under way, a fleet's retries matter more than their delay.
const LONGEST_IDLE_BACKOFF: Duration = seconds(60);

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
}

#[derive(Clone, Debug)]
pub struct Answer {
    /// When it was asked for: the outcome is no older than this.
    pub asked: Time,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Default)]
pub struct PodHistory {
    /// When we told it to stop.
    pub stopped: Option<Time>,
    /// When a budget last refused its eviction, and that budget's version.
    pub refused: Option<(Time, Option<u64>)>,
    /// We deleted it at its last moment, with this grace.
    pub forced: Option<(PodId, Duration)>,
    /// The last attempt to mark, detach or restore it failed.
    pub patch_failed: bool,
    /// When its eviction was sent, and under which version of its budget, unless it was not ready or the call failed.
    pub charged: Option<(Time, u64)>,
    /// It is not marked again before this.
    pub paused_until: Time,
    /// When we last registered it again. A group's earlier readings say nothing of it.
    pub rejoined: Time,
    /// Its workload's namespace and name, which outlive the pod in this record.
    pub workload: Option<(String, String)>,
}

impl Picture {
    pub(super) fn answer(&mut self, action: &Action, result: Result<Outcome, String>, now: Time, chance: f64) {
        let longest = if self.saved.notices.is_empty() { LONGEST_IDLE_BACKOFF } else { LONGEST_BACKOFF };
        let call = self.calls.entry(action.key()).or_default();
        call.in_flight = false;
        let asked = call.started;
        if matches!(action, Action::Consul(_) | Action::ReadPassing(_)) {
            self.consul.record_duration(now.since(asked));
        }
        if let Action::ChangePod(pod, PodChange::Mark(_) | PodChange::Detach(_) | PodChange::Reattach(_)) = action {
            self.history.entry(pod.uid.clone()).or_default().patch_failed = result.is_err();
        }
        if let Action::ChangePod(pod, PodChange::Evict { .. }) = action
            && result != Ok(Outcome::Done)
        {
            self.history.entry(pod.uid.clone()).or_default().charged = None;
        }
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(error) => {
                call.failures += 1;
                // Elastic Load Balancing refills its buckets by the second, so quicker retries only empty them.
                let head_start = if matches!(action, Action::Deregister(..) | Action::ReadTargets(_)) { 3 } else { 0 };
                call.retry_at = now + backoff(call.failures + head_start, longest, chance);
                call.error = Some(error);
                return;
            }
        };
        (call.failures, call.error) = (0, None);
        match (action, &outcome) {
            (_, Outcome::Written(version)) => call.written = *version,
            (Action::UpdateNode(change), Outcome::Conflict | Outcome::Gone) => call.written = change.version + 1,
            (_, Outcome::Conflict | Outcome::Gone) => call.retry_at = now + millis(500),
            _ => {}
        }
        if let Action::Consul(call) = action {
            return self.consul.record(call, outcome, asked, now);
        }
        call.answer = Some(Answer { asked, outcome: outcome.clone() });
        self.record_effect(action, outcome, now, chance);
    }

    fn record_effect(&mut self, action: &Action, outcome: Outcome, now: Time, chance: f64) {
        match (action, outcome) {
            (Action::FindNode, Outcome::Node(Some(node))) => self.node = NodeIdentity::Named(node.name),
            (Action::ChangePod(pod, change), outcome) => self.record_pod_change(pod, change, &outcome, now, chance),
            (Action::Complete(hook), _) => {
                if let Some(drain) = &mut self.saved.drain {
                    drain.hooks_completed.insert(hook.name.clone());
                }
            }
            (Action::Deregister(group, targets), _) => {
                for target in targets {
                    match self.saved.deregistration(group, target) {
                        Some(returned) if returned.stage == TargetState::Returned => {
                            returned.stage = TargetState::Draining
                        }
                        Some(deregistration) => deregistration.enter(TargetState::Draining, now),
                        None => {}
                    }
                }
            }
            (Action::Register(group, targets), _) => {
                let deregistrations = &mut self.saved.deregistrations;
                let back =
                    deregistrations.extract_if(.., |known| known.group == *group && targets.contains(&known.target));
                for uid in back.filter_map(|deregistration| deregistration.pod) {
                    self.history.entry(uid).or_default().rejoined = now;
                }
            }
            _ => {}
        }
    }

    fn record_pod_change(&mut self, pod: &PodId, change: &PodChange, outcome: &Outcome, now: Time, chance: f64) {
        let history = self.history.entry(pod.uid.clone()).or_default();
        match (change, outcome) {
            (PodChange::Unmark, _) => history.paused_until = now + millis(50) + millis(500).mul_f64(chance),
            (PodChange::Evict { budget, .. }, Outcome::Refused) => history.refused = Some((now, *budget)),
            (PodChange::Evict { .. } | PodChange::Delete { .. }, _) if history.stopped.is_none() => {
                history.stopped = Some(now);
                if let (PodChange::Delete { grace }, Outcome::Done) = (change, outcome) {
                    history.forced = Some((pod.clone(), *grace));
                }
                if let (Outcome::Done, Some(drain)) = (outcome, &mut self.saved.drain) {
                    match change {
                        PodChange::Evict { evacuated: true, .. } => drain.tally.evacuated += 1,
                        PodChange::Evict { .. } => drain.tally.evicted += 1,
                        _ => drain.tally.forced += 1,
                    }
                }
            }
            _ => {}
        }
    }
}
