//! What every step of a pod's move is given, and what it answers.

use super::allowances::Allowances;
use super::counts::Counts;
use super::facts::PodFacts;
use super::forecast::PodForecast;
use super::leaving_pod::LeavingPod;
use crate::model::{Drain, PodChange};
use crate::plan::inputs::Inputs;
use crate::plan::planner::Planner;
use crate::plan::response::Response;
use crate::plan::routes::Traffic;
use crate::plan::wait::{Wait, WaitKind};

/// Something that has to hold, or be done, before a pod is evicted. Every plan takes the pod from the first step again.
pub trait Step {
    /// Whether the pod has this step. Both a drain and a forecast skip one that it does not have.
    fn applies(&self, _: &Subject<'_, '_>) -> bool {
        true
    }

    /// Lets the pod go on to the next step, or halts it for this plan.
    fn take<'a>(&self, subject: &Subject<'_, 'a>, context: &mut Context<'_, 'a>) -> Result<(), Halt>;

    /// Adds what this step will mean for a pod that has `ahead` pods of its workload before it on this node.
    fn forecast(&self, _: &Subject<'_, '_>, _ahead: u32, _: &mut PodForecast) {}
}

/// The pod in question and the facts around it, all read-only.
pub struct Subject<'f, 'a> {
    pub inputs: Inputs<'a>,
    pub response: Response,
    pub leaving: &'f LeavingPod<'a>,
    pub all: &'f PodFacts<'a>,
}

/// What a step may change.
pub struct Context<'c, 'a> {
    pub planner: &'c mut Planner<'a>,
    pub drain: &'c mut Drain,
    pub traffic: &'c mut Traffic,
    pub allowances: &'c mut Allowances<'a>,
    /// Those of the pod's workload.
    pub counts: &'c mut Counts<'a>,
}

/// Why a pod is not evicted in this plan.
pub enum Halt {
    /// It needs this write first.
    Change(PodChange),
    /// It has to wait. It gives up any mark, and goes back into traffic.
    Wait(Wait),
    /// It has to wait, and stays as it is.
    Hold(Wait),
    /// A call for it, or for another pod of its workload, is under way.
    Busy,
}

impl Halt {
    pub fn wait(kind: WaitKind, why: impl Into<String>) -> Result<(), Self> {
        Err(Self::Wait(Wait::new(kind, why)))
    }
}
