//! Labels, and the selectors that match them.

use std::collections::{BTreeMap, BTreeSet};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector(pub Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term {
    pub key: String,
    /// Empty for "any value".
    pub values: BTreeSet<String>,
    pub negated: bool,
}

impl Selector {
    pub fn equal(labels: impl IntoIterator<Item = (String, String)>) -> Self {
        Self(labels.into_iter().map(|(key, value)| Term { key, values: [value].into(), negated: false }).collect())
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|term| {
            let has = labels.get(&term.key).is_some_and(|value| term.values.is_empty() || term.values.contains(value));
            has != term.negated
        })
    }

    /// The terms that ask for one of some values.
    pub fn required(&self) -> impl Iterator<Item = &Term> {
        self.0.iter().filter(|term| !term.negated && !term.values.is_empty())
    }

    pub fn without(&self, keys: &[&str]) -> Self {
        Self(self.0.iter().filter(|term| !keys.contains(&term.key.as_str())).cloned().collect())
    }

    pub fn uses(&self, key: &str) -> bool {
        self.0.iter().any(|term| term.key == key)
    }
}
