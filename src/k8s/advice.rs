//! The places in the shared ConfigMap of the nodes that drain on a rebalance recommendation.

use serde_json::{Value, json};

use super::{Failure, Kubernetes};
use crate::model::names::SHARED;
use crate::model::time::Time;
use crate::model::{AdviceClaim, AdvicePlaces, Outcome};

const PREFIX: &str = "rebalancing.";

impl Kubernetes {
    pub async fn advice_places(&self) -> Result<AdvicePlaces, Failure> {
        // The ConfigMap comes last, so that its version is fresh for the write.
        let (nodes, shared) = (self.count_nodes().await?, self.config_map(SHARED).await?);
        let holders = shared.entries.iter().filter_map(|(key, until)| {
            Some((key.strip_prefix(PREFIX)?.to_owned(), Time::parse(until).unwrap_or_default()))
        });
        Ok(AdvicePlaces { version: shared.version, holders: holders.collect(), nodes })
    }

    pub async fn claim_advice_place(&self, instance: &str, claim: &AdviceClaim) -> Result<Outcome, Failure> {
        let mut entries: Value =
            claim.expired.iter().map(|holder| (format!("{PREFIX}{holder}"), Value::Null)).collect();
        entries[format!("{PREFIX}{instance}")] = json!(claim.until);
        match self.post(SHARED, entries, claim.version).await {
            Err(Failure { code: 409, .. }) => Ok(Outcome::Conflict),
            posted => posted.map(|()| Outcome::Done),
        }
    }
}
