//! A model of Kubernetes: controllers, scheduler, kubelets, budgets and volumes.

use std::collections::BTreeMap;
use std::sync::Arc;

use lastcall::model::names;
use lastcall::model::time::{Time, millis, seconds};
use lastcall::model::{
    Amount, Binding, Budget, Endpoints, Filter, Kind, Labels, Node, NodeChange, Object, Outcome, Owner, Pod, PodChange,
    PodId, Query, Selector, Service, VolumeClaim, Workload, WorkloadKind,
};

use super::routes::group_of;
use super::scenario::{AppKind, AppSpec, Exposure, Scenario};

/// How long the scheduler may go on binding pods to a cordoned node.
const SCHEDULER_LAG: u64 = 800;
const DETACH: u64 = 6000;

pub fn time(now: u64) -> Time {
    Time::default() + seconds(1_900_000_000) + millis(now)
}

pub struct Running {
    pub facts: Arc<Pod>,
    pub app: usize,
    pub node: Option<usize>,
    ready_at: Option<u64>,
    gone_at: Option<u64>,
}

pub struct Machine {
    pub facts: Node,
    pub alive: bool,
    pub cordoned_at: Option<u64>,
    /// When each volume whose pod has gone will have detached.
    detaching: BTreeMap<String, u64>,
}

pub struct Cluster {
    pub apps: Vec<AppSpec>,
    pub pods: Vec<Running>,
    lookalikes: Vec<Arc<Pod>>,
    /// The last is the spare.
    pub machines: Vec<Machine>,
    pub version: u64,
    /// Each app's budget: the disruptions that it allows, and its version.
    budgets: Vec<(u32, u64)>,
    room: Option<u64>,
    random: fastrand::Rng,
}

fn selector(app: usize) -> Selector {
    Selector::equal([("app".to_owned(), app.to_string())])
}

fn labels(app: usize, role: &str) -> Arc<Labels> {
    let pairs = [("app", &*app.to_string()), ("role", role), (names::HASH_LABEL, "hash")];
    Arc::new(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into())
}

fn lookalike(app: usize) -> Arc<Pod> {
    let name = format!("{app}-worker");
    Arc::new(Pod {
        labels: labels(app, "worker"),
        controller: Some(Owner { kind: "ReplicaSet".into(), name: format!("{name}-hash") }),
        node: Some("elsewhere".into()),
        ready_since: Some(time(0)),
        id: PodId { namespace: "apps".into(), uid: name.clone(), name },
        ..Pod::default()
    })
}

impl Cluster {
    pub fn new(scenario: &Scenario) -> Self {
        let machine = |index: usize| Machine {
            facts: Node {
                name: index.to_string(),
                instance: Some(format!("i-{index}")),
                version: 1,
                ..Node::default()
            },
            alive: true,
            cordoned_at: None,
            detaching: BTreeMap::new(),
        };
        let mut cluster = Self {
            apps: scenario.apps.clone(),
            pods: Vec::new(),
            lookalikes: (0..scenario.apps.len()).filter(|app| scenario.apps[*app].lookalike).map(lookalike).collect(),
            machines: (0..=scenario.nodes).map(machine).collect(),
            version: 1,
            budgets: vec![(0, 0); scenario.apps.len()],
            room: scenario.room,
            random: fastrand::Rng::with_seed(scenario.seed),
        };
        for (app, spec) in scenario.apps.iter().enumerate() {
            for _ in 0..spec.replicas {
                let (index, node) = (cluster.create(app, 0), cluster.random.usize(0..scenario.nodes));
                cluster.bind(index, node, 0);
                cluster.edit(index).created = time(0) - millis(spec.start);
            }
        }
        if let Some(node) = scenario.cordoned {
            (cluster.machines[node].facts.cordoned, cluster.machines[node].cordoned_at) = (true, Some(0));
        }
        cluster
    }

    fn edit(&mut self, index: usize) -> &mut Pod {
        self.version += 1;
        let pod = Arc::make_mut(&mut self.pods[index].facts);
        pod.version = self.version;
        pod
    }

