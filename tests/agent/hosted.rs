//! What both simulations need to run the agents' state machines.

use std::collections::BTreeMap;

use lastcall::fleet::{Clock, Machine};
use lastcall::model::time::Time;
use lastcall::model::{LeaseCall, LeaseOutcome, Office};

pub struct Hosted<M: Machine> {
    pub machine: M,
    pub watches: Vec<M::Watch>,
    pub wake: Option<Time>,
    is_due: bool,
}

impl<M: Machine> Hosted<M> {
    pub fn new(machine: M) -> Self {
        Self { machine, watches: Vec::new(), is_due: true, wake: None }
    }

    pub fn observe(&mut self, event: M::Event, now: Time) {
        self.machine.observe(event, now);
        self.is_due = true;
    }

    /// Returns its calls, and the watches that begin.
    pub fn advance(&mut self, now: Time, wall: Time) -> (Vec<M::Call>, Vec<M::Watch>) {
        if !std::mem::take(&mut self.is_due) && self.wake.is_none_or(|wake| now < wake) {
            return Default::default();
        }
        let clock = Clock::new(now, wall);
        let step = self.machine.advance(&clock);
        let begun = step.watches.iter().filter(|watch| !self.watches.contains(watch)).copied().collect();
        (self.watches, self.wake) = (step.watches, clock.wake());
        (step.calls, begun)
    }
}

/// A model of the Leases: each one's version and holder.
#[derive(Default)]
pub struct Leases(BTreeMap<&'static str, (u64, Option<String>)>);

impl Leases {
    pub fn holder(&self, office: Office) -> Option<&String> {
        self.0.get(office.name)?.1.as_ref()
    }

    pub fn call(&mut self, office: Office, call: LeaseCall) -> LeaseOutcome {
        match (call, self.0.get(office.name).cloned()) {
            (LeaseCall::Read, None) => LeaseOutcome::Absent,
            (LeaseCall::Read, Some((version, holder))) => LeaseOutcome::Read { version, holder },
            (LeaseCall::Write { version, .. }, current) if version != current.as_ref().map(|(version, _)| *version) => {
                LeaseOutcome::Conflict
            }
            (LeaseCall::Write { holder, version }, _) => {
                let version = version.unwrap_or(0) + 1;
                self.0.insert(office.name, (version, holder));
                LeaseOutcome::Written(version)
            }
        }
    }
}
