//! Whether a namespace's ResourceQuotas have room for a pod's replacement beside it.

use crate::model::time::Time;
use crate::model::{Action, Outcome, Pod, Quota};
use crate::plan::fact::{Fact, Unknown};
use crate::plan::planner::Reader;

/// The quotas as they were at `read`. They are read once a drain; a refused replacement shows any later change.
#[derive(Clone, Copy, Default)]
pub struct Quotas<'a> {
    quotas: &'a [Quota],
    read: Time,
}

impl<'a> Quotas<'a> {
    /// Quotas that cannot be read are taken to have room.
    pub fn read(reader: &mut Reader<'a>, namespace: &str) -> Fact<Self> {
        match reader.read(Action::ListQuotas(namespace.to_owned()), Time::default(), "ResourceQuotas") {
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
