//! A model of Kubernetes: controllers, scheduler, kubelets, budgets and volumes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use lastcall::model::names;
use lastcall::model::time::{Time, millis, seconds};
use lastcall::model::{Labels, Node, Owner, Pod, PodId, Quota, Selector, Usage, VolumeClaim};

use super::scenario::{AppKind, AppSpec, Exposure, Readiness, Rule, Scenario};
use super::scheduler;

/// How long the scheduler may go on binding pods to a cordoned node.
const SCHEDULER_LAG: u64 = 800;
const KUBELET_TICK: u64 = 10_000;
const DETACH: u64 = 6000;

pub fn time(now: u64) -> Time {
    Time::default() + seconds(1_900_000_000) + millis(now)
}

pub struct Running {
    pub facts: Arc<Pod>,
    pub app: usize,
    pub node: Option<usize>,
    ready_at: Option<u64>,
    pub gone_at: Option<u64>,
    /// When an agent set it not ready, unless that has been undone.
    pub set_not_ready_at: Option<u64>,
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
    pub lookalikes: Vec<Arc<Pod>>,
    pub zones: usize,
    /// The last are the spares, one for each zone.
    pub machines: Vec<Machine>,
    pub version: u64,
    /// Each app's budget: the disruptions that it allows, and its version.
    pub budgets: Vec<(u32, u64)>,
    /// Since each app was first whole.
    pub fewest_ready: Vec<u32>,
    /// For each app whose last create was refused: when its controller tries again, and after what pause.
    pub backoff: BTreeMap<usize, (u64, u64)>,
    room: Option<u64>,
    random: fastrand::Rng,
}

