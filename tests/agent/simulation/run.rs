//! Runs one scenario: the agents' loops, a model of AWS, and the unreliable network between them.

use std::collections::BTreeMap;

use lastcall::agent::bookkeeping::Bookkeeping;
use lastcall::config::Config;
use lastcall::config::cli::{AgentSettings, Settings};
use lastcall::fleet::load_balancers::{self, Member, Order, Scope};
use lastcall::fleet::relay::{self, Relay};
use lastcall::gate::verdict::SilentAgents;
use lastcall::model::Policy;
use lastcall::model::notice::Notice;
use lastcall::model::notice::metadata::Topic;
use lastcall::model::time::{Time, millis};
use lastcall::model::{
    Action, Discovered, DiscoveredTarget, Health, Hook, Instance, Membership, NodeIdentity, Object, Observation,
    Outcome, Picture, PodChange, Query, Saved, Target, TargetGroup, TargetHealth,
};
use lastcall::plan::Plan;

use super::cluster::{Cluster, time};
use super::promises::{Breach, Judge};
use super::routes::Routes;
use super::scenario::{Drainer, Fault, Scenario, Service, Warning};
use super::{drainers, leader, queue, scheduler};
use crate::hosted::Hosted;

pub type Planner = fn(&Policy, &Picture, &Saved, Time) -> Plan;

pub const SPOT_NOTICE: u64 = 120_000;
pub const DRAIN_TIMEOUT: u64 = 400_000;
pub const HEARTBEAT_TIMEOUT: u64 = 180_000;
pub const PORTS: [i32; 2] = [80, 443];
pub const CONSUL_BUFFER: u64 = 5000;
/// The longest that a leader may take to search a few load balancers.
const DISCOVERY: u64 = 10_000;

/// Gives this thread only the processor time that the scenarios on a real control plane leave.
pub fn yield_to_scenarios() {
    rustix::process::setpriority_process(None, 19).unwrap();
}

#[derive(Debug)]
pub enum Happening {
    Warn(Warning),
    /// Another drainer tries the node's pods, as it first did at that time.
    Evict(Drainer, u64),
    Withdraw,
    Pause(bool),
    Reclaim,
    Crash,
    Start,
    Wake,
    /// These belong to one run of the agent, and die with it.
    Call(u32, Box<Action>),
    Discovery(u32, Time),
    Deliver(u32, Observation),
    MemberCall(u32, load_balancers::Call),
    ToMember(u32, load_balancers::Event),
    RelayCall(u32, relay::Call),
    ToRelay(u32, relay::Event),
}

/// What the network makes of one call.
pub struct Trip {
    /// How often it takes effect.
    pub times: u32,
    pub is_lost: bool,
    pub answered: u64,
}

#[derive(Default)]
pub struct Ec2 {
    pub scaled_in: Option<u64>,
    pub hook_begins: Option<u64>,
    pub heartbeat: u64,
    pub completed: Option<u64>,
    pub reclaimed: Option<u64>,
    pub discovered: u64,
    /// When it was deregistered, by load balancer and port.
    pub deregistered: BTreeMap<(usize, i32), u64>,
}

#[derive(Default)]
pub struct Agent {
    pub run: u32,
    books: Option<Bookkeeping>,
    pub member: Option<Hosted<Member>>,
    pub relay: Option<Hosted<Relay>>,
    machines_wake: Option<u64>,
    /// What each watch was last sent, and when that arrives.
    watches: BTreeMap<Query, (Option<BTreeMap<String, Object>>, u64)>,
    wake: Option<u64>,
}

pub struct World<'s> {
    pub scenario: &'s Scenario,
    pub now: u64,
    pub cluster: Cluster,
    pub instances: Vec<Ec2>,
    pub routes: Routes,
    pub silent_agents: SilentAgents,
    pub shared: leader::Shared,
    pub queue: Vec<queue::Message>,
    pub agents: Vec<Agent>,
    policy: Policy,
    /// By time and order of arrival, each with its node.
    events: BTreeMap<(u64, u64), (usize, Happening)>,
    scheduled: u64,
    pub random: fastrand::Rng,
}

