//! While lastcall only assists, it stops no pod that it has not replaced.

use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub struct LeaveToOtherDrainer;

impl Step for LeaveToOtherDrainer {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        !subject.response.evict && subject.leaving.evacuated_from().is_none()
    }

    fn take<'a>(&self, _: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        Halt::wait(WaitKind::Turn, "left to the other drainer")
    }
}
