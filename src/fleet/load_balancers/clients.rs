//! The drains that run in this process, and their calls. That is the agent's own, and those of instances with no Node.

use std::collections::BTreeMap;
use std::time::Duration;

use super::protocol::{OWN_INSTANCE, Question, QuestionId, Reply, Search};
use crate::fleet::Clock;
use crate::model::time::{Time, seconds};
use crate::model::{Action, Discovered, Instance, Observation, Outcome, Target};
use crate::plan::DiscoveryRequest;

/// A call that has waited this long to be made fails, so that its drain can say so or fall back.
const LONGEST_WAIT: Duration = seconds(60);

pub type ClientId = u64;

#[derive(Clone, Debug)]
pub enum Order {
    Join(Instance),
    Leave,
    Situation(Situation),
    /// In place of any that is under way.
    Discover(Option<DiscoveryRequest>),
    /// With the other instances whose health it may need.
    Call(Box<Action>, Vec<String>),
    /// Its deregistrations that have not been made are no longer wanted.
    Withdraw,
    /// The same for its registrations.
    LeaveAgain,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Situation {
    /// The Node's name once it has been read, and whether there is a request on it.
    pub node: Option<(String, bool)>,
    /// It drains, and its instance is not about to go.
    pub can_lead: bool,
    pub has_hook: bool,
}

/// Whether a call is one that the fleet shares or paces.
pub fn is_for_fleet(action: &Action) -> bool {
    use Action::*;
    matches!(action, ReadTargets(_) | ReadDelay(_) | ReadGroup(_) | Deregister(..) | Register(..))
        || matches!(action, ReadMembership | ReadHooks(_) | ReadAttached(_) | ReadRetention(_))
}

pub struct Client {
    pub instance: Instance,
    pub situation: Situation,
    pub told_draining: u32,
}

pub struct Open {
    client: ClientId,
    pub question: Question,
    origin: Origin,
    /// This agent makes the calls for it, whoever leads.
    pub is_local: bool,
}

enum Origin {
    Call(Action, Time),
    /// As asked for at that time, with what the drain has been told.
    Discovery(Time, Option<Discovered>),
}

#[derive(Default)]
pub struct Clients {
    pub all: BTreeMap<ClientId, Client>,
    pub open: BTreeMap<QuestionId, Open>,
    /// The calls that a drain makes itself, once the rate limit allows.
    pub held: Vec<(ClientId, Action)>,
    pub news: Vec<(ClientId, Observation)>,
}

impl Clients {
    /// A question that the order brings gets `id`.
    pub fn take(&mut self, client: ClientId, order: Order, id: QuestionId, now: Time) {
        match order {
            Order::Join(instance) => {
                self.all.insert(client, Client { instance, situation: Situation::default(), told_draining: 1 });
            }
            Order::Leave => {
                self.all.remove(&client);
                self.open.retain(|_, open| open.client != client);
                self.held.retain(|(of, _)| *of != client);
            }
            Order::Situation(situation) => drop(self.all.entry(client).and_modify(|known| known.situation = situation)),
            Order::Discover(request) => self.discover(client, request, id),
            Order::Call(action, others) => self.call(client, *action, others, id, now),
            Order::LeaveAgain => {
                let held =
                    self.held.extract_if(.., |(of, action)| *of == client && matches!(action, Action::Register(..)));
                let refuse =
                    |action: Action| Observation::Answered(Box::new(action), Err("the node is leaving again".into()));
                self.news.extend(held.map(|(client, action)| (client, refuse(action))));
            }
            Order::Withdraw => {
                self.fail(|open| open.client == client && open.question.is_deregistration(), "the drain was withdrawn")
            }
        }
    }

