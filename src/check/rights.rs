//! The Kubernetes rights that the agent uses, and whether the caller has them.

use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Finding;
use crate::k8s::Kubernetes;
use crate::k8s::raw::resource;
use crate::model::names::{PAUSE, SHARED};
use crate::model::{HISTORY_CONFIG_MAPS, Office};

pub struct Right {
    pub group: &'static str,
    pub resource: &'static str,
    pub verbs: &'static [&'static str],
    /// Where it is needed only for these objects, in the agent's own namespace.
    pub shared: &'static [&'static str],
}

const fn right(group: &'static str, resource: &'static str, verbs: &'static [&'static str]) -> Right {
    Right { group, resource, verbs, shared: &[] }
}

impl Right {
    /// Each verb with each name that it is used on, which is empty for any.
    fn uses(&self) -> impl Iterator<Item = (&Self, &'static str, &'static str)> {
        self.verbs.iter().flat_map(move |verb| {
            let names = if self.shared.is_empty() || *verb == "create" { &[""] } else { self.shared };
            names.iter().map(move |name| (self, *verb, *name))
        })
    }
}

const WATCH: &[&str] = &["list", "watch"];

pub const RIGHTS: &[Right] = &[
    right("", "nodes", &["get", "list", "watch", "patch"]),
    right("", "nodes/status", &["patch"]),
    right("", "pods", &["list", "watch", "patch", "delete"]),
    right("", "pods/status", &["patch"]),
    right("", "resourcequotas", &["list"]),
    right("argoproj.io", "rollouts", WATCH),
    right("", "pods/eviction", &["create"]),
    right("", "events", &["create"]),
    right("", "services", WATCH),
    right("", "replicationcontrollers", WATCH),
    right("", "persistentvolumeclaims", &["get"]),
    right("", "persistentvolumes", &["get"]),
    right("apps", "deployments", WATCH),
    right("apps", "statefulsets", WATCH),
    right("apps", "replicasets", WATCH),
    right("apps", "daemonsets", &["list"]),
    right("policy", "poddisruptionbudgets", WATCH),
    right("discovery.k8s.io", "endpointslices", WATCH),
    right("storage.k8s.io", "volumeattachments", WATCH),
    right("elbv2.k8s.aws", "targetgroupbindings", WATCH),
    right("eks.amazonaws.com", "targetgroupbindings", WATCH),
    Right { shared: &[SHARED], ..right("", "configmaps", &["get", "list", "watch", "create", "patch"]) },
    Right { shared: &HISTORY_CONFIG_MAPS, ..right("", "configmaps", &["get", "patch"]) },
    Right { shared: &[PAUSE], ..right("", "configmaps", &["get", "list", "watch"]) },
    Right {
        shared: &[Office::LOAD_BALANCERS.name, Office::CHECKS.name, Office::RECHECK.name],
        ..right("coordination.k8s.io", "leases", &["get", "create", "patch"])
    },
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    api_groups: Vec<String>,
    resources: Vec<String>,
    verbs: Vec<String>,
    resource_names: Vec<String>,
}

impl Rule {
    fn grants(&self, right: &Right, verb: &str, name: &str) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|entry| entry == wanted || entry == "*");
        let is_named = self.resource_names.is_empty() || !name.is_empty() && has(&self.resource_names, name);
        has(&self.api_groups, right.group) && has(&self.resources, right.resource) && has(&self.verbs, verb) && is_named
    }
}

/// Two listings of rules answer for nearly every verb, where asking about each would cost a fleet 45 calls an agent.
pub async fn check_rights(kubernetes: &Kubernetes) -> Vec<Finding> {
    let review = async |kind: &str, spec: Value| {
        kubernetes.create::<Value>(&resource("authorization.k8s.io", "v1", kind), "", &json!({"spec": spec})).await
    };
    let rules = async |namespace: &str| {
        let answer = review("SelfSubjectRulesReview", json!({"namespace": namespace})).await?;
        Ok::<_, crate::k8s::Failure>(Vec::<Rule>::deserialize(&answer["status"]["resourceRules"]).unwrap_or_default())
    };
    // What holds in a namespace that does not exist holds in the whole cluster.
    let (everywhere, at_home) =
        match tokio::try_join!(rules("lastcall-no-such-namespace"), rules(kubernetes.namespace())) {
            Ok(rules) => rules,
            Err(failure) => {
                return vec![Finding::failed(
                    "Kubernetes",
                    failure,
                    format!("check the credentials, and the way to {}", kubernetes.address()),
                )];
            }
        };
    let needed: Vec<(&Right, &str, &str)> = RIGHTS.iter().flat_map(Right::uses).collect();
    let unlisted = needed.iter().filter(|(right, verb, name)| {
        !(if right.shared.is_empty() { &everywhere } else { &at_home })
            .iter()
            .any(|rule| rule.grants(right, verb, name))
    });
    // An authoriser other than RBAC may allow what it cannot list.
    let mut asked = Vec::new();
    for (right, verb, name) in unlisted {
        let (resource, subresource) = right.resource.split_once('/').unwrap_or((right.resource, ""));
        let namespace = if right.shared.is_empty() { "" } else { kubernetes.namespace() };
        let attributes = json!({"group": right.group, "resource": resource, "subresource": subresource, "verb": verb, "namespace": namespace, "name": name});
        let answer = review("SelfSubjectAccessReview", json!({"resourceAttributes": attributes}));
        let what = format!("{verb} {} {name}", right.resource).trim_end().to_owned();
        asked.push(
            async move { (!answer.await.is_ok_and(|answer| answer["status"]["allowed"] == true)).then_some(what) },
        );
    }
    let denied: Vec<String> = join_all(asked).await.into_iter().flatten().collect();
    vec![match denied.is_empty() {
        true => Finding::ok("RBAC", format!("all {} verbs are allowed", needed.len())),
        false => Finding::failed(
            "RBAC",
            format!("not allowed to {}", denied.join(", ")),
            "apply the roles in daemonset/lastcall.yaml",
        ),
    }]
}
