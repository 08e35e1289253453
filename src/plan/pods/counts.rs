//! A workload's counts while one plan is made, so that two of its pods do not rely on the same slack.

use std::collections::BTreeSet;

use super::replicas::{Replicas, is_marked};
use crate::model::Pod;
use crate::model::time::Time;
use crate::plan::inputs::Inputs;

#[derive(Default)]
pub struct Counts<'a> {
    /// The UIDs of the available pods that are neither marked as leaving nor have to go before ours.
    pub staying: BTreeSet<&'a str>,
    /// The UIDs of the available pods that have to go before ours.
    pub going_first: BTreeSet<&'a str>,
    /// The pods that hold a place under `maxSurge`.
    pub surging: u32,
    /// This plan has given one of our pods such a place.
    pub has_placed: bool,
    /// This plan has let one of our pods go below the minimum available.
    pub has_gone_below_minimum: bool,
}

impl<'a> Counts<'a> {
    /// For the node of `own`, whose drain has that deadline.
    pub fn new(inputs: Inputs<'_>, replicas: &Replicas<'a>, own: &Pod, deadline: Option<Time>) -> Self {
        // Another node's detached pod is not counted on if it has an earlier deadline, and so first claim to a replacement.
        // Nor if it was detached before the workload grew, since it will go without waiting for as many pods as ours does.
        let needed = own.detachment.as_ref().map_or(0, |ours| ours.available_before.min(replicas.workload.replicas));
        let goes_first = |pod: &Pod| {
            pod.detachment.as_ref().filter(|_| pod.detached && pod.node != own.node).is_some_and(|theirs| {
                theirs.available_before < needed
                    || theirs.deadline.is_some_and(|theirs| deadline.is_none_or(|ours| theirs < ours))
            })
        };
        let (going_first, others): (Vec<&Pod>, Vec<&Pod>) = replicas.available().partition(|pod| goes_first(pod));
        let uid = |pod: &'a Pod| pod.id.uid.as_str();
        Self {
            staying: others.into_iter().filter(|pod| !is_marked(inputs, pod)).map(uid).collect(),
            going_first: going_first.into_iter().map(uid).collect(),
            surging: replicas.surging,
            ..Self::default()
        }
    }

    /// How many available pods would be left if `pod` went.
    pub fn others_staying(&self, pod: &Pod) -> u32 {
        self.staying.len() as u32 - u32::from(self.staying.contains(pod.id.uid.as_str()))
    }
}
