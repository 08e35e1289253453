//! The agents' settings as they publish them, so that a command can plan as they would.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::cli::Settings;
use crate::k8s::{Failure, Kubernetes};
use crate::model::names::{SHARED, fingerprint};

/// Node pools may run with different settings.
fn entry(pool: &str) -> String {
    format!("settings.{}", fingerprint(pool))
}

/// The flags that were given, by name.
pub fn given(settings: &Settings) -> Map<String, Value> {
    let Value::Object(mut flags) = json!(settings) else { return Map::new() };
    flags.retain(|_, value| !value.is_null() && *value != json!([]) && *value != json!(""));
    flags
}

pub async fn publish(kubernetes: &Kubernetes, pool: &str, flags: &Map<String, Value>) -> Result<(), Failure> {
    let (entry, text) = (entry(pool), (!flags.is_empty()).then(|| json!(flags).to_string()));
    match kubernetes.config_map(SHARED).await?.entries.get(&entry) == text.as_ref() {
        true => Ok(()),
        false => kubernetes.post(SHARED, json!({entry: text}), None).await,
    }
}

/// `own`, with the agents' value for each flag that it lacks. Also returns those flags.
pub fn fill_in(
    entries: &BTreeMap<String, String>,
    pool: &str,
    own: &Settings,
) -> Result<(Settings, Map<String, Value>)> {
    let mut theirs: Map<String, Value> =
        entries.get(&entry(pool)).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let mut all = given(own);
    theirs.retain(|flag, _| !all.contains_key(flag));
    all.extend(theirs.clone());
    Ok((serde_json::from_value(all.into())?, theirs))
}
