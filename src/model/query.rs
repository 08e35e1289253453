//! How the planner asks to see Kubernetes objects, and what it is shown.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Binding, Budget, Endpoints, Labels, Node, Pod, Selector, Service, Workload, WorkloadKind};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    pub kind: Kind,
    /// Empty for the whole cluster.
    pub namespace: String,
    pub filter: Filter,
}

impl Query {
    pub fn new(kind: Kind, namespace: &str, filter: Filter) -> Self {
        Self { kind, namespace: namespace.to_owned(), filter }
    }

    pub fn node(name: &str) -> Self {
        Self::new(Kind::Node, "", Filter::Named(name.to_owned()))
    }

    pub fn pods_on(node: &str) -> Self {
        Self::new(Kind::Pod, "", Filter::OnNode(node.to_owned()))
    }

    /// The objects of that kind whose selectors match the pod.
    pub fn selecting(kind: Kind, pod: &Pod) -> Self {
        Self::new(kind, &pod.id.namespace, Filter::Selecting(pod.labels.clone()))
    }

    /// The pods in the namespace of `pod` whose controller has that UID.
    pub fn owned_by(uid: &str, pod: &Pod) -> Self {
        Self::new(Kind::Pod, &pod.id.namespace, Filter::OwnedBy(uid.to_owned()))
    }

    /// What queries must have in common to share a watch that is still narrow.
    pub fn shape(&self) -> (Kind, &str, Vec<&str>) {
        let keys = match &self.filter {
            Filter::Labelled(selector) => selector.required().map(|term| term.key.as_str()).collect(),
            Filter::Named(name) if self.namespace.is_empty() => vec![name.as_str()],
            _ => Vec::new(),
        };
        (self.kind, &self.namespace, keys)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Node,
    Pod,
    Workload(WorkloadKind),
    Budget,
    Service,
    Endpoints,
    Binding(BindingApi),
    Attachment,
    /// In the agents' own namespace.
    Pause,
}

/// Who serves a TargetGroupBinding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BindingApi {
    /// The AWS Load Balancer Controller.
    Controller,
    AutoMode,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    All,
    Named(String),
    OnNode(String),
    /// Pods, by their controller's UID.
    OwnedBy(String),
    /// Objects whose labels match.
    Labelled(Selector),
    /// Objects whose own selector matches these labels.
    Selecting(Arc<Labels>),
}

/// The answer to a query, kept current by a watch.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// By UID; `None` until the first listing.
    pub objects: Option<BTreeMap<String, Object>>,
    /// Set while the watch is broken, so the objects may be out of date.
    pub error: Option<String>,
}

pub trait Viewed {
    fn from_object(object: &Object) -> Option<&Self>;
}

macro_rules! objects {
    ($($kind:ident),*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Object {
            $($kind(Arc<$kind>)),*
        }

        $(impl Viewed for $kind {
            fn from_object(object: &Object) -> Option<&Self> {
                if let Object::$kind(facts) = object { Some(facts) } else { None }
            }
        }

        impl From<$kind> for Object {
            fn from(facts: $kind) -> Self {
                Self::$kind(Arc::new(facts))
            }
        })*
    };
}

/// A VolumeAttachment, of which only the existence matters.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment;

/// The ConfigMap that pauses the cluster, of which only the existence matters.
#[derive(Clone, Debug, PartialEq)]
pub struct ClusterPause;

objects!(Node, Pod, Workload, Budget, Service, Endpoints, Binding, Attachment, ClusterPause);
