//! The clock, the network, and what a test can do to the fleet.

use std::collections::{BTreeMap, BTreeSet};

use lastcall::config::Config;
use lastcall::config::cli::{AgentSettings, Settings};
use lastcall::fleet::consul_sweep::{self, Sweep};
use lastcall::fleet::load_balancers;
use lastcall::fleet::relay::{self, Relay};
use lastcall::model::notice::{Cause, Notice, Source};
use lastcall::model::time::{Time, millis, seconds};
use lastcall::model::{Observation, Office, Policy, QueueMessage};
use serde_json::json;

use super::account::{Account, Message, instance, node_of};
use super::agent::Agent;
use super::api_server::ApiServer;
use crate::hosted::Hosted;

/// Agents act this often at most, so that a large fleet's events are taken in together.
const TICK: u64 = 10;
/// The same for every message to an agent, so that they arrive in order.
const LATENCY: u64 = 20;

pub fn time(at: u64) -> Time {
    Time::default() + seconds(1_900_000_000) + millis(at)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    Dies,
    Restarts,
    Hangs(u64),
    /// By the load balancers, and by Consul.
    Denied,
    AwsHangs,
    /// Its calls to Kubernetes time out.
    CutOff,
    CannotPublish,
    CannotAnnotate,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Kubernetes,
    NodeWrite,
    Publish,
    Annotate,
    Balancers,
    Consul,
    Other,
}

type Happening = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub now: u64,
    pub policy: Policy,
    pub random: fastrand::Rng,
    pub account: Account,
    pub api: ApiServer,
    /// The nodes that have entries in the catalog.
    pub consul: BTreeSet<String>,
    pub agents: Vec<Agent>,
    pub request_watchers: Vec<usize>,
    happenings: BTreeMap<(u64, u64), Happening>,
    scheduled: u64,
    due: BTreeSet<usize>,
    relays: Vec<usize>,
}

