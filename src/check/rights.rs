//! The Kubernetes rights that the agent uses, and whether the caller has them.

use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Finding;
use crate::k8s::Kubernetes;
use crate::k8s::raw::resource;
use crate::model::names::SHARED;

pub struct Right {
    pub group: &'static str,
    pub resource: &'static str,
    pub verbs: &'static [&'static str],
    /// It is needed only for the shared object, in the agent's own namespace.
    pub shared: bool,
}

const fn right(group: &'static str, resource: &'static str, verbs: &'static [&'static str]) -> Right {
    Right { group, resource, verbs, shared: false }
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
    Right { shared: true, ..right("", "configmaps", &["get", "list", "watch", "create", "patch"]) },
    Right { shared: true, ..right("coordination.k8s.io", "leases", &["get", "create", "patch"]) },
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
    fn grants(&self, right: &Right, verb: &str) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|entry| entry == wanted || entry == "*");
        let is_named =
            self.resource_names.is_empty() || right.shared && verb != "create" && has(&self.resource_names, SHARED);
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
    let needed: Vec<(&Right, &str)> =
        RIGHTS.iter().flat_map(|right| right.verbs.iter().map(move |verb| (right, *verb))).collect();
    let unlisted = needed.iter().filter(|(right, verb)| {
        !(if right.shared { &at_home } else { &everywhere }).iter().any(|rule| rule.grants(right, verb))
    });
    // An authoriser other than RBAC may allow what it cannot list.
    let mut asked = Vec::new();
    for (right, verb) in unlisted {
        let (resource, subresource) = right.resource.split_once('/').unwrap_or((right.resource, ""));
        let (namespace, name) =
            if right.shared { (kubernetes.namespace(), if *verb == "create" { "" } else { SHARED }) } else { ("", "") };
        let attributes = json!({"group": right.group, "resource": resource, "subresource": subresource, "verb": verb, "namespace": namespace, "name": name});
        let answer = review("SelfSubjectAccessReview", json!({"resourceAttributes": attributes}));
        let what = format!("{verb} {}", right.resource);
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
