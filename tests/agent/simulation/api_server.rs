//! A model of the API server: the writes that it takes, and what its watches show.

use std::collections::BTreeMap;

use lastcall::model::time::seconds;
use lastcall::model::{
    Amount, Binding, BindingApi, Budget, Endpoints, Filter, Kind, NodeChange, Object, Outcome, Pod, PodChange, Query,
    Selector, Service, Workload, WorkloadKind, names,
};

use super::cluster::{Cluster, selector, time};
use super::routes::group_of;
use super::scenario::{AppKind, Exposure};

/// The app's own pods, without the one that only looks like them.
fn servers(app: usize) -> Selector {
    Selector::equal([("app".to_owned(), app.to_string()), ("role".to_owned(), "server".to_owned())])
}

impl Cluster {
    pub fn change_pod(&mut self, index: usize, change: &PodChange, now: u64) -> Outcome {
        let (app, before) = (self.pods[index].app, self.pods[index].facts.clone());
        let controller = self.controller(app);
        match change {
            PodChange::Evict { version: Some(version), .. } if *version != before.version => return Outcome::Conflict,
            PodChange::ClearRequest => {
                self.edit(index).request = None;
                return Outcome::Written(self.version);
            }
            PodChange::Evict { .. } | PodChange::TryEviction { .. } if !self.may_evict(&self.pods[index]) => {
                return Outcome::Refused;
            }
            PodChange::TryEviction { .. } => return Outcome::Done,
            PodChange::SetNotReady { version } | PodChange::SetReady { version, .. } if *version != before.version => {
                return Outcome::Conflict;
            }
            PodChange::SetNotReady { .. } => {
                (self.pods[index].set_not_ready_at, self.edit(index).is_set_not_ready) = (Some(now), true);
                return Outcome::Written(self.version);
            }
            PodChange::SetReady { .. } => {
                self.set_ready(index);
                return Outcome::Written(self.version);
            }
            PodChange::SetDisruptionTarget | PodChange::EndGrace => {
                if *change == PodChange::EndGrace {
                    self.pods[index].gone_at = self.pods[index].gone_at.min(Some(now + 1000));
                }
                return Outcome::Written(self.edit(index).version);
            }
            PodChange::Evict { .. } | PodChange::Delete { .. } => {
                let grace = match change {
                    PodChange::Evict { grace, .. } => *grace,
                    PodChange::Delete { grace } => Some(*grace),
                    _ => None,
                };
                self.stop(index, grace, now);
                self.edit(index).evicted = matches!(change, PodChange::Evict { .. }).then(|| time(now));
                return Outcome::Done;
            }
            PodChange::Reattach(_) => self.wake_controller(app, true),
            _ => {}
        }
        let pod = self.edit(index);
        pod.mark = match change {
            PodChange::Mark(expiry) => Some(*expiry),
            PodChange::Reattach(_) => pod.mark,
            _ => None,
        };
        match change {
            PodChange::Detach(detachment) => {
                (pod.detachment, pod.detached, pod.controller) = (Some(detachment.clone()), true, None)
            }
            PodChange::Reattach(_) => (pod.detached, pod.controller) = (false, controller),
            PodChange::ClearDetachment(_) => pod.detachment = None,
            _ => {}
        }
        Outcome::Written(self.version)
    }

    pub fn change_node(&mut self, index: usize, change: &NodeChange, now: u64) -> Outcome {
        if change.version != self.machines[index].facts.version {
            return Outcome::Conflict;
        }
        if let Some(cordon) = change.cordon {
            self.machines[index].cordoned_at = cordon.then_some(now);
        }
        let node = self.edit_node(index);
        node.cordoned = change.cordon.unwrap_or(node.cordoned);
        node.excluded = change.labels.get(names::EXCLUSION_LABEL).map_or(node.excluded, Option::is_some);
        node.agent = change.labels.get(names::INSTANCE_LABEL).unwrap_or(&node.agent).clone();
        node.relayed.retain(|name, _| !change.annotations.contains_key(name));
        if let Some(text) = change.annotations.get(names::SAVED_STATE) {
            node.saved = text.as_ref().map(|text| serde_json::from_str(text).unwrap());
        }
        Outcome::Written(self.version)
    }

