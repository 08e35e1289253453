//! One agent: its planner and its state machines, and what their calls do in the world.

use std::collections::BTreeSet;
use std::sync::Arc;

use lastcall::agent::bookkeeping::Bookkeeping;
use lastcall::fleet::consul_sweep::{self as sweep, Sweep};
use lastcall::fleet::load_balancers::{self as balancers, AwsOutcome, Member, Order, Scope, Watch};
use lastcall::fleet::relay::{self, Errand, Finding, Relay};
use lastcall::model::names::RELAYED_PREFIX;
use lastcall::model::notice::Addressed;
use lastcall::model::time::Time;
use lastcall::model::{
    Action, ConsulListing, GroupFacts, Instance, Kind, LeaseOutcome, NodeIdentity, Observation, Office, Query,
    ServiceInstance,
};
use lastcall::plan::plan;

use super::account::{instance, node_of, termination_hooks};
use super::world::{Mishap, Service, World, time};
use crate::hosted::Hosted;

pub struct Agent {
    /// What was sent to an earlier run dies with it.
    pub run: u32,
    pub mishap: Option<Mishap>,
    pub hangs_until: u64,
    /// How far ahead its wall clock is.
    pub skew: u64,
    pub wake: Option<u64>,
    pub books: Bookkeeping,
    pub has_news: bool,
    pub member: Hosted<Member>,
    pub relay: Option<Hosted<Relay>>,
    pub sweep: Option<Hosted<Sweep>>,
}

impl Agent {
    pub fn new(node: usize, seed: u64, now: u64) -> Self {
        let instance = Instance { id: instance(node), ..Instance::default() };
        let mut member = Hosted::new(Member::new(&instance.id, Scope::default(), true, seed));
        member.observe(balancers::Event::Order(0, Order::Join(instance.clone())), steady(node, now));
        let books = Bookkeeping::new(instance, NodeIdentity::Named(node.to_string()), false, time(now), 0.5);
        Self {
            run: 0,
            mishap: None,
            hangs_until: 0,
            skew: 0,
            wake: None,
            books,
            has_news: true,
            member,
            relay: None,
            sweep: None,
        }
    }
}

/// No two agents' monotonic clocks agree.
fn steady(node: usize, now: u64) -> Time {
    time(now + node as u64 * 7_777_777)
}

impl World {
    pub fn tell_planner(&mut self, node: usize, news: Observation) {
        let (chance, agent) = (self.random.f64(), &mut self.agents[node]);
        agent.books.observe(news, time(self.now + agent.skew), chance);
        agent.has_news = true;
    }

    pub fn tell_member(&mut self, node: usize, event: balancers::Event) {
        self.agents[node].member.observe(event, steady(node, self.now));
    }

    pub fn tell_relay(&mut self, node: usize, event: relay::Event) {
        self.agents[node].relay.as_mut().unwrap().observe(event, steady(node, self.now));
    }

    pub fn tell_sweep(&mut self, node: usize, event: sweep::Event) {
        self.agents[node].sweep.as_mut().unwrap().observe(event, steady(node, self.now));
    }

