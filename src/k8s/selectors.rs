//! Reads Kubernetes' kinds of selector.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::Value;

use crate::model::{Selector, Term};

/// Reads a label selector, or the plain labels that Services and ReplicationControllers select by.
pub fn read(value: &Value) -> Option<Selector> {
    if value.as_object()?.values().all(Value::is_string) {
        return BTreeMap::<String, String>::deserialize(value).ok().map(Selector::equal);
    }
    LabelSelector::deserialize(value).ok().map(of_labels)
}

pub fn of_labels(full: LabelSelector) -> Selector {
    let mut selector = Selector::equal(full.match_labels.unwrap_or_default());
    selector.0.extend(full.match_expressions.into_iter().flatten().map(|it| term(it.key, &it.operator, it.values)));
    selector
}

/// A node selector's `Gt` and `Lt` are taken for `Exists`.
pub fn term(key: String, operator: &str, values: Option<Vec<String>>) -> Term {
    let values = values.filter(|_| matches!(operator, "In" | "NotIn")).into_iter().flatten().collect();
    Term { key, values, negated: matches!(operator, "NotIn" | "DoesNotExist") }
}
