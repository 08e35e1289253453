//! Whether an eviction is held or let through. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{EvictionRequest, Node, Pod};

/// How long an agent gets to take a request up, and to show again that it is at work on it.
const AGENT_WAIT: Duration = seconds(15);
/// Drainers try every few seconds, and not each try is worth a write.
const RENEWAL_INTERVAL: Duration = seconds(15);
/// How long an agent's silence counts against the next pods of its node.
const SILENCE_MEMORY: Duration = seconds(60);

pub struct Eviction<'a> {
    pub pod: &'a Pod,
    pub node: &'a Node,
    pub grace_seconds: Option<u64>,
    pub by_name: bool,
    /// Where the pod is one of the gate's own: all of those.
    pub gate_pods: Option<&'a [Pod]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Hold {
        until: Time,
        /// The drainer should try again each second. At its own pace, it could miss every endpoint hold of a cleared pod.
        is_nearly_over: bool,
    },
    Pass(Pass),
}

/// Why an eviction is let through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    NotLeaving,
    NothingToAdd,
    /// The agent has done all but the eviction.
    Cleared,
    /// The node has never had an agent, or its agent does not assist.
    NoAgent,
    AgentSilent,
    /// The drainer would soon give up.
    TimeUp,
    /// The pod is the gate's own, and no other node takes its replacement.
    NoRoom,
    /// Something of the gate's own has failed.
    Fault,
}

#[derive(Debug, PartialEq)]
pub struct Verdict {
    pub answer: Answer,
    /// What to write to the pod. A pod that is let through may have a budget that only its replacement opens.
    pub record: Option<EvictionRequest>,
}

/// All that the gate remembers: the Nodes whose agents were just found silent, each with its version and the time.
/// Without it, a drainer that evicts one pod at a time would wait for a dead agent anew for each.
#[derive(Default)]
pub struct SilentAgents(BTreeMap<String, (u64, Time)>);

pub fn decide(eviction: &Eviction<'_>, silent: &mut SilentAgents, now: Time) -> Verdict {
    let Eviction { pod, node, grace_seconds, by_name, .. } = *eviction;
    let known = pod.request.filter(|request| request.is_live(now));
    if let Some(why) = reason_to_pass_at_once(pod, node, known.is_some()) {
        return Verdict { answer: Answer::Pass(why), record: None };
    }
    let first = known.map_or(now, |known| known.first);
    let is_due = known.is_none_or(|known| {
        now >= known.last + RENEWAL_INTERVAL || (known.grace_seconds, known.by_name) != (grace_seconds, by_name)
    });
    Verdict {
        answer: hold_or_pass(eviction, first, silent, now),
        record: is_due.then_some(EvictionRequest { first, last: now, grace_seconds, by_name }),
    }
}

fn reason_to_pass_at_once(pod: &Pod, node: &Node, is_requested: bool) -> Option<Pass> {
    let has_agent = node.agent.is_some() && node.agent.as_deref() == node.instance_id();
    let is_under_way = is_requested || pod.detachment.is_some() || pod.mark.is_some();
    [
        (!node.keeps_pods_off(), Pass::NotLeaving),
        (pod.stays() || !pod.is_running(), Pass::NothingToAdd),
        (node.clearance(pod).is_some_and(|clearance| clearance.version == pod.version), Pass::Cleared),
        (!has_agent || node.saved.as_ref().is_some_and(|saved| saved.unassisted), Pass::NoAgent),
        (!is_under_way && !may_need_care(pod) && !may_have_to_keep_node(node), Pass::NothingToAdd),
    ]
    .into_iter()
    .find_map(|(applies, why)| applies.then_some(why))
}

/// Whether, as far as the pod itself shows, it may have replicas to keep, requests to lose or work to finish.
fn may_need_care(pod: &Pod) -> bool {
    let is_replica = pod.controller.is_some() && !pod.runs_to_completion;
    let asks_to_finish = pod.annotations.wait.or(pod.annotations.do_not_disrupt).is_some()
        || pod.runs_to_completion && pod.annotations.safe_to_evict == Some(false);
    asks_to_finish || pod.ready_since.is_some() && (is_replica || pod.declares_ports || pod.host_network)
}

/// Under Karpenter or kops any pod may be the last, whose end is the node's.
fn may_have_to_keep_node(node: &Node) -> bool {
    node.ends_with_its_pods() && node.drain().is_none_or(|drain| drain.load_balancers_left.is_none())
}

fn hold_or_pass(eviction: &Eviction<'_>, first: Time, silent: &mut SilentAgents, now: Time) -> Answer {
    let node = eviction.node;
    let of_node = node.drain().and_then(|drain| drain.requests).filter(|all| now < all.lapses()).unwrap_or_default();
    let until = of_node.first_refusal.map_or(first, |earliest| earliest.min(first)) + node.longest_hold();
    let replaced_from = eviction.pod.detachment.as_ref().map_or(first, |detachment| detachment.at);
    let is_starting_elsewhere = |other: &Pod| {
        other.is_running()
            && other.node.as_ref().is_some_and(|other| *other != node.name)
            && other.created + seconds(2) >= replaced_from
    };
    silent.0.retain(|_, (_, since)| now < *since + SILENCE_MEMORY);

    if now >= until {
        Answer::Pass(Pass::TimeUp)
    } else if silent.0.get(&node.uid).is_some_and(|(version, _)| *version == node.version) {
        Answer::Pass(Pass::AgentSilent)
    } else if now >= of_node.heartbeat.map_or(first, |heartbeat| heartbeat.max(first)) + AGENT_WAIT {
        silent.0.insert(node.uid.clone(), (node.version, now));
        Answer::Pass(Pass::AgentSilent)
    } else if now >= first + AGENT_WAIT && eviction.gate_pods.is_some_and(|all| !all.iter().any(is_starting_elsewhere))
    {
        Answer::Pass(Pass::NoRoom)
    } else {
        Answer::Hold { until, is_nearly_over: eviction.by_name && eviction.pod.is_set_not_ready }
    }
}
