//! The steps of a pod's move, in order. A pod that passes them all is evicted.

mod await_budget;
mod await_consul_checks;
mod await_cordon;
mod await_facts;
mod await_order;
mod await_other_node;
mod await_quota;
mod await_replacement;
mod await_resume;
mod fall_back;
mod keep_available;
mod keep_last_pod;
mod leave_endpoints;
mod leave_routes;
mod leave_to_other_drainer;
mod let_drainer_evict;
mod let_finish;
mod mark;
mod reattach;
mod share_budget;
mod signal_operator;
mod start_replacement;

use super::step::Step;
use crate::plan::routes::Scope;

pub use await_budget::refusal_by;
pub use await_other_node::await_other_node;
pub use signal_operator::denial;

pub const STEPS: &[&dyn Step] = &[
    &await_resume::AwaitResume,
    &await_cordon::AwaitCordon,
    &leave_to_other_drainer::LeaveToOtherDrainer::BeforeReplacement,
    &let_finish::LetFinish::BeforeReplacement,
    &await_facts::AwaitFacts,
    &reattach::Reattach,
    &await_quota::AwaitQuota,
    &start_replacement::StartReplacement,
    &let_finish::LetFinish::BeforeStop,
    &await_replacement::AwaitReplacement,
    &leave_to_other_drainer::LeaveToOtherDrainer::BeforeStop,
    &await_consul_checks::AwaitConsulChecks,
    &leave_routes::LeaveRoutes(Scope::Node),
    &await_order::AwaitOrder,
    &await_other_node::AwaitOtherNode,
    &keep_last_pod::KeepLastPod,
    &signal_operator::SignalOperator,
    &await_budget::AwaitBudget,
    &share_budget::ShareBudget::Count,
    &keep_available::KeepAvailable,
    &share_budget::ShareBudget::Mark,
    &leave_routes::LeaveRoutes(Scope::Pod),
    &leave_endpoints::LeaveEndpoints,
    &let_drainer_evict::LetDrainerEvict,
];
