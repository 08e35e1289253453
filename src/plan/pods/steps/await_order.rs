//! Pods that others may depend on stop after the ordinary ones have gone.

use crate::plan::pods::forecast::PodForecast;
use crate::plan::pods::staying::Order;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::wait::WaitKind;

pub struct AwaitOrder;

impl Step for AwaitOrder {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        subject.leaving.order != Order::Ordinary
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, _: &mut Context<'_, 'a>) -> Result<(), Halt> {
        match subject.all.order.is_some_and(|earliest| earliest < subject.leaving.order) {
            true => Halt::wait(WaitKind::Turn, "goes after the other pods"),
            false => Ok(()),
        }
    }

    fn forecast(&self, _: &Subject<'_, '_>, _: u32, forecast: &mut PodForecast) {
        forecast.remark("goes last");
    }
}
