//! A pod is told to stop only once no new request reaches it on the routes of one scope.

use crate::plan::pods::forecast::PodForecast;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::routes::{self, Scope};

pub struct LeaveRoutes(pub Scope);

impl Step for LeaveRoutes {
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        self.0 != Scope::Node || !subject.leaving.is_only_pod_in_the_way()
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let (backend, is_last_chance) =
            (subject.leaving.latest_backend(), subject.leaving.is_at_last_chance(subject.inputs));
        let quiet = context.traffic.leave(context.planner, context.drain, &backend, self.0, is_last_chance);
        // A pod that waits for the whole node has no claim to a mark meanwhile.
        quiet.map_err(if self.0 == Scope::Node { Halt::Wait } else { Halt::Hold })
    }

    fn forecast(&self, subject: &Subject<'_, '_>, _: u32, forecast: &mut PodForecast) {
        let (inputs, backend) = (subject.inputs, &subject.leaving.backend);
        for route in routes::reaching(inputs, backend, self.0) {
            let Some(what) = route.describe(inputs, backend) else { continue };
            if self.0 == Scope::Node {
                forecast.held_for_traffic = true;
                forecast.remark(&what);
            } else {
                forecast.add(&what, route.lead(inputs, backend).unwrap_or_default());
            }
        }
    }
}
