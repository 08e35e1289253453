//! A detached pod serves until its Deployment has as many other available pods as it had before.

use super::{fall_back, mark};
use crate::model::PodChange;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

pub struct AwaitReplacement;

impl Step for AwaitReplacement {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        subject.leaving.is_ready()
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (leaving, pod) = (subject.leaving, subject.leaving.latest());
        let (Some(replicas), Some(detachment)) = (leaving.evacuated_from(), &pod.detachment) else { return Ok(()) };
        let needed = leaving.others_needed(subject.inputs);
        let others_ready = || replicas.pods().filter(|other| other.id != pod.id && other.ready_since.is_some()).count();
        if context.drain.withdrawn.is_some() && others_ready() < needed as usize {
            return Err(Halt::Change(PodChange::Reattach(detachment.clone())));
        }
        if context.counts.others_staying(pod) >= needed {
            return Ok(());
        }
        let trouble = replicas.trouble();
        fall_back::when_due(subject, replicas, context, trouble.as_deref().unwrap_or("no new pod became available"));
        let wait = match trouble {
            Some(why) => Wait::new(WaitKind::NoReplacement, format!("no replacement yet: {why}")),
            None => wait_for_replacement(),
        };
        Err(mark::halt_for_too_few(subject, replicas, wait))
    }
}

pub fn wait_for_replacement() -> Wait {
    Wait::new(WaitKind::Replacement, "waiting for its replacement")
}
