//! Finds what would go wrong in a drain, before there is one.

pub mod agents;
pub mod apps;
mod cloud;
pub mod cluster;
mod consul;
mod gate;
pub mod hooks;
mod host;
pub mod load_balancer_rights;
mod pause;
pub mod rights;
mod shared;
mod start;

use serde::{Deserialize, Serialize};

pub use cloud::check_cloud;
pub use consul::check_consul;
pub use gate::check_gate;
pub use host::{check_clocks, check_confinement};
pub use pause::check_pause;
pub use shared::share;
pub use start::at_start;

pub const IAM_FIX: &str = "run lastcall setup, or attach the policy that lastcall iam-policy prints";
pub const HOP_LIMIT_HINT: &str = "a pod off the host network needs a hop limit of 2: aws ec2 modify-instance-metadata-options --http-put-response-hop-limit 2";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub message: String,
    #[serde(rename = "mend", default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// All that it is about, where the message may name only some.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Skipped,
    Warning,
    Failed,
}

impl Finding {
    fn new(check: &str, level: Level, message: impl ToString, fix: Option<String>) -> Self {
        Self { check: check.to_owned(), level, message: message.to_string(), fix, names: Vec::new() }
    }

    fn naming(self, names: Vec<String>) -> Self {
        Self { names, ..self }
    }

    pub fn ok(check: &str, message: impl ToString) -> Self {
        Self::new(check, Level::Ok, message, None)
    }

    pub fn skipped(check: &str, why: impl ToString) -> Self {
        Self::new(check, Level::Skipped, why, None)
    }

    pub fn warning(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self::new(check, Level::Warning, message, Some(fix.to_string()))
    }

    pub fn failed(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self::new(check, Level::Failed, message, Some(fix.to_string()))
    }
}

fn name_some(names: &[String]) -> String {
    const NAMED: usize = 10;
    let rest = names.len().saturating_sub(NAMED);
    names[..names.len() - rest].join(", ") + &if rest > 0 { format!(", and {rest} more") } else { String::new() }
}