    /// Returns when it next has to.
    pub fn advance(&mut self, node: usize) -> Option<u64> {
        let (now, wall) = (steady(node, self.now), time(self.now + self.agents[node].skew));
        self.plan(node, wall);
        let (calls, watches) = self.agents[node].member.advance(now, wall);
        calls.into_iter().for_each(|call| self.member_call(node, call));
        watches.into_iter().for_each(|watch| self.member_watch(node, watch));
        let (calls, _) = self.agents[node].relay.as_mut().map(|relay| relay.advance(now, wall)).unwrap_or_default();
        calls.into_iter().for_each(|call| self.relay_call(node, call));
        let (calls, watches) =
            self.agents[node].sweep.as_mut().map(|sweep| sweep.advance(now, wall)).unwrap_or_default();
        calls.into_iter().for_each(|call| self.sweep_call(node, call));
        if !watches.is_empty() {
            let names = |world: &mut World| {
                (0..world.api.nodes.len())
                    .filter(|node| !world.api.deleted.contains(node))
                    .map(|node| node.to_string())
                    .collect()
            };
            self.call(node, Service::Kubernetes, names, move |world, names| {
                world.tell_sweep(node, names.map_or_else(sweep::Event::WatchFailed, sweep::Event::Nodes))
            });
        }
        let Agent { books, member, relay, sweep, has_news, .. } = &self.agents[node];
        let machines =
            [member.wake, relay.as_ref().and_then(|relay| relay.wake), sweep.as_ref().and_then(|sweep| sweep.wake)];
        let pauses = machines.into_iter().flatten().map(|wake| wake.since(now));
        let pauses = pauses.chain(books.plan.wake.map(|wake| wake.since(wall))).chain(has_news.then(Default::default));
        pauses.min().map(|pause| self.now + pause.as_millis() as u64 + 1)
    }

    fn plan(&mut self, node: usize, wall: Time) {
        let Agent { books, has_news, .. } = &mut self.agents[node];
        if !std::mem::take(has_news) && books.plan.wake.is_none_or(|wake| wall < wake) {
            return;
        }
        let could_not_read = books.cannot_read_node();
        let work = books.adopt(plan(&self.policy, &books.picture, &books.plan.saved, wall), wall);
        if self.agents[node].relay.is_some() {
            self.tell_relay(node, relay::Event::Watching { is_failing: could_not_read });
        }
        for query in work.watches_to_start.into_iter().flatten() {
            match query.kind {
                Kind::Node => self.show_node(node),
                _ => self
                    .send(node, move |world| world.tell_planner(node, Observation::Listed(query, Default::default()))),
            }
        }
        work.orders.into_iter().for_each(|order| self.tell_member(node, balancers::Event::Order(0, order)));
        work.calls.into_iter().for_each(|action| self.execute(node, action));
    }

    pub fn show_node(&mut self, node: usize) {
        let (query, facts) = (Query::node(&node.to_string()), self.api.nodes[node].clone());
        let news = match self.agents[node].mishap {
            Some(Mishap::CutOff) => Observation::WatchFailed(query, "no answer".into()),
            _ => Observation::Listed(query, [(String::new(), facts.into())].into()),
        };
        self.send(node, move |world| world.tell_planner(node, news));
    }

    fn execute(&mut self, node: usize, action: Action) {
        let service = match action {
            Action::UpdateNode(_) | Action::SetCondition { .. } => Service::NodeWrite,
            Action::CountPods(_) | Action::ProbeGate => Service::Kubernetes,
            Action::Register(..) => Service::Balancers,
            _ => Service::Other,
        };
        let sent = action.clone();
        let carry_out = move |world: &mut World| {
            let result = world.account.carry_out(node, &sent, world.now);
            let result = result.unwrap_or_else(|| Ok(world.api.carry_out(node, &sent)));
            if service == Service::NodeWrite {
                world.show_node(node);
            }
            result
        };
        self.call(node, service, carry_out, move |world, result| {
            world.tell_planner(node, Observation::Answered(Box::new(action), result.flatten()))
        });
    }

