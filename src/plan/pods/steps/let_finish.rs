//! A pod whose annotation asks for it is left to finish.

use crate::plan::pods::forecast::{Method, PodForecast};
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::{Wait, WaitKind};

pub enum LetFinish {
    /// Until its last moment is near enough for its replacement to be started.
    BeforeReplacement,
    BeforeStop,
}

impl Step for LetFinish {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        matches!(self, Self::BeforeStop) || !subject.leaving.is_replaced_while_finishing(subject.inputs)
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let Some((annotation, until)) = subject.leaving.may_finish else { return Ok(()) };
        let limit = until.map(|until| format!(" until {until}")).unwrap_or_default();
        Err(Halt::Wait(Wait {
            until,
            ..Wait::new(WaitKind::Annotation, format!("{annotation} lets it finish{limit}"))
        }))
    }

    fn forecast(&self, subject: &Subject<'_, '_>, _: u32, forecast: &mut PodForecast) {
        if let Some((annotation, until)) = subject.leaving.may_finish {
            let expected = until.map(|until| until.since(subject.inputs.now));
            let replaced =
                if subject.leaving.is_replaced_while_finishing(subject.inputs) { "; replaced meanwhile" } else { "" };
            forecast.settle(Method::Wait, format!("{annotation} lets it finish{replaced}"), expected);
        }
    }
}
