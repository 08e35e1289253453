//! What a simulated world holds, and what happens to it. Times are in milliseconds from its start.

use lastcall::model::{Kind, WorkloadKind};

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    /// Drives latencies and placement.
    pub seed: u64,
    /// Those with an agent. A spare node joins each zone at `room`, if ever.
    pub nodes: usize,
    pub more_zones: usize,
    pub room: Option<u64>,
    pub apps: Vec<AppSpec>,
    /// Each load balancer's delay. Every node is in every load balancer, on two ports.
    pub balancers: Vec<u64>,
    pub notices: Vec<(usize, u64, Warning)>,
    pub faults: Vec<Fault>,
    /// A node that an administrator has cordoned.
    pub cordoned: Option<usize>,
    /// So many other nodes are leaving that the account's rate limit is shared out.
    pub crowded: bool,
    /// Otherwise each agent's load balancer calls go straight to AWS, and discovery is a model.
    pub has_leader: bool,
    pub has_queue: bool,
}

#[derive(Clone, Debug)]
pub struct AppSpec {
    pub kind: AppKind,
    pub replicas: u32,
    pub max_unavailable: Option<u32>,
    pub start: u64,
    pub stop: u64,
    pub grace: u64,
    pub exposure: Exposure,
    /// A ready pod of another workload has its labels.
    pub lookalike: bool,
    pub volume: bool,
    pub rule: Rule,
    /// How many more pods its ResourceQuota allows, if it has one.
    pub quota_room: Option<u32>,
    pub readiness: Readiness,
    /// A Deployment's own `maxUnavailable` is 1, and not 0.
    pub may_roll_down: bool,
    /// When it is scaled, and to how many replicas.
    pub scaling: Option<(u64, u32)>,
}

/// By zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    None,
    Apart,
    Spread { is_required: bool },
}

