//! The ConfigMaps that hold past drains.

use futures::future::try_join_all;
use serde_json::json;

use super::{Failure, Kubernetes};
use crate::model::{HISTORY_CONFIG_MAPS, PastDrain};

impl Kubernetes {
    /// Each agent patches only the entries that it adds and drops, so none has to wait for another.
    pub async fn record_history(&self, past: &PastDrain) -> Result<(), Failure> {
        let stored = self.config_map(past.config_map()).await?;
        self.post(past.config_map(), json!(past.changes_to(&stored.entries)), None).await
    }

    pub async fn history(&self) -> Result<Vec<PastDrain>, Failure> {
        let all = try_join_all(HISTORY_CONFIG_MAPS.map(|name| self.config_map(name))).await?;
        Ok(all.iter().flat_map(|stored| stored.entries.values()).filter_map(|text| PastDrain::read(text)).collect())
    }
}
