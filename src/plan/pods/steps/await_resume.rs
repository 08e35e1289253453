//! No pod moves during a pause, and one that is out of traffic goes back in.

use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::response::Pause;

pub struct AwaitResume;

impl Step for AwaitResume {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        match subject.response.pause {
            None => Ok(()),
            Some(Pause::NotRead) => Err(Halt::Hold(Pause::NotRead.wait())),
            Some(pause) => Err(Halt::Wait(pause.wait())),
        }
    }
}
