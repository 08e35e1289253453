//! A model of what sends requests straight to a pod: `ip` target groups, and Consul's catalog.

use std::collections::BTreeMap;

use lastcall::model::time::millis;
use lastcall::model::{
    Action, ConsulCall, ConsulChange, ConsulListing, GroupSummary, Health, Outcome, ServiceInstance, ServiceInstanceId,
    Target, TargetGroup, TargetHealth, TargetType,
};

use super::cluster::{Cluster, Running, time};
use super::scenario::Exposure;

const GROUP_PREFIX: &str = "pods-";

/// What agents have done to pods' routes, by UID.
#[derive(Default)]
pub struct Routes {
    pub out_since: BTreeMap<String, u64>,
    /// A target that is registered again has to pass its health checks again.
    registered_again: BTreeMap<String, u64>,
}

pub fn group_of(app: usize) -> TargetGroup {
    TargetGroup(format!("arn:/{GROUP_PREFIX}{app}/id"))
}

/// The app whose pods the group holds, if it is such a group.
pub fn app_of(group: &TargetGroup) -> Option<usize> {
    group.name().strip_prefix(GROUP_PREFIX)?.parse().ok()
}

/// The UIDs of the pods that a call takes out of traffic (`true`) or puts back, in order.
pub fn moves(action: &Action) -> Vec<(&str, bool)> {
    match action {
        Action::Deregister(group, targets) | Action::Register(group, targets) if app_of(group).is_some() => {
            targets.iter().map(|target| (target.id.as_str(), matches!(action, Action::Deregister(..)))).collect()
        }
        Action::Consul(ConsulCall::Write(changes)) => changes.iter().filter_map(catalog_move).collect(),
        _ => Vec::new(),
    }
}

fn catalog_move(change: &ConsulChange) -> Option<(&str, bool)> {
    match change {
        ConsulChange::Fail(entry) => Some((&entry.pod_name, true)),
        ConsulChange::Unfail(entry) => Some((&entry.pod_name, false)),
        ConsulChange::Remove(_) | ConsulChange::RemoveNode { .. } => None,
    }
}

fn entry(pod: &Running) -> ServiceInstance {
    let id = &pod.facts.id;
    ServiceInstance {
        id: ServiceInstanceId { id: format!("{}-service", id.name), ..ServiceInstanceId::default() },
        service: pod.app.to_string(),
        pod_namespace: id.namespace.clone(),
        pod_name: id.name.clone(),
        pod_uid: Some(id.uid.clone()),
        ..ServiceInstance::default()
    }
}

fn in_consul(cluster: &Cluster) -> impl Iterator<Item = &Running> {
    let is_meshed = |pod: &&Running| matches!(cluster.apps[pod.app].exposure, Exposure::Consul { .. });
    cluster.pods.iter().filter(is_meshed).filter(|pod| pod.facts.ready_since.is_some())
}

impl Routes {
    /// Whether new requests go to the pod.
    pub fn serves(&self, cluster: &Cluster, pod: &Running, now: u64) -> bool {
        let (uid, Some(ready)) = (&pod.facts.id.uid, pod.facts.ready_since) else { return false };
        let (Exposure::Target { warm_up } | Exposure::Consul { warm_up }) = cluster.apps[pod.app].exposure else {
            return false;
        };
        let registered = self.registered_again.get(uid).map_or(ready, |at| time(*at));
        let is_warm = registered == time(0) || registered + millis(warm_up) <= time(now);
        is_warm && pod.facts.is_running() && !self.out_since.contains_key(uid)
    }

    /// `None` for a call that is about something else.
    pub fn carry_out(&mut self, cluster: &Cluster, node: usize, action: &Action, now: u64) -> Option<Outcome> {
        for (uid, is_out) in moves(action) {
            if is_out {
                self.out_since.entry(uid.to_owned()).or_insert(now);
            } else if self.out_since.remove(uid).is_some() && matches!(action, Action::Register(..)) {
                self.registered_again.insert(uid.to_owned(), now);
            }
        }
        Some(match action {
            Action::Deregister(group, _) | Action::Register(group, _) => app_of(group).map(|_| Outcome::Done)?,
            Action::ReadTargets(group) => Outcome::Targets(self.members(cluster, app_of(group)?, now)),
            Action::ReadGroup(group) => Outcome::GroupSummary(Some(GroupSummary {
                group: group.clone(),
                vpc: None,
                holds: TargetType::Addresses,
                network: false,
            })),
            Action::Consul(ConsulCall::Write(_)) => Outcome::Done,
            Action::Consul(ConsulCall::Read { checks, .. }) => Outcome::Consul(self.listing(cluster, node, *checks)),
            Action::ReadPassing(_) => {
                let passing = in_consul(cluster).filter(|pod| self.serves(cluster, pod, now));
                Outcome::Passing(passing.map(|pod| entry(pod).id.id).collect())
            }
            _ => return None,
        })
    }

    fn members(&self, cluster: &Cluster, app: usize, now: u64) -> Vec<TargetHealth> {
        let member = |pod: &Running| {
            let health = match self.serves(cluster, pod, now) {
                true => Health::Serving,
                false if pod.facts.is_running() && !self.out_since.contains_key(&pod.facts.id.uid) => Health::Unready,
                false => Health::Draining,
            };
            TargetHealth {
                target: Target { id: pod.facts.id.uid.clone(), port: Some(80), ..Target::default() },
                health,
            }
        };
        cluster.pods.iter().filter(|pod| pod.app == app && pod.facts.ready_since.is_some()).map(member).collect()
    }

    fn listing(&self, cluster: &Cluster, node: usize, checks: bool) -> ConsulListing {
        let entries: Vec<ServiceInstance> =
            in_consul(cluster).filter(|pod| pod.node == Some(node)).map(entry).collect();
        let critical = entries.iter().filter(|entry| self.out_since.contains_key(&entry.pod_name));
        let critical = checks.then(|| critical.map(|entry| entry.id.clone()).collect());
        ConsulListing { entries, critical, ..ConsulListing::default() }
    }
}