    pub fn edit_node(&mut self, node: usize) -> &mut Node {
        self.version += 1;
        self.machines[node].facts.version = self.version;
        &mut self.machines[node].facts
    }

    fn controller(&self, app: usize) -> Option<Owner> {
        match self.apps[app].kind {
            AppKind::Deployment { .. } => Some(Owner { kind: "ReplicaSet".into(), name: format!("{app}-hash") }),
            AppKind::StatefulSet => Some(Owner { kind: "StatefulSet".into(), name: app.to_string() }),
            AppKind::BarePod => None,
        }
    }

    fn create(&mut self, app: usize, now: u64) -> usize {
        self.version += 1;
        let (spec, name) = (&self.apps[app], format!("{app}-{}", self.version));
        let facts = Pod {
            version: self.version,
            labels: labels(app, "server"),
            controller: self.controller(app),
            created: time(now),
            pending: true,
            addresses: vec![name.clone()],
            grace: millis(spec.grace),
            host_ports: if spec.exposure == Exposure::HostPort { vec![80] } else { Vec::new() },
            claims: Vec::from_iter(spec.volume.then(|| VolumeClaim { name: name.clone(), shared: true })),
            id: PodId { namespace: "apps".into(), uid: name.clone(), name },
            ..Pod::default()
        };
        self.pods.push(Running { facts: Arc::new(facts), app, node: None, ready_at: None, gone_at: None });
        self.pods.len() - 1
    }

    fn bind(&mut self, index: usize, node: usize, ready_at: u64) {
        (self.pods[index].node, self.pods[index].ready_at) = (Some(node), Some(ready_at));
        self.edit(index).node = Some(node.to_string());
        if let Some(claim) = self.pods[index].facts.claims.first().cloned() {
            self.edit_node(node).volumes.insert(claim.name);
        }
    }

    fn stop(&mut self, index: usize, now: u64) {
        let spec = &self.apps[self.pods[index].app];
        let (grace, stop) = (spec.grace, if self.pods[index].node.is_some() { spec.stop.min(spec.grace) } else { 0 });
        self.pods[index].gone_at.get_or_insert(now + stop);
        self.edit(index).terminating.get_or_insert(time(now + grace));
    }

    fn serving(&self, app: usize) -> impl Iterator<Item = &Pod> {
        let of_app = self.pods.iter().filter(move |pod| pod.app == app).map(|pod| &*pod.facts);
        of_app.filter(|pod| pod.is_running() && pod.ready_since.is_some())
    }

    pub fn ready(&self, app: usize) -> u32 {
        self.serving(app).count() as u32
    }

    pub fn on(&self, node: usize) -> impl Iterator<Item = &Running> {
        self.pods.iter().filter(move |pod| pod.node == Some(node))
    }

    /// Lets everything that is due happen, and returns when something next will.
    pub fn advance(&mut self, now: u64) -> Option<u64> {
        let is_gone = |pod: &mut Running| {
            pod.gone_at.is_some_and(|at| at <= now) || pod.node.is_some_and(|node| !self.machines[node].alive)
        };
        for pod in self.pods.extract_if(.., is_gone).collect::<Vec<_>>() {
            self.version += 1;
            if let (Some(node), Some(claim)) = (pod.node, pod.facts.claims.first()) {
                self.machines[node].detaching.insert(claim.name.clone(), now + DETACH);
            }
        }
        for node in 0..self.machines.len() {
            for (volume, _) in self.machines[node].detaching.extract_if(.., |_, at| *at <= now).collect::<Vec<_>>() {
                self.edit_node(node).volumes.remove(&volume);
            }
        }
        (0..self.apps.len()).for_each(|app| self.reconcile(app, now));
        for index in 0..self.pods.len() {
            if self.pods[index].node.is_none() && self.pods[index].facts.is_running() {
                self.schedule(index, now);
            }
            if self.pods[index].facts.is_running() && self.pods[index].ready_at.take_if(|at| *at <= now).is_some() {
                let pod = self.edit(index);
                (pod.ready_since, pod.pending) = (Some(time(now)), false);
            }
        }
        for app in 0..self.apps.len() {
            let allowed = self.allowed(app);
            if self.budgets[app].0 != allowed {
                self.version += 1;
                self.budgets[app] = (allowed, self.version);
            }
        }
        let of_pods = self.pods.iter().flat_map(|pod| [pod.ready_at, pod.gone_at]).flatten();
        let of_volumes = self.machines.iter().flat_map(|machine| machine.detaching.values().copied());
        of_pods.chain(of_volumes).chain(self.room).filter(|at| *at > now).min()
    }