pub fn selector(app: usize) -> Selector {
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
        controller: Some(Owner { kind: "ReplicaSet".into(), name: format!("{name}-hash"), ..Owner::default() }),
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
            zones: scenario.more_zones + 1,
            fewest_ready: scenario.apps.iter().map(|app| app.replicas).collect(),
            backoff: BTreeMap::new(),
            machines: (0..=scenario.nodes + scenario.more_zones).map(machine).collect(),
            version: 1,
            budgets: vec![(0, 0); scenario.apps.len()],
            room: scenario.room,
            random: fastrand::Rng::with_seed(scenario.seed),
        };
        for (app, spec) in scenario.apps.iter().enumerate() {
            for _ in 0..spec.replicas {
                let index = cluster.create(app, 0);
                let mut nodes = scheduler::allowed(&cluster, app, (0..cluster.machines.len()).collect(), |_| true);
                if nodes[0] < scenario.nodes {
                    nodes.retain(|node| *node < scenario.nodes);
                }
                let node = cluster.random.choice(nodes).unwrap();
                cluster.bind(index, node, 0);
                cluster.edit(index).created = time(0) - millis(spec.start);
            }
        }
        if let Some(node) = scenario.cordoned {
            (cluster.machines[node].facts.cordoned, cluster.machines[node].cordoned_at) = (true, Some(0));
        }
        cluster
    }

    pub fn edit(&mut self, index: usize) -> &mut Pod {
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

    pub fn controller(&self, app: usize) -> Option<Owner> {
        match self.apps[app].kind {
            AppKind::Deployment { .. } => {
                Some(Owner { kind: "ReplicaSet".into(), name: format!("{app}-hash"), ..Owner::default() })
            }
            AppKind::StatefulSet => {
                Some(Owner { kind: "StatefulSet".into(), name: app.to_string(), ..Owner::default() })
            }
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
            placement: scheduler::placement(app, spec.rule),
            usage: Usage { resources: vec![("pods".into(), 1000)], priority_class: app.to_string() },
            addresses: vec![name.clone()],
            grace: millis(spec.grace),
            host_ports: if spec.exposure == Exposure::HostPort { vec![80] } else { Vec::new() },
            claims: Vec::from_iter(spec.volume.then(|| VolumeClaim { name: name.clone(), shared: true })),
            id: PodId { namespace: "apps".into(), uid: name.clone(), name },
            ..Pod::default()
        };
        self.pods.push(Running {
            facts: Arc::new(facts),
            app,
            node: None,
            ready_at: None,
            gone_at: None,
            set_not_ready_at: None,
        });
        self.pods.len() - 1
    }

    fn bind(&mut self, index: usize, node: usize, ready_at: u64) {
        (self.pods[index].node, self.pods[index].ready_at) = (Some(node), Some(ready_at));
        let pod = self.edit(index);
        (pod.node, pod.trouble) = (Some(node.to_string()), None);
        if let Some(claim) = self.pods[index].facts.claims.first().cloned() {
            self.edit_node(node).volumes.insert(claim.name);
        }
    }

    pub fn stop(&mut self, index: usize, grace: Option<Duration>, now: u64) {
        self.wake_controller(self.pods[index].app, self.pods[index].facts.controller.is_some());
        let spec = &self.apps[self.pods[index].app];
        let grace = grace.map_or(spec.grace, |grace| grace.as_millis() as u64);
        let stop = if self.pods[index].node.is_some() { spec.stop.min(grace) } else { 0 };
        self.pods[index].gone_at.get_or_insert(now + stop);
        self.edit(index).terminating.get_or_insert(time(now + grace));
    }

    pub fn serving(&self, app: usize) -> impl Iterator<Item = &Pod> {
        let of_app = self.pods.iter().filter(move |pod| pod.app == app).map(|pod| &*pod.facts);
        of_app.filter(|pod| pod.is_running() && pod.shows_ready())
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
            self.wake_controller(pod.app, pod.facts.controller.is_some());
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
            if self.kubelet_tick(&self.pods[index]).is_some_and(|tick| tick <= now) {
                self.set_ready(index);
            }
            let app = self.pods[index].app;
            let may_be_ready = match self.apps[app].readiness {
                Readiness::Lease if now > 0 => self.ready(app) == 0,
                Readiness::Never => now == 0,
                _ => true,
            };
            if may_be_ready
                && self.pods[index].facts.is_running()
                && self.pods[index].ready_at.take_if(|at| *at <= now).is_some()
            {
                let pod = self.edit(index);
                (pod.ready_since, pod.pending) = (Some(time(now)), false);
            }
        }
        for app in 0..self.apps.len() {
            self.fewest_ready[app] = self.fewest_ready[app].min(self.ready(app));
            let allowed = self.allowed(app);
            if self.budgets[app].0 != allowed {
                self.version += 1;
                self.budgets[app] = (allowed, self.version);
            }
        }
        let of_pods = self.pods.iter().flat_map(|pod| [pod.ready_at, pod.gone_at, self.kubelet_tick(pod)]).flatten();
        let of_volumes = self.machines.iter().flat_map(|machine| machine.detaching.values().copied());
        let of_apps =
            self.apps.iter().filter_map(|app| app.scaling).chain(self.backoff.values().copied().map(|(at, _)| (at, 0)));
        of_pods.chain(of_volumes).chain(of_apps.map(|(at, _)| at)).chain(self.room).filter(|at| *at > now).min()
    }

    /// When its kubelet will undo an agent's write. Each node has its own beat.
    fn kubelet_tick(&self, pod: &Running) -> Option<u64> {
        let beat = pod.node? as u64 * 3700 + self.apps[pod.app].start;
        Some((pod.set_not_ready_at? + beat + 1).next_multiple_of(KUBELET_TICK) - beat)
            .filter(|_| pod.facts.is_running())
    }

    pub fn set_ready(&mut self, index: usize) {
        (self.pods[index].set_not_ready_at, self.edit(index).is_set_not_ready) = (None, false);
    }

    /// How many ready pods the app's budget wants.
    pub fn desired(&self, app: usize) -> u32 {
        self.apps[app].replicas.saturating_sub(self.apps[app].max_unavailable.unwrap_or(0))
    }

    /// Whether the Eviction API lets the pod go.
    pub fn may_evict(&self, pod: &Running) -> bool {
        let (facts, app) = (&pod.facts, pod.app);
        let is_spared = !facts.shows_ready() && (1..=self.ready(app)).contains(&self.desired(app));
        !facts.is_running()
            || facts.pending
            || self.apps[app].max_unavailable.is_none()
            || is_spared
            || self.allowed(app) > 0
    }

    /// A budget that matches only detached pods allows nothing.
    pub fn allowed(&self, app: usize) -> u32 {
        let spec = &self.apps[app];
        let is_owned = spec.kind == AppKind::BarePod
            || self.pods.iter().any(|pod| pod.app == app && pod.facts.controller.is_some());
        if is_owned { self.ready(app).saturating_sub(self.desired(app)) } else { 0 }
    }

    fn reconcile(&mut self, app: usize, now: u64) {
        if let Some((_, replicas)) = self.apps[app].scaling.take_if(|(at, _)| *at <= now) {
            (self.apps[app].replicas, self.version) = (replicas, self.version + 1);
        }
        let spec = self.apps[app].clone();
        // A StatefulSet replaces a pod only once it has gone.
        let counts = |pod: &Running| {
            pod.app == app && !pod.facts.detached && (pod.facts.is_running() || spec.kind == AppKind::StatefulSet)
        };
        let mut owned: Vec<usize> = (0..self.pods.len()).filter(|index| counts(&self.pods[*index])).collect();
        owned.sort_by_key(|index| (!self.pods[*index].facts.shows_ready(), self.pods[*index].facts.ready_since));
        for index in owned.iter().skip(spec.replicas as usize) {
            self.stop(*index, None, now);
        }
        for _ in (owned.len() as u32..spec.replicas).filter(|_| spec.kind != AppKind::BarePod) {
            let backoff = self.backoff.get(&app).copied();
            if backoff.is_some_and(|(retry, _)| now < retry) {
                return;
            }
            if self.free_in_quota(app).is_some_and(|free| free <= 0) {
                let pause = backoff.map_or(5, |(_, pause)| pause * 2);
                self.backoff.insert(app, (now + pause, pause));
                self.version += 1;
                return;
            }
            self.create(app, now);
            self.backoff.remove(&app);
        }
        self.version += u64::from(self.backoff.remove(&app).is_some());
    }

    /// A controller in back-off tries again at once when something happens to a pod that it owns, and for no other pod.
    pub fn wake_controller(&mut self, app: usize, is_owned: bool) {
        self.backoff.get_mut(&app).filter(|_| is_owned).into_iter().for_each(|(retry, _)| *retry = 0);
    }

    /// A pod is charged until it has gone.
    fn free_in_quota(&self, app: usize) -> Option<i64> {
        let spec = &self.apps[app];
        Some(i64::from(spec.replicas + spec.quota_room?) - self.pods.iter().filter(|pod| pod.app == app).count() as i64)
    }

    /// Each app's pods have a priority class of their own, to which its quota is scoped.
    pub fn quotas(&self) -> Vec<Quota> {
        let quota = |app: usize| {
            let scopes = Selector::equal([("PriorityClass".to_owned(), app.to_string())]);
            Some(Quota { name: app.to_string(), scopes, free: vec![("pods".into(), self.free_in_quota(app)? * 1000)] })
        };
        (0..self.apps.len()).filter_map(quota).collect()
    }

    pub fn has_joined(&self, node: usize, now: u64) -> bool {
        node < self.machines.len() - self.zones
            || self.room.is_some_and(|at| at <= now)
            || self.on(node).next().is_some()
    }

    pub fn open_nodes(&self, now: u64) -> Vec<usize> {
        let is_lagging = |at: u64| at > 0 && now < at + SCHEDULER_LAG && self.version.is_multiple_of(4);
        let is_open = |node: &usize| {
            let machine = &self.machines[*node];
            self.has_joined(*node, now) && machine.alive && machine.cordoned_at.is_none_or(is_lagging)
        };
        (0..self.machines.len()).filter(is_open).collect()
    }

    pub fn cordon(&mut self, node: usize, now: u64) {
        self.machines[node].cordoned_at.get_or_insert(now);
        self.edit_node(node).cordoned = true;
    }

    fn schedule(&mut self, index: usize, now: u64) {
        let (app, open) = (self.pods[index].app, self.open_nodes(now));
        let trouble = match self.apps[app].rule {
            Rule::Apart if !open.is_empty() => "Unschedulable: didn't match pod anti-affinity rules",
            Rule::Spread { .. } if !open.is_empty() => "Unschedulable: didn't match pod topology spread constraints",
            _ => "Unschedulable",
        };
        let allowed = scheduler::allowed(self, app, open, |_| true);
        match self.random.choice(allowed) {
            Some(node) => {
                self.bind(index, node, now + self.apps[app].start);
                self.edit(index).scheduled = Some(time(now));
            }
            None if self.pods[index].facts.trouble.as_deref() == Some(trouble) => {}
            None => self.edit(index).trouble = Some(trouble.into()),
        }
    }
}