    fn discover(&mut self, client: ClientId, request: Option<DiscoveryRequest>, id: QuestionId) {
        let is_earlier =
            |_: &QuestionId, open: &mut Open| open.client == client && matches!(open.origin, Origin::Discovery(..));
        let earlier = self.open.extract_if(.., is_earlier).last();
        let (Some(DiscoveryRequest { asked, attached }), Some(Client { instance, .. })) =
            (request, self.all.get(&client))
        else {
            return;
        };
        let (addresses, instance) = (instance.addresses.clone(), instance.id.clone());
        let search = Search { instance, addresses, attached, is_first: false };
        let question = Question::Discover(Box::new(search));
        match earlier.filter(|(_, open)| matches!(open.origin, Origin::Discovery(of, _) if of == asked)) {
            Some((id, open)) => self.open.insert(id, Open { question, ..open }),
            None => {
                self.open.insert(id, Open { client, question, origin: Origin::Discovery(asked, None), is_local: false })
            }
        };
    }

    fn call(&mut self, client: ClientId, action: Action, others: Vec<String>, id: QuestionId, now: Time) {
        let own = self.all.get(&client).map(|client| client.instance.id.clone());
        let question = match action.clone() {
            Action::ReadTargets(group) => Question::Targets(group, own.into_iter().chain(others).collect()),
            Action::ReadDelay(group) => Question::Delay(group),
            Action::ReadGroup(group) => Question::Summary(group),
            Action::Deregister(group, targets) => Question::Deregister(group, targets),
            _ => return self.held.push((client, action)),
        };
        self.open.insert(id, Open { client, question, origin: Origin::Call(action, now), is_local: false });
    }

    pub fn time_out(&mut self, clock: &Clock) {
        let is_late = |open: &Open| matches!(open.origin, Origin::Call(_, made) if clock.reached(made + LONGEST_WAIT));
        self.fail(is_late, "the account's rate limit left no room for the call");
    }

    fn fail(&mut self, is_chosen: impl Fn(&Open) -> bool, error: &str) {
        let chosen: Vec<QuestionId> = self.open.iter().filter(|(_, open)| is_chosen(open)).map(|(id, _)| *id).collect();
        chosen.into_iter().for_each(|id| self.answer(id, &Reply::Failed(error.to_owned())));
    }

    /// Passes a reply on to the drain that asked.
    pub fn answer(&mut self, id: QuestionId, reply: &Reply) {
        let Some(Open { client, origin, .. }) = self.open.get_mut(&id) else { return };
        let Some(Client { instance, .. }) = self.all.get(client) else { return };
        let restore = |target: &mut Target| {
            if target.id == OWN_INSTANCE {
                target.id.clone_from(&instance.id);
            }
        };
        let result = match (reply.clone(), &mut *origin) {
            (Reply::Found(mut found), Origin::Discovery(asked, told)) => {
                found.so_far.targets.iter_mut().for_each(|found| restore(&mut found.target));
                if told.replace(found.so_far.clone()).as_ref() != Some(&found.so_far) {
                    self.news.push((*client, Observation::Discovered(*asked, found.so_far)));
                }
                None
            }
            (Reply::Pending | Reply::Found(_), _) | (_, Origin::Discovery(..)) => return,
            (Reply::Targets(mut listed), _) => {
                listed.iter_mut().for_each(|listed| restore(&mut listed.target));
                Some(Ok(Outcome::Targets(listed)))
            }
            (Reply::DelaySeconds(delay), _) => Some(Ok(Outcome::Delay(seconds(delay)))),
            (Reply::Summary(summary), _) => Some(Ok(Outcome::GroupSummary(summary))),
            (Reply::Done, _) => Some(Ok(Outcome::Done)),
            (Reply::Failed(error), _) => Some(Err(error)),
        };
        if let (Some(result), Origin::Call(action, _)) = (result, origin) {
            self.news.push((*client, Observation::Answered(Box::new(action.clone()), result)));
        }
        if reply.is_final() {
            self.open.remove(&id);
        }
    }

    pub fn searches(&self) -> Vec<QuestionId> {
        self.open.iter().filter(|(_, open)| matches!(open.origin, Origin::Discovery(..))).map(|(id, _)| *id).collect()
    }
}
