//! A model of one AWS account under its documented rate limits. It panics when a promise is broken.

use std::collections::{BTreeMap, BTreeSet};

use lastcall::fleet::load_balancers::{AwsCall, AwsOutcome, Read};
use lastcall::model::time::{millis, seconds};
use lastcall::model::{
    Action, GroupSummary, Health, Hook, Membership, Outcome, Target, TargetGroup, TargetHealth, TargetType,
};

/// Each bucket's size and its refill a second: all calls, and registrations.
const BUCKETS: [(f64, f64); 2] = [(40.0, 10.0), (20.0, 4.0)];

pub fn instance(node: usize) -> String {
    format!("i-{node:017x}")
}

pub fn node_of(instance: &str) -> usize {
    usize::from_str_radix(&instance[2..], 16).unwrap()
}

fn group(index: usize) -> TargetGroup {
    TargetGroup(format!(
        "arn:aws:elasticloadbalancing:ap-southeast-2:111122223333:targetgroup/{index:032}/0123456789abcdef"
    ))
}

fn index_of(group: &TargetGroup) -> usize {
    group.name().parse().unwrap()
}

pub struct Message {
    pub body: String,
    pub sent: u64,
    pub hidden_until: u64,
    pub receives: u32,
    pub id: u64,
}

#[derive(Default)]
pub struct Account {
    nodes: usize,
    /// The first groups hold every node.
    used: usize,
    delay: u64,
    has_own_ports: bool,
    /// When each group's targets were last read.
    read: Vec<u64>,
    listed: u64,
    /// By node and group.
    pub deregistered: BTreeMap<(usize, usize), u64>,
    /// AWS refuses any call that names these nodes.
    pub invalid: BTreeSet<usize>,
    /// When each node was told to leave, unless it has since been registered again.
    pub told: BTreeMap<usize, u64>,
    pub hooks: BTreeSet<usize>,
    pub completed: BTreeMap<usize, u64>,
    pub drained_without_node: Vec<usize>,
    pub queue: Vec<Message>,
    pub calls: u32,
    pub throttled: u32,
    spent: [f64; 2],
    refilled: u64,
    /// By second.
    pub auto_scaling_reads: BTreeMap<u64, u32>,
    /// The groups that a node has registered with again, since it was last told to leave.
    pub rejoined: BTreeSet<(usize, usize)>,
}

impl Account {
    pub fn new(groups: usize, used: usize, nodes: usize, delay: u64) -> Self {
        Self { nodes, used, delay, read: vec![0; groups], ..Self::default() }
    }

    pub fn groups(&self) -> usize {
        self.read.len()
    }

    pub fn give_each_node_its_own_port(&mut self) {
        self.has_own_ports = true;
    }

    pub fn deregister_by_auto_scaling(&mut self, node: usize, now: u64) {
        self.deregistered.extend((0..self.used).map(|group| ((node, group), now)));
    }

    pub fn is_registered(&self, node: usize) -> bool {
        (0..self.used).all(|group| !self.deregistered.contains_key(&(node, group)))
    }

    /// When it left the last of its groups.
    pub fn out(&self, node: usize) -> Option<u64> {
        (0..self.used).try_fold(0, |last, group| Some(last.max(*self.deregistered.get(&(node, group))?)))
    }

    fn admit(&mut self, buckets: usize, now: u64) -> bool {
        let passed = (now - std::mem::replace(&mut self.refilled, now)) as f64 / 1000.0;
        self.spent.iter_mut().zip(BUCKETS).for_each(|(spent, (_, rate))| *spent = (*spent - passed * rate).max(0.0));
        let has_room = (0..buckets).all(|bucket| self.spent[bucket] + 1.0 <= BUCKETS[bucket].0);
        (0..buckets).filter(|_| has_room).for_each(|bucket| self.spent[bucket] += 1.0);
        (self.calls, self.throttled) = (self.calls + 1, self.throttled + u32::from(!has_room));
        has_room
    }

