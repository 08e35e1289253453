//! The load balancers that might hold a node, and when each was last read.
//!
//! "When" is a count of calls, not a time, so that the next leader can go on from it whatever its clock says.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::scope::Scope;
use crate::model::time::seconds;
use crate::model::{GroupSummary, TargetGroup, is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Candidates {
    pub scope: Scope,
    /// Every group has been read at least once.
    pub whole: bool,
    /// Of the calls that have been started.
    pub(super) count: u64,
    /// The count at the latest listing of target groups, and of classic load balancers.
    pub(super) listed: [u64; 2],
    /// What all target groups' ARNs begin with.
    prefix: String,
    pub(super) rows: Vec<Row>,
}

/// Field names are short because there may be 3,000 rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Row {
    #[serde(rename = "g")]
    pub name: String,
    /// The count at its latest reading.
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    pub read: u64,
    /// It has held a node of this cluster.
    #[serde(rename = "k", skip_serializing_if = "is_default")]
    pub known: bool,
    #[serde(rename = "n", skip_serializing_if = "is_default")]
    pub network: bool,
    #[serde(rename = "d", skip_serializing_if = "is_default")]
    pub delay_seconds: Option<u64>,
}

impl Candidates {
    pub fn new(scope: Scope) -> Self {
        Self { scope, ..Self::default() }
    }

    /// The longest deregistration delay among the groups known to hold this cluster's nodes.
    pub fn longest_delay(&self) -> Option<Duration> {
        self.rows.iter().filter(|row| row.known).filter_map(|row| row.delay_seconds).max().map(seconds)
    }

    pub fn holding_nodes(&self) -> impl Iterator<Item = TargetGroup> {
        self.rows.iter().filter(|row| row.known).map(|row| self.group(row))
    }

    pub(super) fn group(&self, row: &Row) -> TargetGroup {
        TargetGroup(if row.name.contains('/') { format!("{}{}", self.prefix, row.name) } else { row.name.clone() })
    }

    pub(super) fn row_name<'g>(&self, group: &'g TargetGroup) -> &'g str {
        if group.is_classic() { &group.0 } else { group.0.strip_prefix(&self.prefix).unwrap_or(&group.0) }
    }

    pub(super) fn row_mut(&mut self, group: &TargetGroup) -> Option<&mut Row> {
        let name = self.row_name(group);
        self.rows.iter_mut().find(|row| row.name == name)
    }

    /// Everything has been listed and read at this count or later.
    pub(super) fn stalest(&self) -> u64 {
        self.rows.iter().map(|row| row.read).chain(self.listed).min().unwrap_or_default()
    }

    /// How many groups have not been read since that count, once they have been listed since.
    pub(super) fn unread_since(&self, count: u64) -> Option<usize> {
        let is_listed = self.listed.iter().all(|listed| *listed > count);
        is_listed.then(|| self.rows.iter().filter(|row| row.read <= count).count())
    }

    pub(super) fn relist(&mut self, classic: bool, listed: &[GroupSummary], count: u64) {
        let mut arns = listed.iter().filter(|_| !classic).map(|listed| &listed.group.0);
        if let Some(prefix) = arns.find_map(|arn| Some(&arn[..=arn.find('/')?])) {
            self.prefix = prefix.to_owned();
        }
        let (before, others): (Vec<Row>, Vec<Row>) =
            std::mem::take(&mut self.rows).into_iter().partition(|row| row.name.contains('/') != classic);
        let mut before: BTreeMap<String, Row> = before.into_iter().map(|row| (row.name.clone(), row)).collect();
        let rows = listed.iter().filter(|listed| self.scope.covers(listed)).map(|listed| {
            let name = self.row_name(&listed.group).to_owned();
            Row { network: listed.network, ..before.remove(&name).unwrap_or(Row { name, ..Row::default() }) }
        });
        self.rows = rows.chain(others).collect();
        self.listed[usize::from(classic)] = count;
    }
}