/// What a new pod needs to get ready, beside its start time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness {
    Nothing,
    /// That no other pod of the app is.
    Lease,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AppKind {
    Deployment { max_surge: u32 },
    StatefulSet,
    BarePod,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exposure {
    None,
    Service,
    /// With `externalTrafficPolicy: Local`.
    LocalService,
    HostPort,
    /// Its pods are in an `ip` group, healthy this long after they are ready.
    Target {
        warm_up: u64,
    },
    /// Its pods are in Consul, passing this long after they are ready.
    Consul {
        warm_up: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warning {
    /// The hook begins this long after IMDS shows the scale-in.
    ScaleIn {
        hook_after: u64,
    },
    Spot,
    Request {
        withdrawn_after: u64,
    },
    Drainer(Drainer),
}

/// kops does as EKS does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drainer {
    ClusterAutoscaler,
    Karpenter,
    Eks,
    Kubectl,
}

impl Warning {
    /// For a request that is not withdrawn before the world ends.
    pub const NEVER: u64 = 1 << 40;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Crash {
        node: usize,
        at: u64,
        down: u64,
    },
    Outage {
        service: Service,
        from: u64,
        until: u64,
    },
    /// Of every 100 calls, this many are throttled, lose their answer, or take effect twice.
    Flaky {
        percent: u32,
    },
    StaleWatches {
        node: usize,
        from: u64,
        until: u64,
    },
    Skew {
        node: usize,
        ahead: u64,
    },
    /// Every node is paused.
    Pause {
        from: u64,
        until: u64,
    },
    /// For good, a policy refuses every patch of a pod.
    PatchesRefused,
    /// For good, the agents may not read this kind.
    Forbidden(Kind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Kubernetes,
    AutoScaling,
    Balancers,
    Consul,
    Imds,
}

impl Scenario {
    pub fn random(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let random = &mut random;
        let nodes = random.usize(1..=3);
        let mut notices = Vec::new();
        for node in 0..nodes {
            let kinds = [
                Warning::ScaleIn { hook_after: random.u64(0..3) * random.u64(0..8000) },
                Warning::Spot,
                Warning::Request {
                    withdrawn_after: if random.bool() { random.u64(100..40_000) } else { Warning::NEVER },
                },
            ];
            let first = random.usize(0..3);
            // The second notice, if there is one, is of another kind.
            for kind in (first..first + random.usize(1..=2)).map(|index| kinds[index % 3]) {
                notices.push((node, 1000 + random.u64(0..2) * random.u64(0..15_000), kind));
            }
        }
        if seed % 5 == 4 {
            let drainer =
                [Drainer::ClusterAutoscaler, Drainer::Karpenter, Drainer::Eks, Drainer::Kubectl][seed as usize / 5 % 4];
            notices.dedup_by_key(|(node, ..)| *node);
            notices.iter_mut().for_each(|(_, _, warning)| *warning = Warning::Drainer(drainer));
        }
        let room = [Some(0), Some(0), Some(0), Some(random.u64(0..100_000)), None][random.usize(0..5)];
        let zones = random.usize(1..=3);
        Self {
            more_zones: zones - 1,
            seed,
            nodes,
            room,
            notices,
            apps: (0..random.usize(0..=3)).map(|_| AppSpec::random(random).made_untidy(random, zones as u32)).collect(),
            balancers: (0..random.usize(0..=2)).map(|_| random.u64(0..30) * 1000).collect(),
            faults: (0..random.usize(0..=3)).map(|_| Fault::random(random, nodes)).collect(),
            cordoned: (random.usize(0..5) == 0).then_some(0),
            crowded: random.usize(0..6) == 0,
            has_leader: random.bool(),
            has_queue: random.usize(0..3) == 0,
        }
    }

    pub fn simplifications(&self) -> Vec<Self> {
        let changed = |change: &dyn Fn(&mut Self)| {
            let mut simpler = self.clone();
            change(&mut simpler);
            simpler
        };
        let mut all = Vec::new();
        all.extend((0..self.faults.len()).map(|index| changed(&|simpler| _ = simpler.faults.remove(index))));
        all.extend((0..self.apps.len()).map(|index| changed(&|simpler| _ = simpler.apps.remove(index))));
        all.extend((0..self.notices.len()).map(|index| changed(&|simpler| _ = simpler.notices.remove(index))));
        all.extend((0..self.balancers.len()).map(|index| changed(&|simpler| _ = simpler.balancers.remove(index))));
        all.extend(
            (0..self.apps.len())
                .filter(|index| self.apps[*index].replicas > 1)
                .map(|index| changed(&|simpler| simpler.apps[index].replicas -= 1)),
        );
        all.extend(self.crowded.then(|| changed(&|simpler| simpler.crowded = false)));
        all.extend(self.has_leader.then(|| changed(&|simpler| simpler.has_leader = false)));
        all.extend(self.has_queue.then(|| changed(&|simpler| simpler.has_queue = false)));
        all.extend(self.cordoned.map(|_| changed(&|simpler| simpler.cordoned = None)));
        all
    }

    pub fn first_notice(&self, node: usize) -> Option<u64> {
        self.notices.iter().filter(|(of, ..)| *of == node).map(|(_, at, _)| *at).min()
    }

    pub fn drainer_of(&self, node: usize) -> Option<Drainer> {
        self.notices.iter().find_map(|notice| match *notice {
            (of, _, Warning::Drainer(drainer)) if of == node => Some(drainer),
            _ => None,
        })
    }

    /// Long enough for every deadline, and for EKS's 15 minutes.
    pub fn end(&self) -> u64 {
        if (0..self.nodes).any(|node| self.drainer_of(node).is_some()) { 950_000 } else { 600_000 }
    }

    pub fn is_requested_for_good(&self, node: usize) -> bool {
        self.drainer_of(node).is_some()
            || self
                .notices
                .iter()
                .any(|(of, _, warning)| *of == node && *warning == Warning::Request { withdrawn_after: Warning::NEVER })
    }

    pub fn has_lasting_fault(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault, Fault::PatchesRefused | Fault::Forbidden(_)))
    }

    pub fn has_consul(&self) -> bool {
        self.apps.iter().any(|app| matches!(app.exposure, Exposure::Consul { .. }))
    }

    pub fn is_down(&self, service: Service, now: u64) -> bool {
        self.faults.iter().any(|fault| matches!(*fault, Fault::Outage { service: down, from, until } if down == service && (from..until).contains(&now)))
    }
}

impl Default for AppSpec {
    fn default() -> Self {
        Self {
            kind: AppKind::StatefulSet,
            replicas: 1,
            max_unavailable: None,
            start: 250,
            stop: 3000,
            grace: 30_000,
            exposure: Exposure::None,
            lookalike: false,
            volume: false,
            rule: Rule::None,
            quota_room: None,
            readiness: Readiness::Nothing,
            may_roll_down: false,
            scaling: None,
        }
    }
}

impl AppSpec {
    pub fn takes_traffic(&self) -> bool {
        matches!(self.exposure, Exposure::HostPort | Exposure::LocalService)
    }

    fn random(random: &mut fastrand::Rng) -> Self {
        let deployment = AppKind::Deployment { max_surge: random.u32(1..=2) };
        let kind = [
            deployment,
            deployment,
            deployment,
            AppKind::Deployment { max_surge: 0 },
            AppKind::StatefulSet,
            AppKind::BarePod,
        ][random.usize(0..6)];
        let warm_up = random.u64(0..8000);
        Self {
            kind,
            replicas: if kind == AppKind::BarePod { 1 } else { random.u32(1..=4) },
            max_unavailable: [None, None, Some(0), Some(1)][random.usize(0..4)],
            start: random.u64(100..6000),
            stop: random.u64(0..4000),
            grace: [1, 30, 30, 3600][random.usize(0..4)] * 1000,
            exposure: [
                Exposure::HostPort,
                Exposure::LocalService,
                Exposure::Service,
                Exposure::Service,
                Exposure::Target { warm_up },
                Exposure::Consul { warm_up },
            ]
            .get(random.usize(0..9))
            .map_or(Exposure::None, |exposure| *exposure),
            lookalike: random.usize(0..4) == 0,
            volume: kind == AppKind::StatefulSet && random.bool(),
            ..Self::default()
        }
    }

    /// Gives half of the replicated apps something that may keep a replacement from coming.
    fn made_untidy(self, random: &mut fastrand::Rng, zones: u32) -> Self {
        let app = Self { may_roll_down: random.bool(), ..self };
        match random.usize(0..16) {
            _ if app.kind == AppKind::BarePod => app,
            0 | 6 => Self { rule: Rule::Apart, replicas: app.replicas.min(zones), lookalike: false, ..app },
            1 | 7 => Self { rule: Rule::Spread { is_required: random.bool() }, lookalike: false, ..app },
            2 => Self { quota_room: Some(random.u32(0..=1)), ..app },
            3 => Self { readiness: Readiness::Lease, replicas: 1, ..app },
            4 => Self { readiness: Readiness::Never, ..app },
            5 => Self { scaling: Some((random.u64(1000..20_000), random.u32(1..=6))), ..app },
            _ => app,
        }
    }

    /// Whether a second pod can always run beside the first, given room.
    pub fn can_overlap(&self) -> bool {
        self.rule == Rule::None && self.quota_room.is_none() && self.readiness == Readiness::Nothing
    }
}

impl Fault {
    /// Whether an agent may fail to write to a pod, or to see the result.
    pub fn hinders_kubernetes(&self) -> bool {
        use Fault::*;
        matches!(
            self,
            Outage { service: Service::Kubernetes, .. }
                | Flaky { .. }
                | StaleWatches { .. }
                | PatchesRefused
                | Forbidden(_)
        )
    }

    fn random(random: &mut fastrand::Rng, nodes: usize) -> Self {
        let (node, from) = (random.usize(0..nodes), 500 + random.u64(0..4) * random.u64(0..7000));
        let until = from + random.u64(0..25_000);
        match random.usize(0..19) / 2 {
            9 => [Self::PatchesRefused, Self::Forbidden(Kind::Workload(WorkloadKind::Deployment))][random.usize(0..2)],
            0..=2 => Self::Crash { node, at: from + random.u64(400..1200), down: random.u64(0..8000) },
            3..=5 => Self::Outage {
                service: [Service::Kubernetes, Service::AutoScaling, Service::Balancers, Service::Consul]
                    [random.usize(0..4)],
                from,
                until,
            },
            6 => Self::Flaky { percent: random.u32(1..15) },
            7 => Self::StaleWatches { node, from, until },
            _ => Self::Skew { node, ahead: random.u64(0..2000) },
        }
    }
}
