//! Works out, for each pod that has to leave, what protects it and how it will go.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::app::App;
use super::notices::Deadline;
use super::{Planner, Seen, Wait, evacuation};
use crate::model::names;
use crate::model::time::{Time, seconds};
use crate::model::{
    Action, Binding, Budget, Claim, Drain, Event, Filter, Kind, Outcome, Pod, PodId, Query, Reason, Service,
    TargetGroup, Workload,
};

const MARGIN: Duration = seconds(5);
const MARGIN_WITH_VOLUME: Duration = seconds(35);
/// The scheduler has seen the cordon by then, so a controller's later pod was put here on purpose.
const SCHEDULER_LAG: Duration = seconds(5);

/// The pods that have to leave, and their workloads by UID.
#[derive(Default)]
pub struct Cast<'a> {
    pub subjects: Vec<Subject<'a>>,
    pub apps: BTreeMap<&'a str, App<'a>>,
}

pub struct Subject<'a> {
    pub pod: &'a Pod,
    pub order: Order,
    pub last_moment: Option<Time>,
    pub budgets: Vec<&'a Budget>,
    pub context: Result<Context<'a>, Wait>,
}

#[derive(Clone, Default)]
pub struct Context<'a> {
    pub workload: Option<&'a Workload>,
    pub services: Vec<&'a Service>,
    /// The groups in which the pod itself is a target.
    pub groups: Vec<&'a TargetGroup>,
    /// Why it is not evacuated, if it is not.
    pub obstacle: Option<String>,
}

/// A pod is stopped only when those of an earlier order have gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    Ordinary,
    Critical,
    Tolerating,
}

/// What will become of a pod, for people.
#[derive(Clone, Debug)]
pub struct PodForecast {
    pub pod: PodId,
    pub method: Method,
    pub why: String,
    /// How long until it is told to stop, load balancers apart; `None` if that cannot be known.
    pub expected: Option<Duration>,
    pub held_for_traffic: bool,
    pub grace: Duration,
    pub last_moment: Option<Time>,
    pub has_budget: bool,
    /// It is told to stop at the same moment as its Services are told to drop it.
    pub races_proxies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Unknown,
    Blocked,
    Wait,
    Evacuate,
    Evict,
    Stay,
}

impl Subject<'_> {
    /// The ports on which a load balancer reaches this very pod through the node.
    pub fn traffic_ports(&self) -> impl Iterator<Item = i32> {
        let services = self.context.iter().flat_map(|context| &context.services);
        services.flat_map(|service| &service.local_ports).chain(&self.pod.host_ports).copied()
    }

    pub fn takes_traffic(&self) -> bool {
        self.pod.ready_since.is_some() && (self.pod.host_network || self.traffic_ports().next().is_some())
    }

    pub fn is_evacuated(&self) -> bool {
        self.context.as_ref().is_ok_and(|context| context.obstacle.is_none())
    }

    pub fn workload_uid(&self) -> Option<&str> {
        Some(&self.context.as_ref().ok()?.workload?.uid)
    }
}

fn tolerates_closure(pod: &Pod, planner: &Planner<'_>) -> bool {
    match planner.picture.cordoned_since.is_some() || planner.plan.response.cordon {
        true => pod.tolerates.contains(&names::CORDON_TAINT),
        false => names::AUTOSCALER_TAINTS.iter().any(|taint| pod.tolerates.contains(taint)),
    }
}

/// Why a pod does not have to leave, if it does not.
pub fn reason_to_stay(planner: &Planner<'_>, pod: &Pod, drain: &Drain) -> Option<&'static str> {
    let is_successor = if tolerates_closure(pod, planner) {
        drain.tolerating.as_ref().is_some_and(|first| !first.contains(&pod.id.uid))
    } else {
        pod.controller.is_some() && drain.closed.is_some_and(|closed| pod.created > closed + SCHEDULER_LAG)
    };
    [
        (pod.is_static, "static pod"),
        (pod.stays(), "DaemonSet pod"),
        (pod.finished, "finished"),
        (drain.withdrawn.is_some() && !pod.detached, "the drain is withdrawn"),
        (is_successor, "came back to the cordoned node"),
    ]
    .into_iter()
    .find_map(|(applies, why)| applies.then_some(why))
}

pub fn cast<'a>(
    planner: &mut Planner<'a>,
    own_pods: &Seen<'a, Pod>,
    drain: &mut Drain,
    deadline: Option<Deadline>,
) -> Cast<'a> {
    if own_pods.objects.is_some() && drain.tolerating.is_none() {
        let tolerating = own_pods.iter().filter(|pod| !pod.stays() && !pod.tolerates.is_empty());
        drain.tolerating = Some(tolerating.map(|pod| pod.id.uid.clone()).collect());
    }
    let mut cast = Cast::default();
    for pod in own_pods.iter() {
        if let Some(why) = reason_to_stay(planner, pod, drain) {
            planner.plan.forecasts.push(PodForecast::new(pod, Method::Stay, why));
            continue;
        }
        for mistake in &pod.annotations.mistakes {
            planner.report(Some(drain), Event::new(Reason::BadAnnotation, mistake).about(&pod.id).on(mistake));
        }
        let subject = subject(planner, pod, drain, deadline, &mut cast.apps);
        cast.subjects.push(subject);
    }
    // A pod that is marked or detached has a claim on its workload's slack, so it is dealt with first.
    cast.subjects.sort_by_key(|subject| {
        (subject.pod.mark.is_none(), subject.pod.detachment.is_none(), subject.order, &subject.pod.id)
    });
    cast
}

