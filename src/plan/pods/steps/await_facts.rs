//! A pod does not move until it is known what protects it.

use crate::plan::pods::forecast::{Method, PodForecast};
use crate::plan::pods::step::{Context, Halt, Step, Subject};

pub struct AwaitFacts;

impl Step for AwaitFacts {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        match subject.leaving.unknown().filter(|_| !subject.leaving.has_given_up_on_calls) {
            Some(unknown) => Err(Halt::Hold(unknown.clone().into())),
            None if subject.leaving.is_seen_by_workload_watch() => Ok(()),
            None => Err(Halt::Busy),
        }
    }

    fn forecast(&self, subject: &Subject<'_, '_>, _: u32, forecast: &mut PodForecast) {
        if let Err(unknown) = &subject.leaving.move_by {
            forecast.settle(Method::Unknown, unknown.to_string(), None);
        }
    }
}
