//! Builds the facts of one node, and plans from them. Reads are answered at once, and writes are not carried out.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use lastcall::agent::bookkeeping::Bookkeeping;
use lastcall::config::Config;
use lastcall::config::cli::{AgentSettings, Settings};
use lastcall::fleet::load_balancers::Order;
pub use lastcall::model::notice::{Cause, HookName, Notice, Source};
pub use lastcall::model::time::{Time, seconds};
pub use lastcall::model::*;
pub use lastcall::plan::Plan;

pub const NODE: &str = "here";
pub const INSTANCE: &str = "i-0";
/// The pod that most cases are about.
pub const POD: &str = "web-0";

/// That many seconds after the drain begins.
pub fn at(second: i64) -> Time {
    Time::default() + seconds(1_900_000_000_u64.strict_add_signed(second))
}

/// A case's name, what it changes in the table's facts, and what it expects.
pub type Case<T> = (&'static str, fn(&mut Facts), T);

/// Runs every case, and names all that fail.
pub fn check<T: Debug, R: Debug + PartialEq<T>>(base: fn() -> Facts, outcome: fn(&Plan) -> R, cases: &[Case<T>]) {
    check_facts(base, |facts| outcome(&facts.plan()), cases);
}

pub fn check_facts<T: Debug, R: Debug + PartialEq<T>>(
    base: fn() -> Facts,
    outcome: impl Fn(&Facts) -> R,
    cases: &[Case<T>],
) {
    let run = |(name, change, expected): &Case<T>| {
        let mut facts = base();
        change(&mut facts);
        let got = outcome(&facts);
        (got != *expected).then(|| format!("{name}: expected {expected:?}, got {got:?}"))
    };
    let failures: Vec<String> = cases.iter().filter_map(run).collect();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

pub struct Facts {
    pub policy: Policy,
    pub node: Node,
    pub other_nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub node_groups: Vec<NodeGroup>,
    pub quotas: Vec<Quota>,
    pub advice_places: AdvicePlaces,
    pub workloads: Vec<Workload>,
    pub budgets: Vec<Budget>,
    pub services: Vec<Service>,
    pub bindings: Vec<Binding>,
    /// The names of ready pods that no EndpointSlice shows as ready.
    pub not_in_endpoints: Vec<&'static str>,
    /// The EndpointSlices do not show yet that lastcall has set pods not ready.
    pub stale_endpoints: bool,
    pub targets: BTreeMap<TargetGroup, Vec<TargetHealth>>,
    pub has_gate: bool,
    pub lifecycle_state: &'static str,
    pub hooks: Vec<Hook>,
    pub retains: bool,
    /// The instance's latest start, which only IMDS tells.
    pub started: Option<Time>,
    /// What IMDS shows when it is asked about a relayed notice.
    pub in_imds: Vec<Notice>,
    pub consul: ConsulListing,
    pub passing: Vec<&'static str>,
    /// Observed before the first plan.
    pub observed: Vec<Observation>,
    /// Calls that are made and answered after the first plan.
    pub answered: Vec<(Action, Result<Outcome, String>)>,
    /// The kinds whose watches fail, and those whose watches never answer.
    pub denied: Vec<Kind>,
    pub silent: Vec<Kind>,
    /// The operations that fail.
    pub failing: Vec<&'static str>,
    /// The second of the plan that is judged. Another is made at second 0.
    pub elapsed: i64,
}

impl Facts {
    /// An empty node in service.
    pub fn idle() -> Self {
        Self {
            policy: Config::read(&Settings::default(), &AgentSettings::default(), |_| None).ok().unwrap().policy,
            node: Node {
                name: NODE.into(),
                instance: Some(INSTANCE.into()),
                agent: Some(INSTANCE.into()),
                ..Node::default()
            },
            other_nodes: Vec::new(),
            pods: Vec::new(),
            node_groups: Vec::new(),
            quotas: Vec::new(),
            advice_places: AdvicePlaces::default(),
            workloads: Vec::new(),
            budgets: Vec::new(),
            services: Vec::new(),
            bindings: Vec::new(),
            not_in_endpoints: Vec::new(),
            stale_endpoints: false,
            targets: BTreeMap::new(),
            has_gate: false,
            lifecycle_state: "InService",
            retains: false,
            started: Some(at(-5000)),
            in_imds: Vec::new(),
            hooks: Vec::new(),
            consul: ConsulListing { critical: Some([].into()), ..ConsulListing::default() },
            passing: Vec::new(),
            observed: Vec::new(),
            answered: Vec::new(),
            denied: Vec::new(),
            silent: Vec::new(),
            failing: Vec::new(),
            elapsed: 0,
        }
    }

    /// An empty node that is cordoned, under a drain with no deadline.
    pub fn draining() -> Self {
        let mut facts = Self::idle();
        (facts.node.drain_requested, facts.node.cordoned) = (true, true);
        facts
    }

    /// The same, with [`POD`] on it as the one replica of the Deployment `web`.
    pub fn deployment() -> Self {
        let mut facts = Self::draining();
        facts.workload(WorkloadKind::Deployment, &[NODE]);
        facts
    }

    /// With [`POD`] on it as one of the two replicas of the StatefulSet `web`.
    pub fn stateful_set() -> Self {
        let mut facts = Self::draining();
        facts.workload(WorkloadKind::StatefulSet, &[NODE, "other"]);
        facts
    }

    /// With [`POD`] on it, which has no controller.
    pub fn bare_pod() -> Self {
        let mut facts = Self::draining();
        facts.add_pod(NODE);
        facts
    }

    /// Makes `web` a workload with one ready pod on each of `nodes`.
    pub fn workload(&mut self, kind: WorkloadKind, nodes: &[&str]) {
        self.pods.clear();
        self.workloads = vec![Workload {
            kind,
            name: "web".into(),
            uid: "web".into(),
            replicas: nodes.len() as u32,
            selector: selector(),
            max_surge: (kind == WorkloadKind::Deployment).then_some(Amount::Count(1)),
            ..Workload::default()
        }];
        nodes.iter().for_each(|node| _ = self.add_pod(node));
    }

    /// A ready pod of `web`, named after its place in the list.
    pub fn add_pod(&mut self, node: &str) -> &mut Pod {
        let name = format!("web-{}", self.pods.len());
        let controller = self.workloads.first().map(|workload| match workload.kind {
            WorkloadKind::Deployment => {
                Owner { kind: "ReplicaSet".into(), name: "web-hash".into(), uid: "web-hash".into() }
            }
            kind => Owner { kind: format!("{kind:?}"), name: "web".into(), uid: "web".into() },
        });
        let labels = [("app", "web"), (names::HASH_LABEL, "hash")].map(|(key, value)| (key.into(), value.into()));
        self.pods.push(Pod {
            id: PodId { namespace: "apps".into(), uid: name.clone(), name: name.clone() },
            node: Some(node.into()),
            labels: Arc::new(labels.into()),
            controller,
            created: at(-1000),
            ready_since: Some(at(-997)),
            grace: seconds(30),
            addresses: vec![name],
            ..Pod::default()
        });
        self.pods.last_mut().unwrap()
    }

    pub fn pod(&mut self) -> &mut Pod {
        &mut self.pods[0]
    }

    /// [`POD`] was detached as the drain began.
    pub fn detach(&mut self) {
        self.detach_pod(0);
    }

    pub fn detach_pod(&mut self, index: usize) {
        let (available_before, pod) = (self.workloads[0].replicas, &mut self.pods[index]);
        let (hash, deployment, deployment_uid) = ("hash".into(), "web".into(), "web".into());
        pod.detachment = Some(Box::new(Detachment {
            hash,
            deployment,
            deployment_uid,
            at: at(0),
            available_before,
            ..Detachment::default()
        }));
        (pod.detached, pod.controller) = (true, None);
    }

    /// [`POD`] has a mark as leaving, made at the second that is judged.
    pub fn mark(&mut self) {
        self.pods[0].mark = Some(at(self.elapsed + 45));
    }

    pub fn budget(&mut self, allowed: u32) {
        let name = format!("budget-{}", self.budgets.len());
        self.budgets.push(Budget {
            uid: name.clone(),
            name,
            version: 1,
            selector: Some(selector()),
            allowed,
            desired_healthy: 0,
            is_pinned: false,
        });
    }

    pub fn service(&mut self) -> &mut Service {
        self.services = vec![Service {
            name: "web".into(),
            selector: Some(selector()),
            local_ports: Vec::new(),
            publishes_not_ready: false,
        }];
        &mut self.services[0]
    }

    pub fn hear(&mut self, notice: Notice) {
        self.observed.push(Observation::Heard(notice));
    }

    /// A deadline at that second, which does not lift `maxSurge` as a spot notice does.
    pub fn deadline(&mut self, second: i64) {
        self.hear(Notice::new(Cause::Stopping, Source::Host, at(0)).due(at(second)));
    }

    pub fn spot(&mut self) {
        self.hear(Notice::new(Cause::Spot, Source::Imds, at(0)).due(at(120)));
    }

    /// Only an autoscaler's taint asks for the drain.
    pub fn assist(&mut self) {
        (self.node.drain_requested, self.node.autoscaler_taint) = (false, Some(names::KARPENTER_TAINT));
    }

    /// What an earlier run has stored on the Node.
    pub fn stored(&mut self) -> &mut Saved {
        self.node.saved.get_or_insert_with(|| Saved::new(INSTANCE))
    }

    /// Adds a target to the target group `name`.
    pub fn target(&mut self, name: &str, id: &str, health: Health) {
        self.targets.entry(group(name)).or_default().push(TargetHealth { target: target(id), health });
    }

    pub fn answer_for_pod(&mut self, change: PodChange, result: Result<Outcome, String>) {
        self.answered.push((Action::ChangePod(self.pods[0].id.clone(), change), result));
    }

    pub fn plan(&self) -> Plan {
        self.run().0
    }

    /// The reasons of the Events that the plans have reported.
    pub fn reported(&self) -> Vec<Reason> {
        self.events().iter().map(|event| event.reason).collect()
    }

    pub fn events(&self) -> Vec<Event> {
        self.run().1
    }

    fn run(&self) -> (Plan, Vec<Event>) {
        let mut reported = Vec::new();
        let instance = Instance { id: INSTANCE.into(), started: self.started, ..Instance::default() };
        let mut books = Bookkeeping::new(instance, NodeIdentity::Named(NODE.into()), true, at(0), 0.0);
        self.observed.iter().for_each(|observation| books.observe(observation.clone(), at(0), 0.0));
        self.settle(&mut books, at(0), &mut reported);
        for (action, result) in &self.answered {
            books.picture.begin(action, at(0));
            books.observe(Observation::Answered(Box::new(action.clone()), result.clone()), at(0), 0.0);
        }
        self.settle(&mut books, at(0), &mut reported);
        (self.settle(&mut books, at(self.elapsed), &mut reported), reported)
    }

    /// Plans until the planner has no more questions.
    fn settle(&self, books: &mut Bookkeeping, now: Time, reported: &mut Vec<Event>) -> Plan {
        for _ in 0..50 {
            let plan = lastcall::plan::plan(&self.policy, &books.picture, &books.plan.saved, now);
            let (is_unchanged, work) = (plan.saved == books.plan.saved, books.adopt(plan.clone(), now));
            let reports: Vec<Action> = plan.actions.iter().filter(|action| is_answered(action)).cloned().collect();
            reported.extend(
                reports
                    .iter()
                    .filter_map(|action| if let Action::Report(event) = action { Some(event.clone()) } else { None }),
            );
            reports.iter().for_each(|action| books.picture.begin(action, now));
            let watched = work.watches_to_start.into_iter().flatten().filter_map(|query| self.watch(query));
            let ordered = work
                .orders
                .into_iter()
                .filter_map(|order| if let Order::Call(call, _) = order { Some(*call) } else { None });
            let read = work
                .calls
                .into_iter()
                .chain(ordered)
                .chain(reports)
                .map(|read| Observation::Answered(Box::new(read.clone()), self.read(&read)));
            let discovered =
                plan.discovery.iter().map(|request| Observation::Discovered(request.asked, self.discover()));
            let news: Vec<Observation> = watched.chain(read).chain(discovered).collect();
            if news.is_empty() && is_unchanged {
                return plan;
            }
            news.into_iter().for_each(|observation| books.observe(observation, now, 0.0));
        }
        panic!("the planner never ran out of questions")
    }

    fn watch(&self, query: Query) -> Option<Observation> {
        fn all<T: Clone + Into<Object>>(objects: &[T]) -> Vec<Object> {
            objects.iter().cloned().map(Into::into).collect()
        }
        let objects = match query.kind {
            kind if self.silent.contains(&kind) => return None,
            kind if self.denied.contains(&kind) => return Some(Observation::WatchFailed(query, "denied".into())),
            Kind::Node => all(std::slice::from_ref(&self.node)),
            Kind::Pod if query == Query::pods_on(NODE) => all(&self.pods_here()),
            Kind::Pod => all(&self.pods),
            Kind::Workload(kind) => all(&Vec::from_iter(self.workloads.iter().filter(|it| it.kind == kind).cloned())),
            Kind::Budget => all(&self.budgets),
            Kind::Service => all(&self.services),
            Kind::Binding(BindingApi::Controller) => all(&self.bindings),
            Kind::Attachment | Kind::Pause | Kind::Binding(BindingApi::AutoMode) => Vec::new(),
            Kind::Endpoints => {
                let is_ready = |pod: &&Pod| {
                    (pod.shows_ready() || pod.is_set_not_ready && self.stale_endpoints)
                        && !self.not_in_endpoints.contains(&&*pod.id.name)
                };
                let ready =
                    self.pods.iter().filter(is_ready).map(|pod| (pod.id.uid.clone(), pod.node.clone().unwrap()));
                vec![Endpoints { ready: ready.collect(), not_ready: [].into() }.into()]
            }
        };
        let keyed = objects.into_iter().enumerate().map(|(index, object)| match &object {
            Object::Pod(pod) => (pod.id.uid.clone(), object),
            _ => (index.to_string(), object),
        });
        Some(Observation::Listed(query, keyed.collect()))
    }

    fn pods_here(&self) -> Vec<Pod> {
        self.pods.iter().filter(|pod| pod.node.as_deref() == Some(NODE)).cloned().collect()
    }

    fn read(&self, read: &Action) -> Result<Outcome, String> {
        Ok(match read {
            _ if self.failing.contains(&read.key().operation) => return Err("denied".into()),
            Action::Report(_) | Action::RecordHistory(_) | Action::ClaimAdvicePlace(_) | Action::ChangePod(..) => {
                Outcome::Done
            }
            Action::ListNodes(keys) => Outcome::NodeGroups(keys.clone(), self.node_groups.clone()),
            Action::ProbeGate if self.has_gate => Outcome::Done,
            Action::ProbeGate => Outcome::Gone,
            Action::ListQuotas(_) => Outcome::Quotas(self.quotas.clone()),
            Action::ReadAdvicePlaces => Outcome::AdvicePlaces(self.advice_places.clone()),
            Action::CountPods(_) => Outcome::Pods(self.pods_here()),
            Action::ReadNode(name) => {
                Outcome::Node(self.other_nodes.iter().find(|node| node.name == *name).cloned().map(Box::new))
            }
            Action::ReadClaim { name, .. } => {
                Outcome::Claim(Claim { exclusive: name == "exclusive", handle: Some(name.clone()) })
            }
            Action::ReadMembership => {
                Outcome::Membership(Some(Membership { group: "workers".into(), state: self.lifecycle_state.into() }))
            }
            Action::ReadRetention(_) => Outcome::Retains(self.retains),
            Action::ReadMetadata(_) => Outcome::Notices(self.in_imds.clone()),
            Action::ReadInstanceState => Outcome::InstanceState("running".into()),
            Action::ReadHooks(_) => Outcome::Hooks(self.hooks.clone()),
            Action::ReadAttached(_) => Outcome::Attached(self.targets.keys().cloned().collect()),
            Action::ReadDelay(_) => Outcome::Delay(seconds(20)),
            Action::ReadGroup(_) => Outcome::GroupSummary(None),
            Action::ReadTargets(group) => Outcome::Targets(self.targets[group].clone()),
            Action::Consul(_) => Outcome::Consul(self.consul.clone()),
            Action::ReadPassing(_) => Outcome::Passing(self.passing.iter().map(|id| id.to_string()).collect()),
            other => panic!("{other:?} has no answer"),
        })
    }

    fn discover(&self) -> Discovered {
        let listed = self.targets.iter().flat_map(|(group, targets)| targets.iter().map(move |listed| (group, listed)));
        let found = listed.filter(|(_, listed)| listed.target.id == INSTANCE).map(|(group, listed)| DiscoveredTarget {
            group: group.clone(),
            target: listed.target.clone(),
            is_draining: listed.health == Health::Draining,
            delay: Some(seconds(20)),
            network: group.name() == "network",
        });
        Discovered { targets: found.collect(), unread: Some(0), ..Discovered::default() }
    }
}

/// The writes that only come before the one that a case is about.
fn is_answered(write: &Action) -> bool {
    matches!(
        write,
        Action::Report(_)
            | Action::RecordHistory(_)
            | Action::ClaimAdvicePlace(_)
            | Action::ChangePod(_, PodChange::SetDisruptionTarget)
    )
}

pub fn selector() -> Selector {
    Selector::equal([("app".to_owned(), "web".to_owned())])
}

pub fn group(name: &str) -> TargetGroup {
    TargetGroup(format!("arn:/{name}"))
}

pub fn target(id: &str) -> Target {
    Target { id: id.into(), port: Some(80), ..Target::default() }
}

/// The name of an enum's variant.
pub fn variant(value: &impl Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

/// The write that the plan makes to a pod, or else the kind of its wait.
pub fn next_for(plan: &Plan, name: &str) -> String {
    let change = plan.actions.iter().find_map(|action| match action {
        Action::ChangePod(pod, change) if pod.name == name => Some(variant(change)),
        _ => None,
    });
    let wait = plan.waits.iter().find(|wait| wait.pod.as_ref().is_some_and(|pod| pod.name == name));
    change.or(wait.map(|wait| format!("wait: {:?}", wait.kind))).unwrap_or("nothing".into())
}

pub fn next(plan: &Plan) -> String {
    next_for(plan, POD)
}

/// The plan's writes to AWS and Consul.
pub fn calls(plan: &Plan) -> String {
    let calls = plan.actions.iter().flat_map(|action| match action {
        Action::Deregister(_, targets) | Action::Register(_, targets) => {
            targets.iter().map(|target| format!("{} {}", variant(action), target.id)).collect()
        }
        Action::Consul(ConsulCall::Write(changes)) => changes.iter().map(variant).collect(),
        Action::Heartbeat(hook) | Action::Complete(hook) | Action::Abandon(hook) => {
            vec![format!("{} {}", variant(action), hook.name)]
        }
        _ => Vec::new(),
    });
    calls.collect::<Vec<_>>().join(", ")
}