    /// A budget that matches only detached pods allows nothing.
    fn allowed(&self, app: usize) -> u32 {
        let spec = &self.apps[app];
        let is_owned = spec.kind == AppKind::BarePod
            || self.pods.iter().any(|pod| pod.app == app && pod.facts.controller.is_some());
        if is_owned {
            self.ready(app).saturating_sub(spec.replicas.saturating_sub(spec.max_unavailable.unwrap_or(0)))
        } else {
            0
        }
    }

    fn reconcile(&mut self, app: usize, now: u64) {
        let spec = self.apps[app].clone();
        // A StatefulSet replaces a pod only once it has gone.
        let counts = |pod: &Running| {
            pod.app == app && !pod.facts.detached && (pod.facts.is_running() || spec.kind == AppKind::StatefulSet)
        };
        let mut owned: Vec<usize> = (0..self.pods.len()).filter(|index| counts(&self.pods[*index])).collect();
        owned.sort_by_key(|index| (self.pods[*index].facts.ready_since.is_none(), self.pods[*index].facts.ready_since));
        for index in owned.iter().skip(spec.replicas as usize) {
            self.stop(*index, now);
        }
        for _ in (owned.len() as u32..spec.replicas).filter(|_| spec.kind != AppKind::BarePod) {
            self.create(app, now);
        }
    }

    fn schedule(&mut self, index: usize, now: u64) {
        let spare = self.machines.len() - 1;
        let is_open = |node: &usize| match &self.machines[*node] {
            _ if *node == spare => self.room.is_some_and(|at| at <= now),
            machine => {
                machine.alive
                    && machine
                        .cordoned_at
                        .is_none_or(|at| at > 0 && now < at + SCHEDULER_LAG && self.version.is_multiple_of(4))
            }
        };
        let open: Vec<usize> = (0..=spare).filter(is_open).collect();
        if let Some(node) = self.random.choice(open) {
            self.bind(index, node, now + self.apps[self.pods[index].app].start);
        }
    }

    pub fn change_pod(&mut self, index: usize, change: &PodChange, now: u64) -> Outcome {
        let (app, before) = (self.pods[index].app, self.pods[index].facts.clone());
        let controller = self.controller(app);
        match change {
            PodChange::Evict { .. }
                if before.is_running()
                    && !before.pending
                    && self.apps[app].max_unavailable.is_some()
                    && self.allowed(app) == 0 =>
            {
                return Outcome::Refused;
            }
            PodChange::Evict { .. } | PodChange::Delete { .. } => {
                self.stop(index, now);
                self.edit(index).evicted = matches!(change, PodChange::Evict { .. }).then(|| time(now));
                return Outcome::Done;
            }
            _ => {}
        }
        let pod = self.edit(index);
        pod.mark = if let PodChange::Mark(expiry) = change { Some(*expiry) } else { None };
        match change {
            PodChange::Detach(detachment) => {
                (pod.detachment, pod.detached, pod.controller) = (Some(detachment.clone()), true, None)
            }
            PodChange::Reattach(_) => (pod.detached, pod.controller) = (false, controller),
            PodChange::ClearDetachment(_) => pod.detachment = None,
            _ => {}
        }
        Outcome::Written(self.version)
    }