    pub fn call(&mut self, call: &AwsCall, now: u64) -> AwsOutcome {
        if !self.admit(if matches!(call, AwsCall::Read(_)) { 1 } else { 2 }, now) {
            return AwsOutcome::Throttled("Rate exceeded".into());
        }
        match call {
            AwsCall::Read(Read::List { classic: true }) => AwsOutcome::Listed(Vec::new(), 1),
            AwsCall::Read(Read::List { .. }) => {
                self.listed = now;
                let summary = |index| GroupSummary {
                    group: group(index),
                    vpc: None,
                    holds: TargetType::Instances,
                    network: false,
                };
                AwsOutcome::Listed((0..self.groups()).map(summary).collect(), 1)
            }
            AwsCall::Read(Read::Targets(group)) => {
                self.read[index_of(group)] = now;
                AwsOutcome::Targets(self.members(index_of(group), now))
            }
            AwsCall::Read(Read::Delay(_)) => AwsOutcome::Delay(millis(self.delay)),
            AwsCall::Read(Read::Summary(_)) => AwsOutcome::Summary(None),
            AwsCall::Deregister(_, targets)
                if targets.iter().any(|target| self.invalid.contains(&node_of(&target.id))) =>
            {
                AwsOutcome::InvalidTarget
            }
            AwsCall::Deregister(group, targets) => {
                for place in targets.iter().map(|target| (node_of(&target.id), index_of(group))) {
                    assert!(self.told.contains_key(&place.0), "{place:?} was deregistered and had not asked");
                    assert!(!self.rejoined.contains(&place), "{place:?} was deregistered after it had rejoined");
                    self.deregistered.entry(place).or_insert(now);
                }
                AwsOutcome::Deregistered
            }
        }
    }

    fn members(&self, group: usize, now: u64) -> Vec<TargetHealth> {
        let member = |node: usize| {
            let health = match self.deregistered.get(&(node, group)) {
                Some(at) if now >= at + self.delay => return None,
                Some(_) => Health::Draining,
                None => Health::Serving,
            };
            let port = Some(30000 + if self.has_own_ports { node as i32 } else { 0 });
            Some(TargetHealth { target: Target { id: instance(node), port, ..Target::default() }, health })
        };
        (0..if group < self.used { self.nodes } else { 0 }).filter_map(member).collect()
    }

    /// `None` for a call that is not to AWS.
    pub fn carry_out(&mut self, node: usize, action: &Action, now: u64) -> Option<Result<Outcome, String>> {
        if matches!(action, Action::ReadMembership | Action::ReadHooks(_) | Action::ReadAttached(_)) {
            *self.auto_scaling_reads.entry(now / 1000).or_default() += 1;
        }
        Some(Ok(match action {
            Action::ReadMembership => Outcome::Membership(Some(self.membership(node))),
            Action::ReadHooks(_) => Outcome::Hooks(termination_hooks()),
            Action::ReadRetention(_) => Outcome::Retains(false),
            Action::ReadAttached(_) => Outcome::Attached(Vec::new()),
            Action::Heartbeat(_) => Outcome::Done,
            Action::Register(..) if !self.admit(2, now) => return Some(Err("Rate exceeded".into())),
            Action::Register(group, _) => {
                self.deregistered.remove(&(node, index_of(group)));
                self.rejoined.insert((node, index_of(group)));
                Outcome::Done
            }
            Action::Complete(_) => {
                assert!(
                    self.out(node).is_some_and(|out| now >= out + self.delay),
                    "node {node} completed before its delay had run"
                );
                let stalest = self.read.iter().chain([&self.listed]).min();
                assert!(stalest >= self.told.get(&node), "node {node} completed before every group had been read");
                self.completed.insert(node, now);
                Outcome::Done
            }
            _ => return None,
        }))
    }

    pub fn membership(&self, node: usize) -> Membership {
        let state = if self.hooks.contains(&node) { "Terminating:Wait" } else { "InService" };
        Membership { group: "workers".into(), state: state.into() }
    }
}

pub fn termination_hooks() -> Vec<Hook> {
    let (heartbeat, global_timeout) = (seconds(300), seconds(30_000));
    vec![Hook { name: "lastcall".into(), heartbeat, global_timeout, target_arn: None, abandons: false }]
}