pub fn run(scenario: &Scenario, planner: Planner, trace: bool) -> Result<(), Breach> {
    let settings = Settings {
        drain_timeout: Some((DRAIN_TIMEOUT / 1000).to_string()),
        surge_timeout: Some("150".into()),
        ..Settings::default()
    };
    let policy = Config::read(&settings, &AgentSettings::default(), |_| None).ok().unwrap().policy;
    let policy = Policy { consul_buffer: scenario.has_consul().then(|| millis(CONSUL_BUFFER)), ..policy };
    let (mut world, mut judge) = (World::new(scenario, policy), Judge::default());
    let (mut cluster_due, mut shown) = (Some(0), (0, false));
    while let Some(now) = world
        .events
        .keys()
        .next()
        .map(|(at, _)| *at)
        .into_iter()
        .chain(cluster_due)
        .min()
        .filter(|now| *now < scenario.end())
    {
        world.now = now;
        world.cluster.advance(now);
        let mut has_news = vec![false; scenario.nodes];
        while let Some(entry) = world.events.first_entry().filter(|entry| entry.key().0 <= now) {
            let (node, event) = entry.remove();
            if trace
                && matches!(
                    event,
                    Happening::Warn(_)
                        | Happening::Evict(..)
                        | Happening::Withdraw
                        | Happening::Reclaim
                        | Happening::Crash
                        | Happening::Start
                        | Happening::Call(..)
                        | Happening::MemberCall(_, load_balancers::Call::Aws(_))
                        | Happening::RelayCall(..)
                )
            {
                println!("{now:6} node {node}: {:.400}", format!("{event:?}"));
            }
            has_news[node] |= world.handle(node, event, &mut judge)?;
        }
        cluster_due = world.cluster.advance(now);
        for node in (0..scenario.nodes).filter(|node| has_news[*node]) {
            judge.planned()?;
            world.plan(node, planner);
        }
        (0..scenario.nodes).for_each(|node| world.advance_machines(node));
        world.hand_out_messages();
        let state = (world.cluster.version, scenario.is_down(Service::Kubernetes, now));
        world.feed_watches(std::mem::replace(&mut shown, state) != state);
        judge.observe(&world)?;
        drainers::judge_karpenter(&world)?;
    }
    world.now = scenario.end();
    drainers::judge_end(&world)?;
    judge.conclude(&world)
}

impl<'s> World<'s> {
    fn new(scenario: &'s Scenario, policy: Policy) -> Self {
        let mut world = Self {
            scenario,
            policy,
            shared: Default::default(),
            queue: Vec::new(),
            now: 0,
            cluster: Cluster::new(scenario),
            instances: (0..=scenario.nodes + scenario.more_zones).map(|_| Ec2::default()).collect(),
            routes: Routes::default(),
            silent_agents: SilentAgents::default(),
            agents: (0..scenario.nodes).map(|_| Agent::default()).collect(),
            events: BTreeMap::new(),
            scheduled: 0,
            random: fastrand::Rng::with_seed(!scenario.seed),
        };
        (0..scenario.nodes).for_each(|node| world.at(0, node, Happening::Start));
        scenario.notices.iter().for_each(|(node, at, warning)| world.at(*at, *node, Happening::Warn(*warning)));
        for fault in &scenario.faults {
            match *fault {
                Fault::Crash { node, at, down } => [(at, Happening::Crash), (at + down, Happening::Start)]
                    .into_iter()
                    .for_each(|(at, event)| world.at(at, node, event)),
                Fault::Pause { from, until } => (0..scenario.nodes).for_each(|node| {
                    world.at(from, node, Happening::Pause(true));
                    world.at(until, node, Happening::Pause(false));
                }),
                Fault::Outage { from, until, .. } => {
                    [from, until].into_iter().for_each(|at| world.at(at, 0, Happening::Wake))
                }
                _ => {}
            }
        }
        world
    }