    pub fn change_node(&mut self, index: usize, change: &NodeChange, now: u64) -> Outcome {
        if change.version != self.machines[index].facts.version {
            return Outcome::Conflict;
        }
        if let Some(cordon) = change.cordon {
            self.machines[index].cordoned_at = cordon.then_some(now);
        }
        let node = self.edit_node(index);
        node.cordoned = change.cordon.unwrap_or(node.cordoned);
        node.excluded = change.labels.get(names::EXCLUSION_LABEL).map_or(node.excluded, Option::is_some);
        node.agent = change.labels.get(names::INSTANCE_LABEL).unwrap_or(&node.agent).clone();
        if let Some(text) = change.annotations.get(names::SAVED_STATE) {
            node.saved = text.as_ref().map(|text| serde_json::from_str(text).unwrap());
        }
        Outcome::Written(self.version)
    }

    pub fn answer(&self, query: &Query) -> BTreeMap<String, Object> {
        let pods = |keep: &dyn Fn(&Pod) -> bool| {
            self.pods
                .iter()
                .filter(|pod| keep(&pod.facts))
                .map(|pod| (pod.facts.id.uid.clone(), Object::Pod(pod.facts.clone())))
                .collect()
        };
        let one = |object: Object| BTreeMap::from([(String::new(), object)]);
        match (query.kind, &query.filter) {
            (Kind::Node, Filter::Named(name)) => {
                one(self.machines[name.parse::<usize>().unwrap()].facts.clone().into())
            }
            (Kind::Pod, Filter::OnNode(node)) => pods(&|pod| pod.node.as_ref() == Some(node)),
            (Kind::Pod, Filter::Labelled(selector)) => {
                let mut all: BTreeMap<_, _> = pods(&|pod| selector.matches(&pod.labels));
                let lookalikes = self.lookalikes.iter().filter(|pod| selector.matches(&pod.labels));
                all.extend(lookalikes.map(|pod| (pod.id.uid.clone(), Object::Pod(pod.clone()))));
                all
            }
            (Kind::Service, Filter::Selecting(labels)) => {
                let app: usize = labels["app"].parse().unwrap();
                let local_ports = match self.apps[app].exposure {
                    Exposure::Service | Exposure::Target { .. } | Exposure::Consul { .. } => Vec::new(),
                    Exposure::LocalService => vec![80],
                    Exposure::None | Exposure::HostPort => return BTreeMap::new(),
                };
                let mut selector = selector(app);
                selector.0.extend(Selector::equal([("role".to_owned(), "server".to_owned())]).0);
                one(Service { name: app.to_string(), selector: Some(selector), local_ports }.into())
            }
            (Kind::Endpoints, Filter::Labelled(service)) => {
                let app = service.0[0].values.first().unwrap().parse().unwrap();
                let ready = self.serving(app).map(|pod| (pod.id.uid.clone(), pod.node.clone().unwrap()));
                one(Endpoints { ready: ready.collect() }.into())
            }
            (Kind::Binding, _) => {
                let bound =
                    (0..self.apps.len()).filter(|app| matches!(self.apps[*app].exposure, Exposure::Target { .. }));
                let binding = |app: usize| Binding { service: app.to_string(), group: Some(group_of(app)) };
                bound.map(|app| (app.to_string(), binding(app).into())).collect()
            }
            (Kind::Workload(kind), Filter::Named(name)) => one(self.workload(kind, name.parse().unwrap()).into()),
            (Kind::Budget, Filter::Selecting(labels)) => {
                let app: usize = labels["app"].parse().unwrap();
                let ((allowed, version), name) = (self.budgets[app], app.to_string());
                let budget = Budget { uid: name.clone(), name, version, selector: Some(selector(app)), allowed };
                self.apps[app].max_unavailable.map(|_| one(budget.into())).unwrap_or_default()
            }
            _ => BTreeMap::new(),
        }
    }

    fn workload(&self, kind: WorkloadKind, app: usize) -> Workload {
        let max_surge = if let AppKind::Deployment { max_surge } = self.apps[app].kind {
            Some(Amount::Count(max_surge))
        } else {
            None
        };
        let (name, replicas) = (app.to_string(), self.apps[app].replicas);
        Workload {
            kind,
            uid: name.clone(),
            name,
            replicas,
            selector: selector(app),
            max_surge,
            min_ready: seconds(0),
            deleting: false,
            failure: None,
        }
    }
}
