//! Folds the outcomes of calls into the saved state.

use crate::model::{Saved, StopMethod, TargetState, Unrecorded};

pub fn outcomes(saved: &Saved, unrecorded: &[Unrecorded]) -> Saved {
    let mut saved = saved.clone();
    unrecorded.iter().for_each(|outcome| record(&mut saved, outcome));
    saved
}

fn record(saved: &mut Saved, outcome: &Unrecorded) {
    match (outcome, &mut saved.drain) {
        (Unrecorded::Stored(stored), _) => resume(saved, stored),
        (Unrecorded::Deregistered(group, targets, at), _) => {
            for known in saved.deregistrations.iter_mut().filter(|known| known.is_among(group, targets)) {
                match known.stage {
                    TargetState::Returned => known.stage = TargetState::Draining,
                    _ => known.enter(TargetState::Draining, *at),
                }
            }
        }
        (Unrecorded::Registered(group, targets), _) => {
            saved.deregistrations.retain(|known| !known.is_among(group, targets));
        }
        (Unrecorded::HookCompleted(name), Some(drain)) => _ = drain.hooks_completed.insert(name.clone()),
        (Unrecorded::PodStopped(method), Some(drain)) => match method {
            StopMethod::Evacuated => drain.tally.evacuated += 1,
            StopMethod::Evicted => drain.tally.evicted += 1,
            StopMethod::Forced => drain.tally.forced += 1,
        },
        (Unrecorded::HookCompleted(_) | Unrecorded::PodStopped(_), None) => {}
    }
}

/// Takes over what an earlier run stored, and keeps what this one learned before it read the Node.
fn resume(saved: &mut Saved, stored: &Saved) {
    let recent = std::mem::replace(saved, stored.clone());
    for (key, heard) in recent.notices {
        saved.notices.entry(key).or_insert(heard);
    }
    saved.drain = saved.drain.take().or(recent.drain);
    for deregistration in recent.deregistrations {
        if !saved.deregistrations.iter().any(|known| known.is(&deregistration.group, &deregistration.target)) {
            saved.deregistrations.push(deregistration);
        }
    }
}
