//! A detached pod serves until its Deployment has as many other available pods as it had before.

use super::{fall_back, mark};
use crate::model::time::spell;
use crate::model::{Action, Detachment, PodChange};
use crate::plan::pods::replicas::{PLACE_LIFETIME, Replicas};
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
        let is_never_ready = context.drain.deadline.is_none()
            && context.drain.withdrawn.is_none()
            && replicas.has_unready_successor(subject.inputs, detachment.at)
            && fall_back::is_stalled(subject, replicas, context);
        let wait = match trouble {
            _ if is_never_ready => use_max_unavailable(subject, replicas, context),
            Some(why) => Wait::new(WaitKind::NoReplacement, format!("no replacement yet: {why}")),
            None => wait_for_replacement(),
        };
        // Its place under `maxSurge` lapses unless other nodes see that it is still waiting.
        let renewal_due = detachment.renewed.unwrap_or(detachment.at) + PLACE_LIFETIME * 2 / 3;
        if replicas.is_on_other_nodes(pod)
            && pod.mark.is_none()
            && subject.inputs.reached(renewal_due)
            && !fall_back::is_stalled(subject, replicas, context)
        {
            let renewed = Detachment { renewed: Some(subject.inputs.now), ..*detachment.clone() };
            context.planner.call(Action::ChangePod(pod.id.clone(), PodChange::Detach(Box::new(renewed))));
        }
        Err(mark::halt_for_too_few(subject, replicas, context.counts, wait))
    }
}

/// The replacement may be waiting for something that the old pod holds, such as a lease. A rollout would get past that
/// within `maxUnavailable`, and so does a drain.
fn use_max_unavailable(subject: &Subject<'_, '_>, replicas: &Replicas<'_>, context: &mut Context<'_, '_>) -> Wait {
    let trouble = replicas.trouble().map(|why| format!(" ({why})")).unwrap_or_default();
    let what = format!("got no ready replacement in {}{trouble}", spell(subject.inputs.policy.surge_timeout));
    let workload = &replicas.workload;
    if workload.may_be_unavailable() == 0 {
        return Wait::new(WaitKind::NoReplacement, format!("{workload} {what}, and its maxUnavailable is 0"));
    }
    context.drain.never_ready.insert(workload.uid.clone());
    fall_back::now(subject, replicas, context, &format!("{what}, so its pods are evicted within its maxUnavailable"));
    wait_for_replacement()
}

pub fn wait_for_replacement() -> Wait {
    Wait::new(WaitKind::Replacement, "waiting for its replacement")
}