impl World {
    pub fn new(seed: u64, agents: usize, account: Account) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            now: 0,
            policy: Config::read(&Settings::default(), &AgentSettings::default(), |_| None).ok().unwrap().policy,
            account,
            api: ApiServer::new(agents),
            consul: (0..agents).map(|node| node.to_string()).chain(["another-clusters".into()]).collect(),
            agents: (0..agents).map(|node| Agent::new(node, random.u64(..), 0)).collect(),
            random,
            request_watchers: Vec::new(),
            happenings: BTreeMap::new(),
            scheduled: 0,
            due: (0..agents).collect(),
            relays: Vec::new(),
        }
    }

    pub fn run(&mut self, duration: u64) {
        let end = self.now + duration;
        while self.now < end {
            self.now += TICK;
            while let Some(entry) = self.happenings.first_entry().filter(|entry| entry.key().0 <= self.now) {
                entry.remove()(self);
            }
            self.hand_out_messages();
            for node in std::mem::take(&mut self.due) {
                let wake = self.is_running(node).then(|| self.advance(node)).flatten();
                if let Some(wake) =
                    wake.filter(|wake| self.agents[node].wake.is_none_or(|set| set <= self.now || *wake < set))
                {
                    self.agents[node].wake = Some(wake);
                    self.deliver(wake, node, self.agents[node].run, Box::new(|_| {}));
                }
            }
        }
    }

    fn is_running(&self, node: usize) -> bool {
        self.agents[node].mishap != Some(Mishap::Dies) && self.now >= self.agents[node].hangs_until
    }

    fn at(&mut self, at: u64, happening: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.happenings.insert((at, self.scheduled), Box::new(happening));
    }

    fn deliver(&mut self, at: u64, node: usize, run: u32, arrival: Happening) {
        self.at(at, move |world| match &world.agents[node] {
            agent if agent.run != run => {}
            // What waited in a socket is read only after the timers that ran out meanwhile.
            agent if agent.hangs_until > 0 && world.now < agent.hangs_until + LATENCY => {
                world.deliver(agent.hangs_until + LATENCY, node, run, arrival)
            }
            _ => {
                arrival(world);
                world.due.insert(node);
            }
        });
    }

    pub fn send(&mut self, node: usize, arrival: impl FnOnce(&mut Self) + 'static) {
        self.deliver(self.now + LATENCY, node, self.agents[node].run, Box::new(arrival));
    }

    /// A call that has been sent takes effect even if its agent has died.
    pub fn call<T: 'static>(
        &mut self,
        node: usize,
        service: Service,
        effect: impl FnOnce(&mut Self) -> T + 'static,
        answer: impl FnOnce(&mut Self, Result<T, String>) + 'static,
    ) {
        use Service::*;
        let (run, is_flaky) =
            (self.agents[node].run, service != Other && self.random.u32(0..100) < self.api.flaky_percent);
        let fails_after = match (self.agents[node].mishap, service) {
            (Some(Mishap::CutOff), Kubernetes | NodeWrite | Publish | Annotate) => Some(10_000),
            (Some(Mishap::AwsHangs), Balancers) => Some(7000),
            (Some(Mishap::Denied), Balancers | Consul)
            | (Some(Mishap::CannotPublish), Publish)
            | (Some(Mishap::CannotAnnotate), Annotate) => Some(LATENCY),
            _ => (is_flaky && self.random.bool()).then_some(LATENCY),
        };
        if let Some(wait) = fails_after {
            return self.deliver(self.now + wait, node, run, Box::new(|world| answer(world, Err("failed".into()))));
        }
        let sent = if service == NodeWrite { self.api.queue_write(self.now) } else { self.now };
        let takes = self.random.u64(1..if service == Balancers { 100 } else { 20 });
        self.at(sent + takes, move |world| {
            let result = Some(effect(world)).filter(|_| !is_flaky).ok_or("the answer was lost".to_owned());
            world.deliver(world.now + LATENCY, node, run, Box::new(|world| answer(world, result)));
        });
    }

    fn hand_out_messages(&mut self) {
        for index in 0..self.account.queue.len() {
            let receivers =
                self.relays.iter().copied().filter(|node| self.is_receiving(*node) && self.is_running(*node));
            let receivers: Vec<usize> =
                receivers.filter(|_| self.account.queue[index].hidden_until <= self.now).collect();
            let (Some(node), message) = (self.random.choice(receivers), &mut self.account.queue[index]) else {
                continue;
            };
            (message.receives, message.hidden_until) = (message.receives + 1, self.now + 15_000);
            let (id, body) = (message.id.to_string(), message.body.clone());
            let message = QueueMessage {
                receipt: format!("{id}/{}", message.receives),
                id,
                body,
                receives: message.receives,
                sent: time(message.sent),
            };
            self.send(node, move |world| world.tell_relay(node, relay::Event::Received(vec![message])));
        }
    }

    pub fn discover_first(&mut self) {
        self.send(0, |world| world.tell_member(0, load_balancers::Event::DiscoverCluster { is_repeat: false }));
        self.run(self.account.groups() as u64 * 200 + 10_000);
        assert!(self.api.publication.candidates.whole && self.leader().is_none());
        (self.account.calls, self.api.traffic) = (0, 0);
    }

    pub fn skew_clocks(&mut self) {
        self.agents.iter_mut().for_each(|agent| agent.skew = self.random.u64(0..2) * self.random.u64(0..600_000));
    }

    /// IMDS shows the notice from now on, and the agent sees it within that long.
    fn warn(&mut self, node: usize, within: u64, notice: impl FnOnce(Time) -> Notice + 'static) {
        self.account.told.insert(node, self.now);
        let at = self.now + self.random.u64(0..within);
        let hear = move |world: &mut Self| {
            let notice = notice(time(world.now + world.agents[node].skew));
            world.tell_planner(node, Observation::Heard(notice))
        };
        self.deliver(at, node, self.agents[node].run, Box::new(hear));
    }

    pub fn scale_in(&mut self, node: usize, within: u64) {
        self.account.hooks.insert(node);
        self.warn(node, within, |now| Notice::new(Cause::Termination, Source::Imds, now));
    }

    pub fn spot(&mut self, node: usize, within: u64) {
        self.warn(node, within, |now| Notice::new(Cause::Spot, Source::Imds, now).due(now + seconds(120)));
    }

    pub fn send_hook(&mut self, node: usize) {
        self.account.hooks.insert(node);
        self.account.told.insert(node, self.now);
        let body = json!({
            "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING", "AutoScalingGroupName": "workers",
            "LifecycleHookName": "lastcall", "EC2InstanceId": instance(node), "Time": time(self.now),
        });
        self.account.queue.push(Message {
            body: body.to_string(),
            sent: self.now,
            hidden_until: 0,
            receives: 0,
            id: node as u64,
        });
    }

    pub fn request(&mut self, node: usize, is_requested: bool) {
        self.account.told.entry(node).or_insert(self.now);
        self.api.edit(node).drain_requested = is_requested;
        self.show_node(node);
    }

    pub fn request_for(&mut self, node: usize, duration: u64) {
        self.request(node, true);
        self.at(self.now + duration, move |world| world.request(node, false));
    }

    pub fn befall(&mut self, node: usize, mishap: Mishap) {
        let agent = &mut self.agents[node];
        match mishap {
            Mishap::Hangs(duration) => {
                agent.hangs_until = self.now + duration;
                self.at(self.now + duration, move |world| _ = world.due.insert(node));
            }
            Mishap::Restarts if agent.mishap.is_none() => {
                let fresh = Agent::new(node, self.random.u64(..), self.now + agent.skew);
                *agent = Agent { run: agent.run + 1, skew: agent.skew, ..fresh };
                agent.relay = self
                    .relays
                    .contains(&node)
                    .then(|| Hosted::new(Relay::new(&instance(node), self.policy.clone(), 0)));
                if self.account.hooks.contains(&node) {
                    self.send(node, move |world| {
                        let notice =
                            Notice::new(Cause::Termination, Source::Imds, time(world.now + world.agents[node].skew));
                        world.tell_planner(node, Observation::Heard(notice))
                    });
                }
                self.due.insert(node);
            }
            _ => _ = agent.mishap.get_or_insert(mishap),
        }
        if mishap == Mishap::CutOff {
            // A connection that has died is noticed by its keep-alive.
            self.at(self.now + 25_000, move |world| world.show_node(node));
        }
    }

    pub fn mend(&mut self, node: usize) {
        self.agents[node].mishap = None;
        self.show_node(node);
    }

    pub fn start_relay(&mut self, node: usize) {
        self.agents[node].relay =
            Some(Hosted::new(Relay::new(&instance(node), self.policy.clone(), self.random.u64(..))));
        self.relays.push(node);
        self.due.insert(node);
    }

    pub fn start_sweep(&mut self, node: usize) {
        self.agents[node].sweep = Some(Hosted::new(Sweep::new(&instance(node), self.random.u64(..))));
        self.due.insert(node);
    }

    pub fn delete_node(&mut self, deleted: usize) {
        self.api.deleted.push(deleted);
        for node in 0..self.agents.len() {
            let Agent { sweep, mishap, .. } = &self.agents[node];
            if sweep.as_ref().is_some_and(|sweep| !sweep.watches.is_empty()) && *mishap != Some(Mishap::CutOff) {
                self.send(node, move |world| {
                    world.tell_sweep(node, consul_sweep::Event::Node { name: deleted.to_string(), exists: false })
                });
            }
        }
    }

    pub fn is_receiving(&self, node: usize) -> bool {
        self.agents[node].relay.as_ref().is_some_and(|relay| !relay.watches.is_empty())
    }

    pub fn leader(&self) -> Option<usize> {
        self.api.leases.holder(Office::LOAD_BALANCERS).map(|holder| node_of(holder))
    }

    pub fn sweeper(&self) -> Option<usize> {
        self.api.leases.holder(Office::CONSUL).map(|holder| node_of(holder))
    }

    /// The longest that any of these took from its notice to leave its last group.
    pub fn slowest_out(&self, nodes: impl Iterator<Item = usize>) -> u64 {
        nodes.map(|node| self.account.out(node).map_or(u64::MAX, |out| out - self.account.told[&node])).max().unwrap()
    }

    /// How many have finished with every load balancer confirmed.
    pub fn drained(&self) -> usize {
        let drains = self.agents.iter().filter_map(|agent| agent.books.plan.saved.drain.as_ref());
        drains.filter(|drain| drain.load_balancers_left.is_some() && drain.finished.is_some()).count()
    }
}