    pub fn answer(&self, query: &Query) -> BTreeMap<String, Object> {
        let pods = |keep: &dyn Fn(&Pod) -> bool| {
            self.pods
                .iter()
                .filter(|pod| keep(&pod.facts))
                .map(|pod| (pod.facts.id.uid.clone(), Object::Pod(pod.facts.clone())))
                .collect()
        };
        let one = |object: Object| BTreeMap::from([(String::new(), object)]);
        match (query.kind, &query.filter) {
            (Kind::Node, Filter::Named(name)) => {
                one(self.machines[name.parse::<usize>().unwrap()].facts.clone().into())
            }
            (Kind::Pod, Filter::OnNode(node)) => pods(&|pod| pod.node.as_ref() == Some(node)),
            (Kind::Pod, Filter::Labelled(selector)) => {
                let mut all: BTreeMap<_, _> = pods(&|pod| selector.matches(&pod.labels));
                let lookalikes = self.lookalikes.iter().filter(|pod| selector.matches(&pod.labels));
                all.extend(lookalikes.map(|pod| (pod.id.uid.clone(), Object::Pod(pod.clone()))));
                all
            }
            (Kind::Service, Filter::Selecting(labels)) => {
                let app: usize = labels["app"].parse().unwrap();
                let local_ports = match self.apps[app].exposure {
                    Exposure::Service | Exposure::Target { .. } | Exposure::Consul { .. } => Vec::new(),
                    Exposure::LocalService => vec![80],
                    Exposure::None | Exposure::HostPort => return BTreeMap::new(),
                };
                one(Service {
                    name: app.to_string(),
                    selector: Some(servers(app)),
                    local_ports,
                    publishes_not_ready: false,
                }
                .into())
            }
            (Kind::Endpoints, Filter::Labelled(service)) => {
                let app = service.0[0].values.first().unwrap().parse().unwrap();
                let ready = self.serving(app).map(|pod| (pod.id.uid.clone(), pod.node.clone().unwrap()));
                let not_ready = self.pods.iter().filter(|pod| pod.app == app && pod.facts.is_set_not_ready);
                one(Endpoints {
                    ready: ready.collect(),
                    not_ready: not_ready.map(|pod| pod.facts.id.uid.clone()).collect(),
                }
                .into())
            }
            (Kind::Binding(BindingApi::Controller), _) => {
                let bound =
                    (0..self.apps.len()).filter(|app| matches!(self.apps[*app].exposure, Exposure::Target { .. }));
                let binding = |app: usize| Binding { service: app.to_string(), group: Some(group_of(app)) };
                bound.map(|app| (app.to_string(), binding(app).into())).collect()
            }
            (Kind::Workload(kind), Filter::Named(name)) => one(self.workload(kind, name.parse().unwrap()).into()),
            (Kind::Budget, Filter::Selecting(labels)) => {
                let app: usize = labels["app"].parse().unwrap();
                let ((allowed, version), name) = (self.budgets[app], app.to_string());
                let budget = Budget {
                    uid: name.clone(),
                    name,
                    version,
                    selector: Some(servers(app)),
                    allowed,
                    desired_healthy: self.desired(app),
                    is_pinned: self.apps[app].max_unavailable == Some(0),
                };
                self.apps[app].max_unavailable.map(|_| one(budget.into())).unwrap_or_default()
            }
            _ => BTreeMap::new(),
        }
    }

    fn workload(&self, kind: WorkloadKind, app: usize) -> Workload {
        let max_surge = if let AppKind::Deployment { max_surge } = self.apps[app].kind {
            Some(Amount::Count(max_surge))
        } else {
            None
        };
        let (name, replicas) = (app.to_string(), self.apps[app].replicas);
        Workload {
            kind,
            uid: name.clone(),
            name,
            replicas,
            selector: selector(app),
            max_surge,
            min_ready: seconds(0),
            deleting: false,
            max_unavailable: Some(Amount::Count(self.apps[app].may_roll_down.into())),
            failure: self.backoff.contains_key(&app).then(|| "exceeded quota".into()),
            ..Workload::default()
        }
    }
}