fn subject<'a>(
    planner: &mut Planner<'a>,
    pod: &'a Pod,
    drain: &Drain,
    deadline: Option<Deadline>,
    apps: &mut BTreeMap<&'a str, App<'a>>,
) -> Subject<'a> {
    let order = match (tolerates_closure(pod, planner), pod.critical) {
        (true, _) => Order::Tolerating,
        (false, true) => Order::Critical,
        (false, false) => Order::Ordinary,
    };
    let last_moment = deadline.map(|deadline| last_moment(pod, deadline));
    if !pod.is_running() {
        return Subject { pod, order, last_moment, budgets: Vec::new(), context: Ok(Context::default()) };
    }
    let budgets = planner.look::<Budget>(selecting(Kind::Budget, pod), "disruption budgets").listed();
    let context = context(planner, pod, order, drain).and_then(|context| {
        if let Some(workload) = context.workload {
            apps.entry(&workload.uid).or_insert_with(|| App::observe(planner, pod, workload, &context));
        }
        // Budgets that cannot be read are still enforced by the Eviction API.
        match &budgets {
            Err(wait) if !wait.kind.is_blocker() => Err(wait.clone()),
            _ => Ok(context),
        }
    });
    Subject { pod, order, last_moment, budgets: budgets.unwrap_or_default(), context }
}

fn last_moment(pod: &Pod, deadline: Deadline) -> Time {
    let margin = if pod.has_volume() { MARGIN_WITH_VOLUME } else { MARGIN };
    deadline.at - margin - pod.grace.min(deadline.at.since(deadline.from) / 2)
}

/// Balancers and Consul learn of a pod as it turns ready, so a reading from before this may lack it.
pub fn registered_by(planner: &Planner<'_>, pod: &Pod) -> Time {
    // A second for the rounded timestamp, and one for the controller.
    pod.ready_since.filter(|ready| *ready <= planner.now).map(|ready| ready + seconds(2)).unwrap_or_default()
}

fn selecting(kind: Kind, pod: &Pod) -> Query {
    Query::new(kind, &pod.id.namespace, Filter::Selecting(pod.labels.clone()))
}

pub fn services_of<'a>(planner: &mut Planner<'a>, pod: &Pod) -> Result<Vec<&'a Service>, Wait> {
    planner.look(selecting(Kind::Service, pod), "Services").listed()
}

fn context<'a>(planner: &mut Planner<'a>, pod: &'a Pod, order: Order, drain: &Drain) -> Result<Context<'a>, Wait> {
    let namespace = &pod.id.namespace;
    // Everything is asked for before anything is awaited, so that the reads overlap.
    let services = services_of(planner, pod);
    let workloads = pod.workload().map(|(kind, name)| {
        let query = Query::new(Kind::Workload(kind), namespace, Filter::Named(name.to_owned()));
        planner.look::<Workload>(query, &format!("{kind:?} {name}")).listed()
    });
    let shared_claims = pod.claims.iter().filter(|claim| claim.shared && evacuation::is_of_deployment(pod));
    let claims: Vec<_> = shared_claims.map(|shared| claim(planner, namespace, &shared.name)).collect();
    let services = services?;
    let bindings = match services.is_empty() {
        true => Vec::new(),
        false => planner
            .look::<Binding>(Query::new(Kind::Binding, namespace, Filter::All), "TargetGroupBindings")
            .listed()?,
    };
    let bindings =
        bindings.into_iter().filter(|binding| services.iter().any(|service| service.name == binding.service));
    let mut groups: Vec<&TargetGroup> = bindings.filter_map(|binding| binding.group.as_ref()).collect();
    groups.sort();
    groups.dedup();

    let workload = workloads.transpose()?.into_iter().flatten().find(|workload| workload.selector.matches(&pod.labels));
    let claims = claims.into_iter().collect::<Result<Vec<_>, _>>()?;
    let exclusive = pod.has_inline_disk || claims.iter().flatten().any(|claim| claim.exclusive);
    let obstacle = evacuation::obstacle(pod, workload, &services, exclusive, order, drain);
    Ok(Context { workload, services, groups, obstacle })
}

/// `None` for a claim that does not exist.
pub fn claim<'a>(planner: &mut Planner<'a>, namespace: &str, name: &str) -> Result<Option<&'a Claim>, Wait> {
    let action = Action::ReadClaim { namespace: namespace.to_owned(), name: name.to_owned() };
    let answer = planner.read(action, Time::default(), &format!("the volume claim {name}"))?;
    Ok(if let Outcome::Claim(claim) = &answer.outcome { Some(claim) } else { None })
}

impl PodForecast {
    pub(super) fn new(pod: &Pod, method: Method, why: impl Into<String>) -> Self {
        Self {
            pod: pod.id.clone(),
            method,
            why: why.into(),
            expected: Some(Duration::ZERO),
            held_for_traffic: false,
            grace: pod.grace,
            last_moment: None,
            has_budget: false,
            races_proxies: false,
        }
    }
}
