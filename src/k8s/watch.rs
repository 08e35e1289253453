//! Keeps the planner's queries answered.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kube::Client;
use kube::api::ListParams;
use serde::de::IgnoredAny;
use tokio::sync::OnceCell;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::JoinSet;

use super::listing::Change;
use super::raw::{Raw, resource_of};
use super::{Failure, Kubernetes, facts};
use crate::model::time::{backoff, seconds};
use crate::model::{Filter, Kind, Labels, Object, Observation, Query, WorkloadKind};

/// An API server allows 100 streams a connection, and calls need some of them.
const WATCHES_A_CONNECTION: usize = 50;

pub struct Watches {
    kubernetes: Kubernetes,
    connections: Vec<Client>,
    running: Vec<Running>,
    /// Whether each API for TargetGroupBindings is served: asked once a drain, rather than once a namespace.
    served: BTreeMap<Kind, Arc<OnceCell<bool>>>,
    observations: UnboundedSender<Observation>,
}

struct Running {
    queries: Vec<Query>,
    connection: usize,
    /// Dropping it ends the watch.
    _task: JoinSet<()>,
}

impl Watches {
    pub fn new(kubernetes: Kubernetes, observations: UnboundedSender<Observation>) -> Self {
        let connections = vec![kubernetes.client.clone()];
        Self { connections, kubernetes, running: Vec::new(), served: BTreeMap::new(), observations }
    }

    /// Each watch is known by its queries.
    pub fn stop(&mut self, watches: &[Vec<Query>]) {
        self.running.retain(|watch| !watches.contains(&watch.queries));
        self.connections.truncate(self.running.iter().map(|watch| watch.connection + 1).max().unwrap_or(1));
        self.served.retain(|kind, _| !watches.iter().flatten().any(|query| query.kind == *kind));
    }

    /// The queries must be of one [`Query::shape`].
    pub fn start(&mut self, queries: Vec<Query>) {
        let Some(Query { kind, namespace, .. }) = queries.first().cloned() else { return };
        let namespace = if kind == Kind::Pause { self.kubernetes.namespace().to_owned() } else { namespace };
        let connection = self.connection_with_room();
        let feed = Feed {
            kubernetes: Kubernetes { client: self.connections[connection].clone(), ..self.kubernetes.clone() },
            is_served: self.served.entry(kind).or_default().clone(),
            kind,
            namespace,
            queries: queries.clone(),
            members: BTreeMap::new(),
            observations: self.observations.clone(),
        };
        self.running.push(Running { queries, connection, _task: JoinSet::from_iter([feed.run()]) });
    }

    fn connection_with_room(&mut self) -> usize {
        let load = |index: usize| self.running.iter().filter(|watch| watch.connection == index).count();
        (0..self.connections.len()).find(|index| load(*index) < WATCHES_A_CONNECTION).unwrap_or_else(|| {
            self.connections.push((self.kubernetes.connector)());
            self.connections.len() - 1
        })
    }
}

/// As much of the queries' filters as the API server can apply.
fn narrowed(queries: &[Query]) -> ListParams {
    let params = ListParams::default();
    match queries {
        [Query { filter: Filter::Named(name), .. }] => params.fields(&format!("metadata.name={name}")),
        // From the API server's cache: a fleet that starts together would otherwise scan every pod, once an agent.
        [Query { filter: Filter::OnNode(node), .. }] => params.fields(&format!("spec.nodeName={node}")).match_any(),
        _ => {
            let mut values: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
            for query in queries {
                let Filter::Labelled(selector) = &query.filter else { continue };
                for term in selector.required() {
                    values.entry(&term.key).or_default().extend(term.values.iter().map(String::as_str));
                }
            }
            let terms =
                values.into_iter().map(|(key, values)| format!("{key} in ({})", Vec::from_iter(values).join(",")));
            params.labels(&terms.collect::<Vec<_>>().join(","))
        }
    }
}

struct Feed {
    kubernetes: Kubernetes,
    is_served: Arc<OnceCell<bool>>,
    kind: Kind,
    namespace: String,
    queries: Vec<Query>,
    /// The indices of the queries that each object answers, by UID.
    members: BTreeMap<String, Vec<usize>>,
    observations: UnboundedSender<Observation>,
}

