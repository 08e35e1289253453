//! In a world with a queue, a scale-in shows only there, and the agents' real state machines relay it to its owner.

use lastcall::fleet::relay::{Call, Errand, Event, Finding};
use lastcall::model::names::RELAYED_PREFIX;
use lastcall::model::notice::Addressed;
use lastcall::model::{Action, Observation, Outcome, QueueMessage, VISIBILITY};
use serde_json::json;

use super::cluster::time;
use super::run::{Happening, World};
use super::scenario::Service;

pub struct Message {
    body: String,
    sent: u64,
    hidden_until: u64,
    receives: u32,
    is_deleted: bool,
}

impl World<'_> {
    /// One for each of the group's two hooks.
    pub fn send_hook_messages(&mut self, node: usize) {
        for hook in ["logs", "lastcall"] {
            self.send(json!({
                "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING", "AutoScalingGroupName": "workers",
                "LifecycleHookName": hook, "EC2InstanceId": format!("i-{node}"), "Time": time(self.now),
            }));
        }
    }

    pub fn send_spot_warning(&mut self, node: usize) {
        let (kind, detail) = ("EC2 Spot Instance Interruption Warning", json!({"instance-id": format!("i-{node}")}));
        self.send(json!({"detail-type": kind, "time": time(self.now), "detail": detail}));
    }

    /// SQS delivers some messages twice.
    fn send(&mut self, body: serde_json::Value) {
        for _ in 0..1 + usize::from(self.random.u32(0..5) == 0) {
            let (body, sent) = (body.to_string(), self.now);
            self.queue.push(Message { body, sent, hidden_until: sent, receives: 0, is_deleted: false });
        }
    }

    /// Gives each visible message to one of the agents that are receiving.
    pub fn hand_out_messages(&mut self) {
        for id in 0..self.queue.len() {
            if self.queue[id].is_deleted || self.now < self.queue[id].hidden_until {
                continue;
            }
            let is_receiving =
                |node: &usize| self.agents[*node].relay.as_ref().is_some_and(|it| !it.watches.is_empty());
            let Some(node) = self.random.choice(Vec::from_iter((0..self.agents.len()).filter(is_receiving))) else {
                return;
            };
            self.queue[id].receives += 1;
            self.hide(id, VISIBILITY.as_millis() as u64);
            let Message { body, sent, receives, .. } = &self.queue[id];
            let (receipt, body) = (format!("{id}/{receives}"), body.clone());
            let message = QueueMessage { id: id.to_string(), receipt, body, sent: time(*sent), receives: *receives };
            let arrives = self.soon();
            self.at(arrives, node, Happening::ToRelay(self.agents[node].run, Event::Received(vec![message])));
        }
    }

    fn hide(&mut self, id: usize, time: u64) {
        self.queue[id].hidden_until = self.now + time;
        self.at(self.now + time, 0, Happening::Wake);
    }

    /// Only the latest receipt of a message works.
    fn message_with(&self, receipt: &str) -> Option<usize> {
        (0..self.queue.len()).find(|id| format!("{id}/{}", self.queue[*id].receives) == receipt)
    }

    /// Makes a call of the node's `run` take effect, and sends the answer.
    pub fn relay_call(&mut self, node: usize, run: u32, call: Call) {
        let is_to_aws = matches!(&call, Call::Errand(_, _, errand) if !errand.needs_kubernetes());
        let trip = self.trip(if is_to_aws { Service::AutoScaling } else { Service::Kubernetes });
        let is_whole = trip.times > 0 && !trip.is_lost;
        let answer = match call {
            Call::Hear(notice) => return self.at(self.now, node, Happening::Deliver(run, Observation::Heard(notice))),
            Call::Errand(id, to, errand) => match (trip.times > 0).then(|| self.run_errand(to, errand)) {
                Some(finding) if is_whole => Event::Found(id, finding),
                _ => Event::Failed(id, "no answer".into()),
            },
            Call::Search => {
                let nodes = (0..self.instances.len()).map(|node| (format!("i-{node}"), node.to_string()));
                Event::Searched(is_whole.then(|| nodes.collect()))
            }
            Call::Hide(receipt, time) => {
                return self.message_with(&receipt).into_iter().for_each(|id| self.hide(id, time.as_millis() as u64));
            }
            Call::Delete(number, receipt) => {
                self.message_with(&receipt).into_iter().for_each(|id| self.queue[id].is_deleted = true);
                Event::Deleted(number, true)
            }
            Call::Probe => Event::Probed { is_answered: is_whole },
            Call::ReadUptake(..) | Call::ReportNoAgent(..) | Call::Log(_) => return,
        };
        self.at(trip.answered, node, Happening::ToRelay(run, answer));
    }

    fn run_errand(&mut self, to: Addressed, errand: Errand) -> Finding {
        let owner: usize = to.instance["i-".len()..].parse().unwrap();
        let facts = Box::new(self.cluster.machines[owner].facts.clone());
        match errand {
            Errand::FindLabelled => Finding::Node(facts.agent.is_some().then_some(facts)),
            Errand::ReadNode(_) => Finding::Node(Some(facts)),
            Errand::Annotate(_) => {
                self.cluster.edit_node(owner).relayed.insert(format!("{RELAYED_PREFIX}{}", to.notice.key()), Some(to));
                Finding::Done(true)
            }
            Errand::ReadHooks(group) => {
                match (self.carry_out(owner, &Action::ReadMembership), self.carry_out(owner, &Action::ReadHooks(group)))
                {
                    (Outcome::Membership(membership), Outcome::Hooks(hooks)) => Finding::Hooks(membership, hooks),
                    other => panic!("{other:?}"),
                }
            }
            other => panic!("{other:?} is only for an instance with no working Node"),
        }
    }
}
