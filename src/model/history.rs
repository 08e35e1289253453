//! The record of past drains, which outlives their Nodes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::notice::Cause;
use super::time::Time;
use super::{Harm, PodCounts};

/// Several, so that a wave of nodes does not queue for one object, or fill it.
pub const HISTORY_CONFIG_MAPS: [&str; 8] = [
    "lastcall-history-0",
    "lastcall-history-1",
    "lastcall-history-2",
    "lastcall-history-3",
    "lastcall-history-4",
    "lastcall-history-5",
    "lastcall-history-6",
    "lastcall-history-7",
];
/// Of one ConfigMap. The rest of its 1 MiB is for agents that write at the same time.
const MOST_DRAINS: usize = 64;
const MOST_BYTES: usize = 700_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PastDrain {
    pub node: String,
    pub instance: String,
    pub started: Time,
    pub seconds: f64,
    pub causes: BTreeSet<Cause>,
    pub result: DrainResult,
    pub pods: PodCounts,
    pub hurt: Vec<Harm>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DrainResult {
    Drained,
    DeadlineReached,
    CalledOff,
    /// It is under way, or its instance went first.
    #[default]
    #[serde(other)]
    Unfinished,
}

impl PastDrain {
    /// Its entry in the ConfigMap. A drain that is recorded again replaces its own entry.
    pub fn key(&self) -> String {
        format!("{}.{}", self.started.timestamp().as_millisecond(), self.instance)
    }

    pub fn config_map(&self) -> &'static str {
        HISTORY_CONFIG_MAPS[usize::from(Sha256::digest(self.key())[0]) % HISTORY_CONFIG_MAPS.len()]
    }

    pub fn read(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// The entries to set and to remove, to add this drain to `stored`. Drains that hurt no app go first, oldest first.
    pub fn changes_to(&self, stored: &BTreeMap<String, String>) -> BTreeMap<String, Option<String>> {
        let (key, text) = (self.key(), serde_json::json!(self).to_string());
        let mut others: Vec<(&String, &String)> = stored.iter().filter(|(other, _)| **other != key).collect();
        others.sort_by_cached_key(|(_, text)| {
            std::cmp::Reverse(Self::read(text).map(|past| (!past.hurt.is_empty(), past.started)))
        });
        let mut bytes = text.len();
        let fits = |(_, text): &&(&String, &String)| {
            bytes += text.len();
            bytes <= MOST_BYTES
        };
        let kept = others.iter().take(MOST_DRAINS - 1).take_while(fits).count();
        others[kept..].iter().map(|(other, _)| ((*other).clone(), None)).chain([(key, Some(text))]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::time::seconds;

    fn keep(drains: impl Iterator<Item = PastDrain>) -> Vec<PastDrain> {
        let mut stores: BTreeMap<&str, BTreeMap<String, String>> = BTreeMap::new();
        for drain in drains {
            let store = stores.entry(drain.config_map()).or_default();
            for (key, text) in drain.changes_to(store) {
                _ = text.map(|text| store.insert(key.clone(), text)).or_else(|| Some(store.remove(&key)));
            }
            assert!(store.values().map(String::len).sum::<usize>() <= MOST_BYTES);
        }
        stores.values().flat_map(BTreeMap::values).map(|text| PastDrain::read(text).unwrap()).collect()
    }

    fn drain(index: u64, hurt: usize) -> PastDrain {
        let harm = Harm {
            workload: "StatefulSet some-store".into(),
            why: "its strategy is Recreate".into(),
            ..Harm::default()
        };
        let started = Time::EPOCH + seconds(index);
        PastDrain { instance: format!("i-{index:017}"), started, hurt: vec![harm; hurt], ..PastDrain::default() }
    }

    #[test]
    fn a_wave_of_harmless_drains_pushes_out_none_that_hurt_an_app() {
        let kept = keep((0..1450).map(|index| drain(index, usize::from(index < 200))));
        assert_eq!((kept.len(), kept.iter().filter(|past| !past.hurt.is_empty()).count()), (512, 200));
        assert!(kept.contains(&drain(1449, 0)) && !kept.contains(&drain(200, 0)));
    }

    #[test]
    fn two_hundred_drains_are_kept_though_each_hurt_every_app_of_a_full_node() {
        let kept = keep((0..330).map(|index| drain(index, 110)));
        assert!((130..330).all(|index| kept.contains(&drain(index, 110))));
    }
}
