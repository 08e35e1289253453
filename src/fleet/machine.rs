//! The shape of a state machine: events go in, and calls and watches come out.

use std::cell::Cell;

use crate::model::time::Time;

pub trait Machine {
    type Event;
    type Call;
    type Watch: Copy + Ord;

    fn observe(&mut self, event: Self::Event, now: Time);

    /// Runs after any events, and at the moment that the clock was last asked for.
    fn advance(&mut self, clock: &Clock) -> Step<Self>;
}

pub struct Step<M: Machine + ?Sized> {
    /// To be made once each.
    pub calls: Vec<M::Call>,
    /// Each lasts for as long as every step asks for it.
    pub watches: Vec<M::Watch>,
}

pub struct Clock {
    /// Monotonic, and means nothing on another machine.
    pub now: Time,
    /// Only for what is stored.
    pub wall: Time,
    wake: Cell<Option<Time>>,
}

impl Clock {
    pub fn new(now: Time, wall: Time) -> Self {
        Self { now, wall, wake: Cell::new(None) }
    }

    /// Whether `moment` has come. If not, the machine advances again when it does.
    pub fn reached(&self, moment: Time) -> bool {
        if self.now < moment {
            self.wake.set(Some(self.wake.get().map_or(moment, |wake| wake.min(moment))));
        }
        self.now >= moment
    }

    pub fn wake(&self) -> Option<Time> {
        self.wake.get()
    }
}
