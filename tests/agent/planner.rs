//! Table tests of the planner's rules. They need no control plane: `cargo test --test agent planner::`.

mod endpoint_hold;
mod facts;
mod hook;
mod notices;
mod obstacles;
mod requests;
mod routes;
mod steering;
mod steps;
mod upheaval;
