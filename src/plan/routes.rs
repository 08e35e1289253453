//! Takes pods out of traffic and puts them back, by the same rules for every [`Route`].

mod backend;
mod consul;
mod ip_targets;
mod route;
mod service_endpoints;
mod through_node;

use super::fact::Fact;
use super::inputs::Inputs;
use super::node::NodeFacts;
use super::planner::{Planner, Reader};
use super::wait::{Progress, Wait, Waits};
use crate::model::time::Time;
use crate::model::{Drain, Pod, Saved};
use route::{Changes, Wanted};

pub use backend::Backend;
pub use consul::{read_passing, trouble as consul_trouble};
pub use route::{Presence, Route, Scope};
pub use service_endpoints::ready_endpoints;
pub use through_node::{read_health_elsewhere, read_staying_nodes};

const ROUTES: [&dyn Route; 4] =
    [&service_endpoints::ServiceEndpoints, &through_node::ThroughNode, &ip_targets::IpTargets, &consul::Consul];

/// The routes of that scope by which requests are known to reach the pod.
pub fn reaching(inputs: Inputs<'_>, backend: &Backend<'_>, scope: Scope) -> impl Iterator<Item = &'static dyn Route> {
    ROUTES.into_iter().filter(move |route| route.scope() == scope && route.serves(inputs, backend) == Ok(true))
}

/// Waits until it is known which routes reach the pod.
pub fn await_known(inputs: Inputs<'_>, backend: &Backend<'_>) -> Fact<()> {
    ROUTES.iter().try_for_each(|route| route.serves(inputs, backend).map(drop))
}

/// How far out of traffic lastcall has taken the pod, on any route.
pub fn presence(inputs: Inputs<'_>, saved: &Saved, pod: &Pod) -> Presence {
    ROUTES.iter().map(|route| route.presence(inputs, saved, pod)).fold(Presence::In, Presence::max)
}

/// Whether lastcall has taken the pod out of a route of that scope.
pub fn is_out(inputs: Inputs<'_>, saved: &Saved, pod: &Pod, scope: Scope) -> bool {
    ROUTES.iter().any(|route| route.scope() == scope && route.presence(inputs, saved, pod) == Presence::Out)
}

/// Those of `replicas` that are healthy on each route that reaches `backend`.
pub fn read_healthy<'a>(
    reader: &mut Reader<'a>,
    backend: &Backend<'a>,
    mut replicas: Vec<&'a Pod>,
) -> Fact<Vec<&'a Pod>> {
    let mut unknown = None;
    // Every route is asked before any is awaited, so that the reads overlap.
    for route in ROUTES {
        replicas = route.read_healthy(reader, backend, replicas).unwrap_or_else(|why| {
            unknown.get_or_insert(why);
            Vec::new()
        });
    }
    unknown.map_or(Ok(replicas), Err)
}

/// Puts back all that an earlier drain took out.
pub fn undo(planner: &mut Planner<'_>, node: &NodeFacts<'_>) -> Vec<Wait> {
    ROUTES.iter().flat_map(|route| route.undo(planner, node)).collect()
}

/// No route has a change left to make.
pub struct RoutesDone(());

/// Which pods this plan has in traffic and which out of it, for each route. Each route then makes its calls in batches.
#[derive(Default)]
pub struct Traffic([Changes; ROUTES.len()]);

impl Traffic {
    /// Takes the pod out of every route of that scope, and waits until all are quiet, or at its last chance nearly so.
    pub fn leave(
        &mut self,
        planner: &mut Planner<'_>,
        drain: &Drain,
        backend: &Backend<'_>,
        scope: Scope,
        is_last_chance: bool,
    ) -> Result<(), Wait> {
        let mut first_wait = Ok(());
        for (route, changes) in ROUTES.iter().zip(&mut self.0).filter(|(route, _)| route.scope() == scope) {
            let quiet = take_out(*route, changes, planner, drain, backend);
            if !(is_last_chance && route.is_nearly_quiet(planner, backend.pod)) {
                first_wait = first_wait.and(quiet);
            }
        }
        first_wait
    }

    /// Takes the pod out of each route that would otherwise not be quiet by its last moment, whatever else it waits for.
    pub fn leave_if_late(
        &mut self,
        planner: &mut Planner<'_>,
        drain: &Drain,
        backend: &Backend<'_>,
        last_moment: Time,
    ) {
        let inputs = planner.inputs;
        for (route, changes) in ROUTES.iter().zip(&mut self.0) {
            if route.lead(inputs, backend).is_some_and(|lead| inputs.reached(last_moment - lead)) {
                let _ = take_out(*route, changes, planner, drain, backend);
            }
        }
    }

    /// For a pod that has no time left to wait until a route is quiet.
    pub fn keep_out(&mut self, pod: &Pod) {
        for changes in &mut self.0 {
            changes.insert(pod.id.uid.clone(), Wanted::Out);
        }
    }

    /// A pod that was taken out and then has to wait goes back in, since its PodDisruptionBudget counts it as serving.
    pub fn put_back(&mut self, pod: &Pod) {
        for changes in &mut self.0 {
            changes.entry(pod.id.uid.clone()).or_insert(Wanted::In);
        }
    }

    pub fn apply(
        self,
        planner: &mut Planner<'_>,
        node: &NodeFacts<'_>,
        drain: &Drain,
        pods_gone: bool,
    ) -> Progress<RoutesDone> {
        let routes = ROUTES.iter().zip(self.0);
        let results = routes.map(|(route, changes)| route.apply(planner, node, drain, changes, pods_gone));
        Waits::until_none(results.filter_map(Result::err).flatten()).map(RoutesDone)
    }
}

fn take_out(
    route: &dyn Route,
    changes: &mut Changes,
    planner: &mut Planner<'_>,
    drain: &Drain,
    backend: &Backend<'_>,
) -> Result<(), Wait> {
    changes.insert(backend.pod.id.uid.clone(), Wanted::Out);
    route.await_quiet(planner, drain, backend)
}
