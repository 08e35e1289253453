//! A pod, with the Services and target groups that lead to it.

use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{
    Action, Binding, BindingApi, Deregistration, Endpoints, Filter, Kind, Outcome, Pod, Policy, Query, Selector,
    Service, TargetGroup, names,
};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::planner::Reader;

/// How long an application load balancer may still send new requests to a deregistered target.
pub const LOAD_BALANCER_LAG: Duration = seconds(15);

#[derive(Clone)]
pub struct Backend<'a> {
    pub pod: &'a Pod,
    pub services: Vec<&'a Service>,
    /// Those of each Service, if the pod has an endpoint hold.
    pub slices: Fact<Vec<Vec<&'a Endpoints>>>,
    /// The `ip` target groups in which the pod itself is a target, each with the Services that fill it.
    pub target_groups: Vec<(&'a TargetGroup, Vec<&'a Service>)>,
    /// Those among them whose requests would outlast its `preStop` sleep.
    pub groups_to_leave: Vec<&'a TargetGroup>,
}

impl<'a> Backend<'a> {
    /// As far as the pod itself shows.
    pub fn bare(pod: &'a Pod) -> Self {
        Self {
            pod,
            services: Vec::new(),
            slices: Ok(Vec::new()),
            target_groups: Vec::new(),
            groups_to_leave: Vec::new(),
        }
    }

    pub fn read(reader: &mut Reader<'a>, pod: &'a Pod) -> Fact<Self> {
        let mut backend = Self { services: read_services(reader, pod)?, ..Self::bare(pod) };
        if backend.services.is_empty() {
            return Ok(backend);
        }
        if backend.endpoint_hold(reader.inputs.policy).is_some() {
            backend.slices = read_slices(reader, &pod.id.namespace, &backend.services);
        }
        for binding in read_bindings(reader, &pod.id.namespace)? {
            let service = backend.services.iter().find(|service| service.name == binding.service);
            let (Some(group), Some(service)) = (&binding.group, service) else { continue };
            match backend.target_groups.iter_mut().find(|(known, _)| *known == group) {
                Some((_, services)) => services.push(service),
                None => backend.target_groups.push((group, vec![service])),
            }
        }
        for (group, _) in &backend.target_groups {
            if !is_outlasted_by_sleep(reader, pod, group)? {
                backend.groups_to_leave.push(group);
            }
        }
        Ok(backend)
    }

    /// The pod's, if it is ready and one of its Services drops a pod that is not.
    pub fn endpoint_hold(&self, policy: &Policy) -> Option<Duration> {
        let is_dropped = self.services.iter().any(|service| !service.publishes_not_ready);
        self.pod.endpoint_hold(policy).filter(|_| is_dropped && self.pod.ready_since.is_some())
    }

    /// A leader's Service has no other pod to send to until the leader has stopped, so leaving early only adds to the gap.
    pub fn stay_in_leaders_groups(&mut self, replicas: impl Iterator<Item = &'a Pod>) {
        let others: Vec<&Pod> =
            replicas.take_while(|_| !self.groups_to_leave.is_empty()).filter(|other| other.id != self.pod.id).collect();
        for (group, services) in self.target_groups.iter().filter(|_| !others.is_empty()) {
            if !others.iter().any(|other| services.iter().any(|service| service.selects(other))) {
                self.groups_to_leave.retain(|to_leave| to_leave != group);
            }
        }
    }

    /// The EndpointSlices of those Services.
    pub(super) fn withdrawing_slices(&self) -> impl Iterator<Item = &'a Endpoints> {
        let of_services = self.services.iter().zip(self.slices.iter().flatten());
        of_services.filter(|(service, _)| !service.publishes_not_ready).flat_map(|(_, slices)| slices).copied()
    }

    /// The ports on which a load balancer reaches this very pod through the node.
    pub fn node_ports(&self) -> impl Iterator<Item = i32> {
        self.services.iter().flat_map(|service| &service.local_ports).chain(&self.pod.host_ports).copied()
    }

    pub fn is_reached_through_node(&self) -> bool {
        self.pod.ready_since.is_some() && (self.pod.host_network || self.node_ports().next().is_some())
    }
}

pub fn read_services<'a>(reader: &mut Reader<'a>, pod: &Pod) -> Fact<Vec<&'a Service>> {
    reader.watch(Query::selecting(Kind::Service, pod), "Services").listed()
}

/// The EndpointSlices of each Service.
pub fn read_slices<'a>(
    reader: &mut Reader<'a>,
    namespace: &str,
    services: &[&Service],
) -> Fact<Vec<Vec<&'a Endpoints>>> {
    let of_service = |service: &&Service| {
        let selector = Selector::equal([(names::SERVICE_LABEL.to_owned(), service.name.clone())]);
        reader.watch(Query::new(Kind::Endpoints, namespace, Filter::Labelled(selector)), "EndpointSlices").current()
    };
    // Each watch is started before any is awaited.
    services.iter().map(of_service).collect::<Vec<_>>().into_iter().collect()
}

fn read_bindings<'a>(reader: &mut Reader<'a>, namespace: &str) -> Fact<Vec<&'a Binding>> {
    let [of_controller, of_auto_mode] = [BindingApi::Controller, BindingApi::AutoMode].map(|api| {
        reader.watch(Query::new(Kind::Binding(api), namespace, Filter::All), "TargetGroupBindings").listed()
    });
    match of_auto_mode {
        // EKS serves this API whether or not Auto Mode is on, so a role without it must not stop every drain.
        Err(Unknown::Failed { .. }) => of_controller,
        of_auto_mode => Ok([of_controller?, of_auto_mode?].concat()),
    }
}

fn is_outlasted_by_sleep(reader: &mut Reader<'_>, pod: &Pod, group: &TargetGroup) -> Fact<bool> {
    let [outlasts_application, outlasts_network] =
        [LOAD_BALANCER_LAG, reader.inputs.policy.nlb_hold].map(|lag| pod.pre_stop_sleep >= lag.max(seconds(1)));
    if outlasts_application == outlasts_network {
        return Ok(outlasts_application);
    }
    let summary = &reader.read(Action::ReadGroup(group.clone()), Time::default(), group)?.outcome;
    let is_network = matches!(summary, Outcome::GroupSummary(Some(summary)) if summary.network);
    Ok(if is_network { outlasts_network } else { outlasts_application })
}

/// Whether there are targets, and each was deregistered so long ago that few new requests reach it, if any.
pub fn have_long_been_out<'d>(targets: impl Iterator<Item = &'d Deregistration>, now: Time) -> bool {
    let mut targets = targets.peekable();
    targets.peek().is_some() && targets.all(|target| !target.is_registered() && now >= target.since + LOAD_BALANCER_LAG)
}

/// Load balancers and Consul learn of a pod as it turns ready, so a reading from before this may lack it.
pub fn registered_by(pod: &Pod, now: Time) -> Time {
    // A second for the rounded timestamp, and one for the controller.
    pod.ready_since.filter(|ready| *ready <= now).map(|ready| ready + seconds(2)).unwrap_or_default()
}
