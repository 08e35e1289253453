//! A pod is out of its Services' endpoints for `--endpoint-hold` before it is told to stop.

use std::time::Duration;

use super::share_budget;
use crate::model::PodChange;
use crate::model::time::{seconds, spell};
use crate::plan::pods::forecast::{Method, PodForecast};
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::routes::{self, Scope};

const DRY_RUN_LIFETIME: Duration = seconds(5);

pub struct LeaveEndpoints;

impl Step for LeaveEndpoints {
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (inputs, leaving) = (subject.inputs, subject.leaving);
        if !is_reached(subject) || !share_budget::allows_hold(subject) || leaving.is_at_last_chance(inputs) {
            return Ok(());
        }
        // A pod whose eviction another webhook refuses would go out of traffic and back at each try.
        let dry_run = inputs.history(leaving.pod).and_then(|history| history.endpoint_hold.dry_run);
        match dry_run.filter(|(at, _)| inputs.now < *at + DRY_RUN_LIFETIME) {
            _ if inputs.is_in_endpoint_hold(leaving.latest()) => {}
            Some((_, true)) => {}
            // Only the real attempt is an operator's signal.
            Some((_, false)) => return Ok(()),
            None => return Err(Halt::Change(PodChange::TryEviction { budget: leaving.budget_version() })),
        }
        let backend = leaving.latest_backend();
        context.traffic.leave(context.planner, context.drain, &backend, Scope::Endpoints, false).map_err(Halt::Hold)
    }

    fn forecast(&self, subject: &Subject<'_, '_>, _: u32, forecast: &mut PodForecast) {
        let (inputs, backend) = (subject.inputs, &subject.leaving.backend);
        let hold = backend.endpoint_hold(inputs.policy);
        // A replacement will be the other endpoint.
        if let Some(hold) = hold.filter(|_| is_reached(subject) || forecast.method == Method::Evacuate) {
            forecast.add(&format!("not ready for {} first", spell(hold)), hold);
        }
        let is_serving = !backend.services.is_empty() && backend.pod.ready_since.is_some();
        forecast.races_proxies = is_serving && hold.is_none() && backend.pod.pre_stop_sleep.is_zero();
    }
}

fn is_reached(subject: &Subject<'_, '_>) -> bool {
    routes::reaching(subject.inputs, &subject.leaving.latest_backend(), Scope::Endpoints).next().is_some()
}
