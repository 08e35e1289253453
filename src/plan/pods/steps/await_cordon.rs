//! No pod moves until new pods are kept off the node, and the watch of its pods is working.

use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

pub struct AwaitCordon;

impl Step for AwaitCordon {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        match (context.drain.closed, subject.all.is_current) {
            (None, _) => Halt::wait(WaitKind::Turn, "waiting for the cordon"),
            (_, false) => Err(Halt::Hold(Wait::new(WaitKind::Reading, "waiting for the watch of the node's pods"))),
            (Some(_), true) => Ok(()),
        }
    }
}