    fn member_call(&mut self, node: usize, call: balancers::Call) {
        use balancers::{Call, Event};
        match call {
            Call::Tell(_, news) => self.tell_planner(node, news),
            Call::Execute(_, action) => self.execute(node, action),
            Call::Aws(call) => {
                let sent = call.clone();
                self.call(
                    node,
                    Service::Balancers,
                    move |world| world.account.call(&sent, world.now),
                    move |world, outcome| {
                        world.tell_member(node, Event::Aws(call, outcome.unwrap_or_else(AwsOutcome::Failed)))
                    },
                )
            }
            Call::Lease(call) => self.call(
                node,
                Service::Kubernetes,
                |world| world.api.leases.call(Office::LOAD_BALANCERS, call),
                move |world, outcome| {
                    world.tell_member(node, Event::Lease(outcome.unwrap_or_else(LeaseOutcome::Failed)))
                },
            ),
            Call::Post(name, request) => {
                let post = move |world: &mut World| {
                    let request = Some(request).filter(|request| !request.questions.is_empty());
                    (world.api.edit(node).has_load_balancer_request, world.api.posts) =
                        (request.is_some(), world.api.posts + 1);
                    world.api.requests.remove(&name);
                    world.api.requests.extend(request.clone().map(|request| (name.clone(), request)));
                    world.show_node(node);
                    for leader in world.request_watchers.clone() {
                        world.notify(leader, Watch::Requests, Event::Request(name.clone(), request.clone()));
                    }
                };
                self.call(node, Service::NodeWrite, post, move |world, posted| {
                    world.tell_member(node, Event::Posted(posted.is_ok()))
                })
            }
            Call::Publish(publication, _) => {
                let publish = move |world: &mut World| {
                    let text = serde_json::to_string(&publication).unwrap();
                    (world.api.publication, world.api.largest_publication) =
                        (serde_json::from_str(&text).unwrap(), world.api.largest_publication.max(text.len()));
                    for watcher in 0..world.agents.len() {
                        let is_sent = world.notify(
                            watcher,
                            Watch::Publication,
                            Event::Publication(Arc::clone(&world.api.publication)),
                        );
                        world.api.traffic += text.len() * usize::from(is_sent);
                    }
                };
                self.call(node, Service::Publish, publish, move |world, posted| {
                    world.tell_member(node, Event::Published(posted.is_ok()))
                })
            }
            Call::ListCluster => {
                self.send(node, move |world| world.tell_member(node, Event::Cluster(vec![instance(node)])))
            }
            Call::Log(change) if std::env::var_os("FLEET_TRACE").is_some() => {
                println!("{:7} node {node}: {change:?}", self.now)
            }
            Call::Log(_) => {}
        }
    }

    fn notify(&mut self, node: usize, watch: Watch, event: balancers::Event) -> bool {
        let is_watching =
            self.agents[node].member.watches.contains(&watch) && self.agents[node].mishap != Some(Mishap::CutOff);
        if is_watching {
            self.send(node, move |world| world.tell_member(node, event));
        }
        is_watching
    }

    fn member_watch(&mut self, node: usize, watch: Watch) {
        use balancers::Event;
        let watchers: BTreeSet<usize> = self.request_watchers.iter().copied().chain([node]).collect();
        self.request_watchers =
            watchers.into_iter().filter(|of| self.agents[*of].member.watches.contains(&Watch::Requests)).collect();
        let list = move |world: &mut World| match watch {
            Watch::Publication => Event::Publication(world.api.publication.clone()),
            Watch::Requests => Event::Requests(world.api.requests.clone()),
        };
        self.call(node, Service::Kubernetes, list, move |world, listed| {
            world.tell_member(node, listed.unwrap_or(Event::WatchFailed(watch)))
        });
    }

    fn relay_call(&mut self, node: usize, call: relay::Call) {
        use relay::{Call, Event};
        let find = |world: &World, receipt: &str| {
            world.account.queue.iter().position(|message| format!("{}/{}", message.id, message.receives) == receipt)
        };
        match call {
            Call::Hear(notice) => self.tell_planner(node, Observation::Heard(notice)),
            Call::Errand(id, to, errand) => {
                let service = match errand {
                    Errand::Annotate(_) => Service::Annotate,
                    _ if errand.needs_kubernetes() => Service::Kubernetes,
                    _ => Service::Other,
                };
                self.call(
                    node,
                    service,
                    move |world| world.run_errand(to, errand),
                    move |world, found| {
                        world.tell_relay(
                            node,
                            found.map_or_else(|error| Event::Failed(id, error), |found| Event::Found(id, found)),
                        )
                    },
                )
            }
            Call::Search => {
                let list = |world: &mut World| {
                    (0..world.api.nodes.len()).map(|node| (instance(node), node.to_string())).collect()
                };
                self.call(node, Service::Kubernetes, list, move |world, nodes| {
                    world.tell_relay(node, Event::Searched(nodes.ok()))
                })
            }
            Call::Hide(receipt, time) => find(self, &receipt)
                .into_iter()
                .for_each(|index| self.account.queue[index].hidden_until = self.now + time.as_millis() as u64),
            Call::Delete(number, receipt) => {
                find(self, &receipt).into_iter().for_each(|index| drop(self.account.queue.remove(index)));
                self.send(node, move |world| world.tell_relay(node, Event::Deleted(number, true)))
            }
            Call::Probe => self.call(
                node,
                Service::Kubernetes,
                |_| (),
                move |world, read| world.tell_relay(node, Event::Probed { is_answered: read.is_ok() }),
            ),
            Call::ReadUptake(..) | Call::ReportNoAgent(..) | Call::Log(_) => {}
        }
    }

