//! Keeps the node in its load balancers while it has a Service's only endpoint and another is on its way.

use std::time::Duration;

use super::app::App;
use super::balancers::{self, LABEL_WAIT};
use super::subject::{Cast, Subject};
use super::{Planner, Seen, Wait, WaitKind, steps};
use crate::model::time::{Time, seconds};
use crate::model::{Action, Drain, Health, Outcome, Pod, TargetGroup};

/// How long a ready replacement gets to pass its load balancer's health checks.
const HEALTH_WAIT: Duration = seconds(60);
/// How long a Kubernetes that does answer gets to show what the node's pods are.
const READING_WAIT: Duration = seconds(10);
const HEALTH_POLL: Duration = seconds(1);

/// Clears the node to leave its load balancers, as soon as no pod needs it in them.
pub fn await_other_endpoint(planner: &mut Planner<'_>, cast: &Cast<'_>, own_pods: &Seen<'_, Pod>, drain: &mut Drain) {
    if drain.leaving.is_some() {
        return;
    }
    let began = drain.started.max(planner.picture.since);
    let unread_until = began + if drain.closed.is_some() { READING_WAIT } else { LABEL_WAIT };
    let mut holds = Vec::new();
    if own_pods.objects.is_none() && own_pods.doubt.as_ref().is_none_or(|doubt| !doubt.kind.is_blocker()) {
        holds.push(Wait::unknown("the node's pods", None));
    }
    for subject in cast.subjects.iter().filter(|subject| subject.pod.is_running()) {
        let hold = match (&subject.context, subject.workload_uid().and_then(|uid| cast.apps.get(uid))) {
            (Err(unknown), _) => Some(unknown.clone()),
            (Ok(_), Some(app)) if subject.takes_traffic() && subject.is_evacuated() => {
                hold(planner, subject, app, drain)
            }
            _ => None,
        };
        let is_in_time = subject.last_moment.is_none_or(|last| !planner.reached(last));
        holds.extend(hold.filter(|hold| is_in_time && hold.kind != WaitKind::Fault));
    }
    holds.retain(|hold| hold.kind != WaitKind::Reading || !planner.reached(unread_until));
    match holds.into_iter().min_by_key(|hold| hold.kind) {
        Some(hold) => planner.wait(hold),
        None => drain.leaving = Some(planner.now),
    }
}

fn hold(planner: &mut Planner<'_>, subject: &Subject<'_>, app: &App<'_>, drain: &Drain) -> Option<Wait> {
    let pod = subject.pod;
    if let Err(unknown) = &app.siblings {
        return Some(unknown.clone());
    }
    if steps::wait_policy(planner, pod, drain).is_some() {
        return None;
    }
    // Its own detach has to show first. Of several nodes that drain together, the last then sees all the others.
    let Some(detachment) = app.pods().find(|seen| seen.id == pod.id).and_then(|seen| seen.detachment.as_ref()) else {
        return Some(Wait::new(WaitKind::Reading, format!("releasing pod {}", pod.id)));
    };
    let is_sibling = |uid: &str| app.pods().any(|sibling| sibling.id.uid == uid);
    let is_foreign = |(uid, node): (&&str, &&str)| Some(*node) != pod.node.as_deref() && !is_sibling(uid);
    let has_other_backends =
        !app.endpoints.is_empty() && app.endpoints.iter().all(|ready| ready.iter().any(is_foreign));
    let settled = app
        .pods()
        .filter(|other| other.node != pod.node && !other.detached && app.available.contains(other.id.uid.as_str()));
    let settled: Vec<&Pod> = settled.collect();
    let first_ready = settled.iter().filter_map(|other| other.ready_since).min();
    let is_covered = has_other_backends
        || first_ready.is_some_and(|ready| planner.reached(ready + HEALTH_WAIT))
        || !settled.is_empty() && is_healthy_elsewhere(planner, subject, &settled, drain);
    (!is_covered && !planner.reached(detachment.at + planner.policy.surge_timeout)).then(|| {
        Wait::new(
            WaitKind::Replacement,
            format!("staying in the load balancers until {} has a healthy endpoint elsewhere", app.workload),
        )
    })
}

/// Whether each group that leads to the pod has a healthy target on a staying node with one of `others`.
fn is_healthy_elsewhere(planner: &mut Planner<'_>, subject: &Subject<'_>, others: &[&Pod], drain: &Drain) -> bool {
    // A few are enough to find one that is healthy.
    const PEERS_ASKED: usize = 5;
    let ports: Vec<i32> = subject.traffic_ports().collect();
    let leads_here = |port: Option<i32>| ports.is_empty() || port.is_none_or(|port| ports.contains(&port));
    let deregistrations =
        planner.plan.saved.deregistrations.iter().filter(|known| known.pod.is_none() && leads_here(known.target.port));
    let groups: Vec<TargetGroup> = deregistrations.map(|deregistration| deregistration.group.clone()).collect();
    if groups.is_empty() {
        return drain.discovered.is_some();
    }
    let mut peers: Vec<&str> = Vec::new();
    for node in others.iter().filter_map(|other| other.node.clone()).take(PEERS_ASKED) {
        if let Ok(answer) = planner.read(Action::ReadNode(node), Time::default(), "")
            && let Outcome::Node(Some(peer)) = &answer.outcome
            && !peer.is_leaving()
        {
            peers.extend(peer.instance_id().into_iter().chain(peer.addresses.iter().map(String::as_str)));
        }
    }
    let interval = HEALTH_POLL * groups.len() as u32;
    let readings: Vec<_> =
        groups.into_iter().map(|group| planner.every(interval, Action::ReadTargets(group))).collect();
    readings.into_iter().all(|answer| {
        let members = answer.map(balancers::members).unwrap_or_default();
        members.iter().any(|member| member.health == Health::Serving && peers.contains(&member.target.id.as_str()))
    })
}
