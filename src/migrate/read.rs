//! Finds the chart's values in a file.

use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use super::counterparts::{DISTINCTIVE, USUAL};
use super::differences;
use crate::model::Mistake;

/// In bytes. The chart's own values, with their comments, are about 10 KiB.
pub const LARGEST_FILE: usize = 1 << 20;
const CHART: &str = "node-termination-handler";
/// Where Flux, Argo CD and k3s keep a release's values, as a map or as text.
const IN_MANIFESTS: [&str; 5] =
    ["/spec/values", "/spec/source/helm/valuesObject", "/spec/source/helm/values", "/spec/valuesContent", "/spec/set"];
/// `helm get values` prints one of these first.
const HEADINGS: [&[u8]; 2] = [b"USER-SUPPLIED VALUES:", b"COMPUTED VALUES:"];

pub fn values(file: &[u8]) -> Result<Map<String, Value>, Mistake> {
    if file.len() > LARGEST_FILE {
        return Err(Mistake(format!("it is over {LARGEST_FILE} bytes, which no values file is")));
    }
    let from_helm = HEADINGS.iter().find_map(|heading| file.strip_prefix(*heading));
    let documents = parse(from_helm.unwrap_or(file))?;
    if from_helm.is_some() && documents.iter().all(super::is_empty) {
        return Ok(Map::new());
    }
    let mut found = Vec::new();
    for document in documents {
        found.extend(within(document)?);
    }
    match <[_; 1]>::try_from(found) {
        Ok([values]) => Ok(values),
        Err(found) if found.is_empty() => Err(Mistake(format!(
            "these are not Helm values of aws-{CHART}: expected settings such as enableSqsTerminationDraining or \
             enableSpotInterruptionDraining"
        ))),
        Err(found) => Err(Mistake(format!("it holds {} releases' values; put one in a file of its own", found.len()))),
    }
}

/// The parser's own message would quote the line, which may hold a secret.
fn parse(yaml: &[u8]) -> Result<Vec<Value>, Mistake> {
    let (mut yaml, options) = (yaml, serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins });
    serde_saphyr::read_with_options(&mut yaml, options).collect::<Result<_, _>>().map_err(|error| {
        let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
        Mistake(format!(
            "it is not valid YAML{}, or is nested too deeply. If it is a template, render it first",
            place.unwrap_or_default()
        ))
    })
}

fn within(document: Value) -> Result<Vec<Map<String, Value>>, Mistake> {
    let is_of_chart = ["/spec/chart", "/spec/source/chart", "/spec/chart/spec/chart", "/metadata/name"]
        .iter()
        .any(|path| document.pointer(path).and_then(Value::as_str).is_some_and(|name| name.contains(CHART)));
    let mut embedded = Vec::new();
    for values in IN_MANIFESTS.iter().filter_map(|path| document.pointer(path)).filter(|_| is_of_chart) {
        embedded.extend(values.as_str().map_or(Ok(vec![values.clone()]), |text| parse(text.as_bytes()))?);
    }
    if !embedded.is_empty() {
        let mut values = Map::from_iter(
            embedded.iter().filter_map(Value::as_object).flatten().map(|(key, value)| (key.clone(), value.clone())),
        );
        values.extend(document.pointer("/spec/valuesFrom").map(|sources| ("valuesFrom".to_owned(), sources.clone())));
        return Ok(vec![values]);
    }
    let Value::Object(values) = document else { return Ok(Vec::new()) };
    // A parent chart gives a dependency's values under its name or its alias.
    let nested = values.iter().filter_map(|(key, value)| {
        value.as_object().filter(|nested| key.contains(CHART) || has_distinctive_key(nested)).cloned()
    });
    let nested: Vec<_> = nested.filter(|_| !has_distinctive_key(&values)).collect();
    Ok(if nested.is_empty() { Vec::from_iter(is_of_this_chart(&values).then_some(values)) } else { nested })
}

pub fn has_distinctive_key(values: &Map<String, Value>) -> bool {
    values.keys().any(|key| DISTINCTIVE.contains(&key.as_str()))
}

/// A short file may hold only settings that most charts have.
fn is_of_this_chart(values: &Map<String, Value>) -> bool {
    let image = values.get("image").and_then(|image| image["repository"].as_str());
    let is_known = |key: &String| USUAL.contains(&key.as_str()) || differences::is_known(key);
    has_distinctive_key(values)
        || image.map_or(!values.is_empty() && values.keys().all(is_known), |it| it.contains(CHART))
}
