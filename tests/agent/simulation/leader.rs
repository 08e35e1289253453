//! In a world with a leader, the agents' real state machines elect one and make the load balancer calls through it.

use std::collections::BTreeMap;
use std::sync::Arc;

use lastcall::fleet::load_balancers::protocol::{Publication, Request};
use lastcall::fleet::load_balancers::{AwsCall, AwsOutcome, Call, Event, Read, Watch};
use lastcall::model::time::millis;
use lastcall::model::{
    Action, GroupSummary, LeaseOutcome, Observation, Office, Outcome, Target, TargetGroup, TargetType,
};

use super::promises::{Breach, Judge, Promise, require};
use super::routes::app_of;
use super::run::{Happening, World};
use super::scenario::Service;
use crate::hosted::Leases;

/// What the agents share in Kubernetes.
#[derive(Default)]
pub struct Shared {
    leases: Leases,
    requests: BTreeMap<String, Request>,
    publication: Arc<Publication>,
}

impl World<'_> {
    /// Makes a call of the node's `run` take effect, and sends the answer.
    pub fn member_call(&mut self, node: usize, run: u32, call: Call, judge: &mut Judge) -> Result<(), Breach> {
        let trip = self.trip(if matches!(call, Call::Aws(_)) { Service::Balancers } else { Service::Kubernetes });
        let is_whole = trip.times > 0 && !trip.is_lost;
        let answer = match call {
            Call::Aws(call) => {
                let mut outcome = AwsOutcome::Throttled("Rate exceeded".into());
                for _ in 0..trip.times {
                    outcome = self.load_balancer_call(&call, judge)?;
                }
                Event::Aws(call, if trip.is_lost { AwsOutcome::Failed("timed out".into()) } else { outcome })
            }
            Call::Lease(call) => {
                let outcome = (trip.times > 0).then(|| self.shared.leases.call(Office::LOAD_BALANCERS, call));
                Event::Lease(outcome.filter(|_| is_whole).unwrap_or(LeaseOutcome::Failed("no answer".into())))
            }
            Call::Post(name, request) => {
                if trip.times > 0 {
                    let request = Some(request).filter(|request| !request.questions.is_empty());
                    self.cluster.edit_node(node).has_load_balancer_request = request.is_some();
                    self.shared.requests.remove(&name);
                    self.shared.requests.extend(request.clone().map(|request| (name.clone(), request)));
                    self.notify(Watch::Requests, || Event::Request(name.clone(), request.clone()));
                }
                Event::Posted(is_whole)
            }
            Call::Publish(publication, _) => {
                if trip.times > 0 {
                    self.shared.publication = publication.clone();
                    self.notify(Watch::Publication, || Event::Publication(publication.clone()));
                }
                Event::Published(is_whole)
            }
            other => panic!("{other:?} is not modelled"),
        };
        self.at(trip.answered, node, Happening::ToMember(run, answer));
        Ok(())
    }

    /// Takes in what the node's state machine asks for.
    pub fn start_member_calls(&mut self, node: usize, run: u32, calls: Vec<Call>, watches: Vec<Watch>) {
        for call in calls {
            let (now, soon) = (self.now, self.soon());
            match call {
                Call::Tell(_, news) => {
                    if matches!(&news, Observation::Discovered(_, found) if found.is_complete()) {
                        self.instances[node].discovered = now;
                    }
                    self.at(now, node, Happening::Deliver(run, news))
                }
                Call::Execute(_, action) => self.at(soon, node, Happening::Call(run, Box::new(action))),
                Call::Log(_) => {}
                call => self.at(soon, node, Happening::MemberCall(run, call)),
            }
        }
        for watch in watches {
            let listing = match watch {
                _ if self.scenario.is_down(Service::Kubernetes, self.now) => Event::WatchFailed(watch),
                Watch::Publication => Event::Publication(self.shared.publication.clone()),
                Watch::Requests => Event::Requests(self.shared.requests.clone()),
            };
            self.at(self.watch_arrival(node), node, Happening::ToMember(run, listing));
        }
    }

    fn notify(&mut self, watch: Watch, event: impl Fn() -> Event) {
        for node in 0..self.agents.len() {
            if self.agents[node].member.as_ref().is_some_and(|member| member.watches.contains(&watch)) {
                self.at(self.watch_arrival(node), node, Happening::ToMember(self.agents[node].run, event()));
            }
        }
    }

    fn load_balancer_call(&mut self, call: &AwsCall, judge: &mut Judge) -> Result<AwsOutcome, Breach> {
        let summary = |group: TargetGroup| {
            let holds = if app_of(&group).is_some() { TargetType::Addresses } else { TargetType::Instances };
            GroupSummary { group, vpc: None, holds, network: false }
        };
        let delays = &self.scenario.balancers;
        Ok(match call {
            AwsCall::Read(Read::List { classic }) => {
                let groups =
                    (0..delays.len()).filter(|_| !classic).map(|index| TargetGroup(format!("arn:/{index}/id")));
                AwsOutcome::Listed(groups.map(summary).collect(), 1)
            }
            AwsCall::Read(Read::Summary(group)) => AwsOutcome::Summary(Some(summary(group.clone()))),
            AwsCall::Read(Read::Delay(group)) => {
                AwsOutcome::Delay(millis(delays[group.name().parse::<usize>().unwrap()]))
            }
            AwsCall::Read(Read::Targets(group)) => match self.carry_out(0, &Action::ReadTargets(group.clone())) {
                Outcome::Targets(targets) => AwsOutcome::Targets(targets),
                other => panic!("{other:?}"),
            },
            AwsCall::Deregister(group, targets) => {
                for (target, owner) in Vec::from_iter(targets.iter().filter_map(|it| Some((it, self.owner_of(it)?)))) {
                    let has_notice = self.scenario.first_notice(owner).is_some_and(|at| at <= self.now);
                    require!(has_notice, GoodNeighbour, "{target:?} was deregistered, and its node had not asked");
                    let action = Action::Deregister(group.clone(), vec![target.clone()]);
                    judge.permit(self, owner, &action)?;
                    self.carry_out(owner, &action);
                }
                AwsOutcome::Deregistered
            }
        })
    }

    fn owner_of(&self, target: &Target) -> Option<usize> {
        let of_pod = || self.cluster.pods.iter().find(|pod| pod.facts.id.uid == target.id)?.node;
        target.id.strip_prefix("i-").map_or_else(of_pod, |node| node.parse().ok())
    }
}
