//! While lastcall only assists, it stops no pod that it has neither replaced nor been asked for.

use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub enum LeaveToOtherDrainer {
    /// Where the gate shows which pods the other drainer wants, no other pod moves at all.
    BeforeReplacement,
    BeforeStop,
}

impl Step for LeaveToOtherDrainer {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let (leaving, response) = (subject.leaving, subject.response);
        match self {
            Self::BeforeReplacement => !leaving.may_be_replaced(response),
            Self::BeforeStop => !leaving.may_be_evicted(response) && leaving.evacuated_from().is_none(),
        }
    }

    fn take<'a>(&self, _: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        Halt::wait(WaitKind::Turn, "left to the other drainer")
    }
}
