//! A pod, with the Services and target groups that lead to it.

use crate::model::time::{Time, seconds};
use crate::model::{Binding, Filter, Kind, Pod, Query, Service, TargetGroup};
use crate::plan::fact::Fact;
use crate::plan::planner::Reader;

#[derive(Clone)]
pub struct Backend<'a> {
    pub pod: &'a Pod,
    pub services: Vec<&'a Service>,
    /// The `ip` target groups in which the pod itself is a target.
    pub target_groups: Vec<&'a TargetGroup>,
}

impl<'a> Backend<'a> {
    /// As far as the pod itself shows.
    pub fn bare(pod: &'a Pod) -> Self {
        Self { pod, services: Vec::new(), target_groups: Vec::new() }
    }

    pub fn read(reader: &mut Reader<'a>, pod: &'a Pod) -> Fact<Self> {
        let services = read_services(reader, pod)?;
        if services.is_empty() {
            return Ok(Self::bare(pod));
        }
        let query = Query::new(Kind::Binding, &pod.id.namespace, Filter::All);
        let bindings = reader.watch::<Binding>(query, "TargetGroupBindings").listed()?.into_iter();
        let bindings = bindings.filter(|binding| services.iter().any(|service| service.name == binding.service));
        let mut target_groups: Vec<&TargetGroup> = bindings.filter_map(|binding| binding.group.as_ref()).collect();
        target_groups.sort();
        target_groups.dedup();
        Ok(Self { pod, services, target_groups })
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

/// Load balancers and Consul learn of a pod as it turns ready, so a reading from before this may lack it.
pub fn registered_by(pod: &Pod, now: Time) -> Time {
    // A second for the rounded timestamp, and one for the controller.
    pod.ready_since.filter(|ready| *ready <= now).map(|ready| ready + seconds(2)).unwrap_or_default()
}
