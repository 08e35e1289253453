//! A detached pod that is no longer to be evacuated gets its label back before it is evicted, because a
//! PodDisruptionBudget that matches only detached pods allows nothing.

use crate::model::PodChange;
use crate::plan::pods::step::{Context, Halt, Step, Subject};

pub struct Reattach;

impl Step for Reattach {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let leaving = subject.leaving;
        leaving.latest().detached
            && leaving.evacuated_from().is_none()
            && (leaving.replicas().is_some() || !leaving.has_failed_patch)
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        subject.leaving.latest().detachment.clone().map_or(Ok(()), |it| Err(Halt::Change(PodChange::Reattach(it))))
    }
}