    fn run_errand(&mut self, to: Addressed, errand: Errand) -> Finding {
        let owner = node_of(&to.instance);
        match errand {
            Errand::FindLabelled | Errand::ReadNode(_) => {
                Finding::Node(self.api.nodes.get(owner).cloned().map(Box::new))
            }
            Errand::Annotate(_) => {
                self.api.edit(owner).relayed.insert(format!("{RELAYED_PREFIX}{}", to.notice.key()), Some(to));
                self.show_node(owner);
                Finding::Done(true)
            }
            Errand::ReadHooks(_) => Finding::Hooks(Some(self.account.membership(owner)), termination_hooks()),
            Errand::ReadGroups(_) => Finding::Groups {
                theirs: GroupFacts { instances: [instance(0)].into(), ..GroupFacts::default() },
                own: GroupFacts::default(),
            },
            Errand::Heartbeat(_) => Finding::Done(true),
            Errand::Drain => {
                self.account.drained_without_node.push(owner);
                Finding::Done(true)
            }
        }
    }

    fn sweep_call(&mut self, node: usize, call: sweep::Call) {
        use sweep::{Call, Event};
        let about = |name: String| {
            move |world: &mut World, event: Result<Event, String>| {
                world.tell_sweep(node, event.unwrap_or_else(|error| Event::Failed(name, error)))
            }
        };
        match call {
            Call::Lease(call) => self.call(
                node,
                Service::Kubernetes,
                |world| world.api.leases.call(Office::CONSUL, call),
                move |world, outcome| {
                    world.tell_sweep(node, Event::Lease(outcome.unwrap_or_else(LeaseOutcome::Failed)))
                },
            ),
            Call::Recall => self.call(
                node,
                Service::Kubernetes,
                |world| world.api.consul_nodes.clone(),
                move |world, known| world.tell_sweep(node, Event::Recalled(known)),
            ),
            Call::Save(known) => self.call(
                node,
                Service::Kubernetes,
                |world| world.api.consul_nodes = known,
                move |world, saved| world.tell_sweep(node, Event::Saved(saved)),
            ),
            Call::List(name) => {
                let answer = about(name.clone());
                let list = |world: &mut World| {
                    let entries = Vec::from_iter(world.consul.contains(&name).then(ServiceInstance::default));
                    Event::Listed(name, ConsulListing { entries, ..ConsulListing::default() })
                };
                self.call(node, Service::Consul, list, answer)
            }
            Call::CheckNode(name) => {
                let (answer, index) = (about(name.clone()), name.parse().unwrap());
                self.call(
                    node,
                    Service::Kubernetes,
                    move |world| Event::Checked(name, !world.api.deleted.contains(&index)),
                    answer,
                )
            }
            Call::Change(name, _) => {
                let answer = about(name.clone());
                self.call(
                    node,
                    Service::Consul,
                    |world| Event::Changed(world.consul.take(&name).unwrap_or(name)),
                    answer,
                )
            }
            Call::Warn(..) => {}
        }
    }
}
