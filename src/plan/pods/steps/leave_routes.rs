//! A pod is told to stop only once no new request reaches it on the routes of one scope.

use crate::plan::pods::forecast::PodForecast;
use crate::plan::pods::method::MoveBy;
use crate::plan::pods::step::{Context, Halt, Step, Subject};
use crate::plan::routes::{self, Scope};

pub struct LeaveRoutes(pub Scope);

impl Step for LeaveRoutes {
    /// A pod that is in its replacement's way, with no replica elsewhere, does not wait for the node to drain. No new
    /// request would be served for that whole delay.
    fn applies(&self, subject: &Subject<'_, '_>) -> bool {
        let (leaving, pod) = (subject.leaving, subject.leaving.pod);
        let is_served_elsewhere =
            || leaving.replicas().is_some_and(|all| all.available().any(|other| other.node != pod.node));
        self.0 != Scope::Node || !matches!(leaving.move_by, Ok(MoveBy::InTheWay(_))) || is_served_elsewhere()
    }

    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt> {
        let quiet = context.traffic.leave(context.planner, context.drain, &subject.leaving.latest_backend(), self.0);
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