impl Feed {
    /// Lists afresh after any error: the end of a listing is the only sign that a watch works again.
    async fn run(mut self) {
        let mut failures = 0;
        loop {
            let began = Instant::now();
            let Err(failure) = self.follow().await else { return };
            failures = if began.elapsed() > seconds(30) { 1 } else { failures + 1 };
            // An expired version is routine.
            if failure.code != 410 {
                if failures == 2 {
                    tracing::warn!(kind = ?self.kind, error = %failure, "cannot watch Kubernetes");
                }
                self.queries
                    .iter()
                    .for_each(|query| self.send(Observation::WatchFailed(query.clone(), failure.to_string())));
            }
            tokio::time::sleep(backoff(failures + 1, seconds(5), fastrand::f64())).await;
        }
    }

    /// Ends well only for a kind that the cluster does not have.
    async fn follow(&mut self) -> Result<(), Failure> {
        let (kubernetes, kind, namespace) = (self.kubernetes.clone(), resource_of(self.kind), self.namespace.clone());
        let mut listing = vec![BTreeMap::new(); self.queries.len()];
        self.members.clear();
        let params = narrowed(&self.queries);
        let listed = if self.may_be_served().await {
            let add = |raw: Raw| {
                let (uid, object, answered) = self.sort(raw);
                answered.iter().for_each(|index| drop(listing[*index].insert(uid.clone(), object.clone())));
                self.remember(uid, answered);
            };
            match kubernetes.visit(&kind, &namespace, params, add).await {
                Err(Failure { code: 404, .. })
                    if matches!(self.kind, Kind::Binding(_) | Kind::Workload(WorkloadKind::Rollout)) =>
                {
                    None
                }
                listed => Some(listed?),
            }
        } else {
            None
        };
        for (query, objects) in self.queries.iter().zip(listing) {
            self.send(Observation::Listed(query.clone(), objects));
        }
        let Some(position) = listed else { return Ok(()) };
        let apply = |change: Change<_, _>| match change {
            Change::Set(raw) => self.update(raw),
            Change::Deleted(raw) => self.withdraw(&raw.uid(), &[]),
        };
        Err(kubernetes.follow(position, apply).await)
    }

    /// Where discovery fails, the listing tells.
    async fn may_be_served(&self) -> bool {
        let discover = async || {
            let request = http::Request::get(format!("/apis/{}", resource_of(self.kind).api_version)).body(Vec::new());
            let answer = self.kubernetes.send::<IgnoredAny>(request.map_err(kube::core::request::Error::BuildRequest));
            !matches!(answer.await, Err(Failure { code: 404, .. }))
        };
        !matches!(self.kind, Kind::Binding(_)) || *self.is_served.get_or_init(discover).await
    }

    fn update(&mut self, raw: Raw) {
        let (uid, object, answered) = self.sort(raw);
        self.withdraw(&uid, &answered);
        for index in &answered {
            self.send(Observation::Changed(self.queries[*index].clone(), uid.clone(), Some(object.clone())));
        }
        self.remember(uid, answered);
    }

    /// An object's UID, its facts, and the queries that it answers.
    fn sort(&self, raw: Raw) -> (String, Object, Vec<usize>) {
        let (uid, name, labels) = (raw.uid(), raw.name(), raw.metadata.labels.clone().unwrap_or_default());
        let object = facts::object(self.kind, raw);
        let answered = (0..self.queries.len())
            .filter(|index| answers(&self.queries[*index].filter, &name, &labels, &object))
            .collect();
        (uid, object, answered)
    }

    fn remember(&mut self, uid: String, answered: Vec<usize>) {
        if !answered.is_empty() {
            self.members.insert(uid, answered);
        }
    }

    fn withdraw(&mut self, uid: &str, except: &[usize]) {
        for index in self.members.remove(uid).into_iter().flatten().filter(|index| !except.contains(index)) {
            self.send(Observation::Changed(self.queries[index].clone(), uid.to_owned(), None));
        }
    }

    fn send(&self, observation: Observation) {
        let _ = self.observations.send(observation);
    }
}

fn answers(filter: &Filter, name: &str, labels: &Labels, object: &Object) -> bool {
    match (filter, object) {
        (Filter::All | Filter::OnNode(_), _) => true,
        (Filter::Named(wanted), _) => wanted == name,
        (Filter::Labelled(selector), _) => selector.matches(labels),
        (Filter::Selecting(labels), Object::Budget(budget)) => {
            budget.selector.as_ref().is_some_and(|by| by.matches(labels))
        }
        (Filter::Selecting(labels), Object::Service(service)) => {
            service.selector.as_ref().is_some_and(|by| by.matches(labels))
        }
        (Filter::OwnedBy(uid), Object::Pod(pod)) => pod.controller.as_ref().is_some_and(|owner| owner.uid == *uid),
        (Filter::Selecting(_) | Filter::OwnedBy(_), _) => false,
    }
}