    pub fn at(&mut self, at: u64, node: usize, event: Happening) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), (node, event));
    }

    pub fn soon(&mut self) -> u64 {
        self.now + self.random.u64(1..40)
    }

    fn skew(&self, node: usize) -> u64 {
        self.scenario
            .faults
            .iter()
            .find_map(
                |fault| if let Fault::Skew { node: of, ahead } = *fault { (of == node).then_some(ahead) } else { None },
            )
            .unwrap_or(0)
    }

    /// No two agents' monotonic clocks agree.
    fn steady(&self, node: usize) -> Time {
        time(self.now + node as u64 * 7_777_777)
    }

    fn stalled_until(&self, node: usize) -> u64 {
        let stalls = self.scenario.faults.iter().filter_map(|fault| match *fault {
            Fault::StaleWatches { node: of, from, until } if of == node && (from..until).contains(&self.now) => {
                Some(until)
            }
            _ => None,
        });
        stalls.max().unwrap_or(0)
    }

    /// With one latency for all, a watch's events stay in order.
    pub fn watch_arrival(&self, node: usize) -> u64 {
        self.now.max(self.stalled_until(node)) + 20
    }

    pub fn trip(&mut self, service: Service) -> Trip {
        let flaky = |fault: &Fault| if let Fault::Flaky { percent } = fault { Some(*percent) } else { None };
        let percent = self.scenario.faults.iter().find_map(flaky).unwrap_or(0);
        let mishap = (self.random.u32(0..100) < percent).then(|| self.random.u32(0..3));
        let (soon, is_lost) = (self.soon(), mishap == Some(2));
        let times = match mishap {
            _ if self.scenario.is_down(service, self.now) => 0,
            Some(0) => 0,
            Some(1) => 2,
            _ => 1,
        };
        Trip { times, is_lost, answered: if is_lost { self.now + 5000 } else { soon } }
    }

    fn start_agent(&mut self, node: usize, clock: Time) {
        let (instance, steady) = (Instance { id: format!("i-{node}"), ..Instance::default() }, self.steady(node));
        let (agent, random) = (&mut self.agents[node], &mut self.random);
        let member = || Hosted::new(Member::new(&instance.id, Scope::default(), true, random.u64(..)));
        agent.member = self.scenario.has_leader.then(member);
        let join = || load_balancers::Event::Order(0, Order::Join(instance.clone()));
        agent.member.iter_mut().for_each(|member| member.observe(join(), steady));
        let relay = || Hosted::new(Relay::new(&instance.id, self.policy.clone(), random.u64(..)));
        agent.relay = self.scenario.has_queue.then(relay);
        agent.books =
            Some(Bookkeeping::new(instance, NodeIdentity::Named(node.to_string()), false, clock, random.f64()));
    }

    fn advance_machines(&mut self, node: usize) {
        let (steady, wall) = (self.steady(node), time(self.now + self.skew(node)));
        let Agent { member, relay, run, machines_wake, .. } = &mut self.agents[node];
        let (calls, watches) = member.as_mut().map(|member| member.advance(steady, wall)).unwrap_or_default();
        let (relay_calls, _) = relay.as_mut().map(|relay| relay.advance(steady, wall)).unwrap_or_default();
        let wakes = member.iter().flat_map(|member| member.wake).chain(relay.iter().flat_map(|relay| relay.wake));
        let wake = wakes.min().map(|wake| self.now + wake.since(steady).as_millis() as u64 + 1);
        let (run, is_new) = (*run, std::mem::replace(machines_wake, wake) != wake);
        wake.filter(|_| is_new).into_iter().for_each(|at| self.at(at, node, Happening::Wake));
        self.start_member_calls(node, run, calls, watches);
        for call in relay_calls {
            let at = self.soon();
            self.at(at, node, Happening::RelayCall(run, call));
        }
    }

    fn deliver(&mut self, at: u64, node: usize, observation: Observation) {
        self.at(at, node, Happening::Deliver(self.agents[node].run, observation));
    }

    /// Returns whether the node's agent has cause to plan.
    fn handle(&mut self, node: usize, event: Happening, judge: &mut Judge) -> Result<bool, Breach> {
        let (now, clock, run) = (self.now, time(self.now + self.skew(node)), self.agents[node].run);
        match event {
            Happening::Warn(Warning::ScaleIn { .. }) if self.scenario.has_queue => {
                (self.instances[node].scaled_in, self.instances[node].hook_begins) = (Some(now), Some(now));
                self.send_hook_messages(node);
            }
            Happening::Warn(Warning::ScaleIn { hook_after }) => {
                (self.instances[node].scaled_in, self.instances[node].hook_begins) = (Some(now), Some(now + hook_after))
            }
            Happening::Warn(Warning::Spot) => {
                self.instances[node].reclaimed = Some(now + SPOT_NOTICE);
                self.at(now + SPOT_NOTICE, node, Happening::Reclaim);
                if self.scenario.has_queue {
                    self.send_spot_warning(node);
                }
            }
            Happening::Warn(Warning::Request { withdrawn_after }) => {
                self.cluster.edit_node(node).drain_requested = true;
                self.at(now + withdrawn_after, node, Happening::Withdraw);
            }
            Happening::Warn(Warning::Drainer(drainer)) => {
                let first = now + drainer.begin(self, node);
                self.at(first, node, Happening::Evict(drainer, first));
            }
            Happening::Evict(drainer, first) => {
                let again = drainer.evict(self, judge, node, first)?;
                again.into_iter().for_each(|at| self.at(at, node, Happening::Evict(drainer, first)));
                return Ok(false);
            }
            Happening::Pause(is_paused) => self.cluster.edit_node(node).paused = is_paused,
            Happening::Withdraw => self.cluster.edit_node(node).drain_requested = false,
            Happening::Crash | Happening::Reclaim => {
                self.cluster.machines[node].alive &= matches!(event, Happening::Crash);
                self.agents[node] = Agent { run: run + 1, ..Agent::default() };
            }
            Happening::Start if self.cluster.machines[node].alive && self.agents[node].books.is_none() => {
                self.start_agent(node, clock)
            }
            Happening::Wake => return Ok(self.agents[node].wake.take_if(|wake| *wake <= now).is_some()),
            // A call that has been sent takes effect even if its agent has died.
            Happening::Call(of_run, action) => return self.call(node, of_run, action, judge).map(|()| false),
            Happening::Discovery(of_run, asked) if of_run == run => {
                self.discovery(node, asked);
                return Ok(false);
            }
            Happening::Deliver(of_run, observation) if of_run == run => {
                let chance = self.random.f64();
                self.agents[node].books.iter_mut().for_each(|books| books.observe(observation.clone(), clock, chance));
                return Ok(true);
            }
            Happening::MemberCall(of_run, call) => return self.member_call(node, of_run, call, judge).map(|()| false),
            Happening::RelayCall(of_run, call) => {
                self.relay_call(node, of_run, call);
                return Ok(false);
            }
            Happening::ToMember(of_run, event) if of_run == run => {
                let steady = self.steady(node);
                self.agents[node].member.as_mut().unwrap().observe(event, steady);
                return Ok(false);
            }
            Happening::ToRelay(of_run, event) if of_run == run => {
                let steady = self.steady(node);
                self.agents[node].relay.as_mut().unwrap().observe(event, steady);
                return Ok(false);
            }
            Happening::Start
            | Happening::Discovery(..)
            | Happening::Deliver(..)
            | Happening::ToMember(..)
            | Happening::ToRelay(..) => return Ok(false),
        }
        for topic in [Topic::Spot, Topic::Lifecycle] {
            if let notices @ [_, ..] = &self.metadata(node, topic)[..] {
                let at = self.soon();
                self.deliver(at, node, Observation::Metadata(topic, notices.to_vec()));
            }
        }
        Ok(true)
    }

    fn metadata(&self, node: usize, topic: Topic) -> Vec<Notice> {
        let instance = &self.instances[node];
        let body = match topic {
            Topic::Spot => {
                instance.reclaimed.map(|at| format!(r#"{{"action":"terminate","time":"{}"}}"#, time(at).timestamp()))
            }
            _ => instance.scaled_in.filter(|_| !self.scenario.has_queue).map(|_| "Terminated".into()),
        };
        body.map(|body| topic.read(&body, time(self.now + self.skew(node))).unwrap()).unwrap_or_default()
    }

    fn plan(&mut self, node: usize, planner: Planner) {
        let (steady, policy) = (self.steady(node), &self.policy);
        let (clock, agent) = (time(self.now + self.skew(node)), &mut self.agents[node]);
        let Some(books) = &mut agent.books else { return };
        let watching = || relay::Event::Watching { is_failing: books.cannot_read_node() };
        agent.relay.iter_mut().for_each(|relay| relay.observe(watching(), steady));
        let mut work = books.adopt(planner(policy, &books.picture, &books.plan.saved, clock), clock);
        work.watches_to_stop.iter().flatten().for_each(|query| _ = agent.watches.remove(query));
        agent.watches.extend(work.watches_to_start.into_iter().flatten().map(|query| (query, Default::default())));
        let wake = books.plan.wake.map(|wake| self.now + wake.since(clock).as_millis() as u64 + 1);
        let (run, new_wake) = (agent.run, wake.filter(|_| wake != agent.wake));
        agent.wake = wake;

        if let Some(member) = &mut agent.member {
            for order in work.orders.drain(..) {
                if matches!(order, Order::Discover(Some(_))) {
                    self.instances[node].discovered = self.now + DISCOVERY;
                }
                member.observe(load_balancers::Event::Order(0, order), steady);
            }
        }
        let ordered = work.orders.into_iter().filter_map(|order| match order {
            Order::Discover(Some(request)) => Some(Happening::Discovery(run, request.asked)),
            Order::Call(action, _) => Some(Happening::Call(run, action)),
            _ => None,
        });
        let events = work.calls.into_iter().map(|action| Happening::Call(run, Box::new(action))).chain(ordered);
        for event in events {
            let at = self.soon();
            self.at(at, node, event);
        }
        new_wake.into_iter().for_each(|at| self.at(at, node, Happening::Wake));
    }

    /// Each watch shows the cluster's states in order, but late.
    fn feed_watches(&mut self, has_changed: bool) {
        let is_down = self.scenario.is_down(Service::Kubernetes, self.now);
        for node in 0..self.agents.len() {
            let (stalled_until, mut watches) =
                (self.stalled_until(node), std::mem::take(&mut self.agents[node].watches));
            for (query, (sent, arrives)) in watches.iter_mut().filter(|(_, (_, arrives))| has_changed || *arrives == 0)
            {
                let is_forbidden = self.scenario.faults.contains(&Fault::Forbidden(query.kind));
                let current = (!is_down && !is_forbidden).then(|| self.cluster.answer(query));
                if current != *sent || *arrives == 0 {
                    (*sent, *arrives) = (current.clone(), self.soon().max(*arrives).max(stalled_until));
                    let news = current.map_or_else(
                        || Observation::WatchFailed(query.clone(), "down".into()),
                        |objects| Observation::Listed(query.clone(), objects),
                    );
                    self.deliver(*arrives, node, news);
                }
            }
            self.agents[node].watches = watches;
        }
    }

    fn discovery(&mut self, node: usize, asked: Time) {
        if self.scenario.is_down(Service::Balancers, self.now) {
            return self.at(self.now + 500, node, Happening::Discovery(self.agents[node].run, asked));
        }
        let found = |(balancer, delay): (usize, &u64)| {
            let (group, delay) = (TargetGroup(format!("arn:/{balancer}/id")), Some(millis(*delay)));
            let own = self.members(balancer).into_iter().filter(|member| member.target.id == format!("i-{node}"));
            own.map(move |TargetHealth { target, health }| DiscoveredTarget {
                group: group.clone(),
                target,
                is_draining: health == Health::Draining,
                delay,
                network: false,
            })
        };
        let findings = Discovered {
            targets: self.scenario.balancers.iter().enumerate().flat_map(found).collect(),
            unread: Some(0),
            error: None,
        };
        // The known groups come first, and the rest of the pass may outlast their delays.
        let known = self.now + self.random.u64(50..1500);
        self.deliver(known, node, Observation::Discovered(asked, Discovered { unread: Some(1), ..findings.clone() }));
        self.instances[node].discovered = known + self.random.u64(0..2) * self.random.u64(0..20_000);
        self.deliver(known, node, Observation::DrainingNodes(if self.scenario.crowded { 40 } else { 1 }));
        self.deliver(self.instances[node].discovered, node, Observation::Discovered(asked, findings));
    }

    fn members(&self, balancer: usize) -> Vec<TargetHealth> {
        let member = |(node, port): (usize, i32)| {
            let health = match self.instances[node].deregistered.get(&(balancer, port)) {
                Some(at) if self.now >= at + self.scenario.balancers[balancer] => return None,
                Some(_) => Health::Draining,
                None => Health::Serving,
            };
            Some(TargetHealth {
                target: Target { id: format!("i-{node}"), port: Some(port), ..Target::default() },
                health,
            })
        };
        (0..self.instances.len()).flat_map(|node| PORTS.map(|port| (node, port))).filter_map(member).collect()
    }

    fn call(&mut self, node: usize, run: u32, action: Box<Action>, judge: &mut Judge) -> Result<(), Breach> {
        let service = match *action {
            Action::ReadMembership
            | Action::ReadHooks(_)
            | Action::ReadAttached(_)
            | Action::ReadRetention(_)
            | Action::Heartbeat(_)
            | Action::Complete(_) => Service::AutoScaling,
            Action::ReadDelay(_)
            | Action::ReadGroup(_)
            | Action::ReadTargets(_)
            | Action::Deregister(..)
            | Action::Register(..) => Service::Balancers,
            Action::Consul(_) | Action::ReadPassing(_) => Service::Consul,
            Action::ReadMetadata(_) => Service::Imds,
            _ => Service::Kubernetes,
        };
        let (trip, mut result) = (self.trip(service), Err("refused".to_owned()));
        let is_patch = matches!(&*action, Action::ChangePod(_, change) if change.stop_method().is_none() && !matches!(change, PodChange::EndGrace | PodChange::TryEviction { .. }));
        let is_refused = is_patch && self.scenario.faults.contains(&Fault::PatchesRefused);
        for _ in 0..if is_refused { 0 } else { trip.times } {
            judge.permit(self, node, &action)?;
            result = Ok(self.carry_out(node, &action));
        }
        if trip.is_lost {
            result = Err("timed out".to_owned());
        }
        // Telling never fails a drain.
        let result = if matches!(*action, Action::Report(_)) { Ok(Outcome::Done) } else { result };
        self.at(trip.answered, node, Happening::Deliver(run, Observation::Answered(action, result)));
        Ok(())
    }

    pub fn is_agent_down(&self, node: usize) -> bool {
        self.agents[node].books.is_none()
    }

    pub fn is_held(&self, node: usize) -> bool {
        self.instances[node].hook_begins.is_some_and(|at| at <= self.now) && self.instances[node].completed.is_none()
    }

    pub fn carry_out(&mut self, node: usize, action: &Action) -> Outcome {
        let (now, is_held) = (self.now, self.is_held(node));
        if let Some(outcome) = self.routes.carry_out(&self.cluster, node, action, now) {
            return outcome;
        }
        let instance = &mut self.instances[node];
        let slot = |group: &TargetGroup, target: &Target| (group.name().parse().unwrap(), target.port.unwrap());
        match action {
            Action::UpdateNode(change) => return self.cluster.change_node(node, change, now),
            Action::SetCondition { condition, .. } => {
                self.cluster.edit_node(node).condition = Some(condition.clone());
                return Outcome::Written(self.cluster.version);
            }
            Action::ChangePod(id, change) => {
                return self
                    .cluster
                    .pods
                    .iter()
                    .position(|pod| pod.facts.id == *id)
                    .map_or(Outcome::Gone, |index| self.cluster.change_pod(index, change, now));
            }
            Action::CountPods(_) => {
                return Outcome::Pods(self.cluster.on(node).map(|pod| (*pod.facts).clone()).collect());
            }
            Action::ReadNode(name) => {
                let machine = self.cluster.machines.iter().find(|machine| machine.facts.name == *name);
                return Outcome::Node(machine.map(|machine| Box::new(machine.facts.clone())));
            }
            Action::ReadMembership => {
                // The other hook holds it on, whatever becomes of ours.
                let state = instance
                    .hook_begins
                    .map_or("InService", |at| if at <= now { "Terminating:Wait" } else { "Terminating" });
                return Outcome::Membership(Some(Membership { group: "workers".into(), state: state.into() }));
            }
            Action::ReadHooks(_) => {
                let heartbeat = millis(HEARTBEAT_TIMEOUT);
                return Outcome::Hooks(
                    ["lastcall", "logs"]
                        .map(|name| Hook {
                            name: name.into(),
                            heartbeat,
                            global_timeout: heartbeat * 100,
                            target_arn: None,
                            abandons: false,
                        })
                        .into(),
                );
            }
            Action::ReadMetadata(topic) => return Outcome::Notices(self.metadata(node, *topic)),
            Action::ReadRetention(_) => return Outcome::Retains(false),
            Action::ReadAttached(_) => return Outcome::Attached(Vec::new()),
            Action::ReadTargets(group) => return Outcome::Targets(self.members(group.name().parse().unwrap())),
            Action::Heartbeat(_) | Action::Complete(_) if !is_held => return Outcome::Gone,
            Action::Heartbeat(_) => instance.heartbeat = now,
            Action::Complete(_) => instance.completed = Some(now),
            Action::Deregister(group, targets) => {
                targets.iter().for_each(|target| _ = instance.deregistered.entry(slot(group, target)).or_insert(now))
            }
            Action::Register(group, targets) => {
                targets.iter().for_each(|target| _ = instance.deregistered.remove(&slot(group, target)))
            }
            Action::ListQuotas(_) => return Outcome::Quotas(self.cluster.quotas()),
            Action::ListNodes(keys) => {
                return Outcome::NodeGroups(keys.clone(), scheduler::node_groups(&self.cluster, now));
            }
            Action::Report(_) | Action::RecordHistory(_) | Action::ProbeGate => {}
            other => panic!("{other:?} is not modelled"),
        }
        Outcome::Done
    }
}

pub fn is_withdrawn(world: &World, node: usize) -> bool {
    world.scenario.notices.iter().any(|(of, at, warning)| {
        *of == node && matches!(warning, Warning::Request { withdrawn_after } if at + withdrawn_after <= world.now)
    })
}
