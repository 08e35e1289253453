//! Whether a namespace's ResourceQuotas have room for a pod's replacement beside it.

use std::time::Duration;

use crate::model::time::{Time, seconds};
use crate::model::{Action, Outcome, Pod, Quota};
use crate::plan::fact::{Fact, Unknown, Watched};
use crate::plan::planner::Reader;

const POLL: Duration = seconds(10);
const WHAT: &str = "ResourceQuotas";

/// The quotas as they were at `read`. They are read again only while one is full; a refused replacement shows any other change.
#[derive(Clone, Copy, Default)]
pub struct Quotas<'a> {
    quotas: &'a [Quota],
    read: Time,
}

impl<'a> Quotas<'a> {
    /// Quotas that cannot be read are taken to have room.
    pub fn read(reader: &mut Reader<'a>, namespace: &str) -> Fact<Self> {
        match reader.read_patiently(Action::ListQuotas(namespace.to_owned()), Time::default(), WHAT) {
            Ok(answer) => match &answer.outcome {
                Outcome::Quotas(quotas) => Ok(Self { quotas, read: answer.asked }),
                _ => Ok(Self::default()),
            },
            Err(Unknown::Failed { .. }) => Ok(Self::default()),
            Err(pending) => Err(pending),
        }
    }

    pub fn is_empty(self) -> bool {
        self.quotas.is_empty()
    }

    /// The quota that has no room for the pod's replacement, and will get none from a move that this node has under way.
    pub fn read_full_for(
        self,
        reader: &mut Reader<'_>,
        pod: &Pod,
        own_pods: &Watched<'_, Pod>,
    ) -> Fact<Option<&'a Quota>> {
        let namespace = &pod.id.namespace;
        let is_moving = || own_pods.iter().any(|other| other.detached && other.id.namespace == *namespace);
        let Some(full) = self.full_for(pod, std::iter::empty()).filter(|_| !is_moving()) else { return Ok(None) };
        let list = Action::ListQuotas(namespace.clone());
        if let Some(stopped) = reader.inputs.last_stop_in(namespace)
            && let Err(pending @ Unknown::Pending { .. }) = reader.read_patiently(list.clone(), stopped, WHAT)
        {
            return Err(pending);
        }
        reader.poll(POLL, list);
        Ok(Some(full))
    }

    /// The quota that has no room for the pod's replacement, beside those of `others`.
    pub fn full_for<'p>(self, pod: &Pod, others: impl Iterator<Item = &'p Pod> + Clone) -> Option<&'a Quota> {
        // The replacement of a pod that was detached before the reading is in it already.
        let others =
            others.filter(|other| other.detachment.as_ref().is_none_or(|detachment| detachment.at >= self.read));
        self.quotas.iter().find(|quota| {
            quota.free.iter().any(|(resource, free)| {
                let (own, taken) = (
                    pod.usage.charge(quota, resource),
                    others.clone().map(|other| other.usage.charge(quota, resource)),
                );
                own > 0 && taken.fold(own, i64::saturating_add) > *free
            })
        })
    }
}
